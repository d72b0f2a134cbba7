"""Reading a file from `torch.save` without running any of the code that it names."""

import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from onward.engine.errors import UserError

# Some values are pickled as calls, such as an enum or a bound method. None is ever made, but a file
# that asks for any other call is refused: it is not what it claims to be.
_MAKES_A_VALUE = re.compile(
    r"(collections|copyreg|datetime|functools|lightning|numpy|pathlib|re|typing)\..+"
    r"|builtins\.(getattr|frozenset|range|slice)|_?operator\.getitem|.+\.[A-Z]\w*"
)
SAVE_TENSORS = (
    "Where the file loads, save the tensors alone: torch.save(model.state_dict(), 'weights.pth')."
)


def load_tensors_only(path: Path) -> Any:
    """The file's tensors (on the CPU) and plain values. Other objects come back empty."""
    try:
        zipped = zipfile.is_zipfile(path)
        names = ["argparse.Namespace"]  # the format before torch 1.6 cannot be scanned
        if zipped:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        if wanted := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise needs_code(path, wanted[1]) from error
        raise _unreadable(path, "it is not in a format that loads safely") from error
    except Exception as error:  # torch has no one error for a damaged file
        raise _unreadable(path, str(error).split(". ")[0] or "it ends too soon") from error


def needs_code(path: Path, what: str) -> UserError:
    return UserError(
        f"{path} needs pickled code to load ({what}), which Onward never runs.", SAVE_TENSORS
    )


def _unreadable(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is damaged or is not a weights file: {reason}.",
        f"Copy or download it again. Or: {SAVE_TENSORS}",
    )


class StandIn:
    """Takes the place of a pickled object, and drops what it is given."""

    name = ""

    def __init__(self, *arguments: object) -> None:
        # Pickle builds plain instances without __init__, so this is a call.
        if not _MAKES_A_VALUE.fullmatch(self.name):
            raise pickle.UnpicklingError(f"GLOBAL {self.name}")

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> type:
    if name.lower().endswith("dict"):  # torch sets items on real dictionaries only
        return type("DictStandIn", (), {"__new__": lambda *arguments: OrderedDict()})
    return type("NamedStandIn", (StandIn,), {"name": name})
