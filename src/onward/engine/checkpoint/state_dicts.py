"""Finding the state dict in a weights file, whoever wrote it, and fitting it to a module."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.foreign_pickle import StandIn, load_tensors_only, needs_code
from onward.engine.checkpoint.format import KEY
from onward.engine.checkpoint.renaming import without_wrappers
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path, refuse_pipe
from onward.engine.hardware.sharding import placed_like
from onward.engine.text import some

log = logging.getLogger(__name__)
USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net", "network", "module")
TENSOR_FILES = ("model.safetensors", "model.pth", "pytorch_model.bin")
PROGRAM_FORMATS = ("torchscript", "pt2", "onnx")


def read_entries(path: Path) -> dict[str, Any]:
    """What a file holds, or the file in an export's, a run's or a Hugging Face folder."""
    if not path.exists():
        raise missing_path("model.weights", path)
    refuse_pipe(path)
    if path.is_dir():
        inside = [*(path / name for name in TENSOR_FILES), *sorted(path.glob("model.*.json"))]
        if (file := next(filter(Path.is_file, inside), None)) is None:
            return open_checkpoint(str(path)).contents
        return read_entries(file)
    if path.suffix == ".json" and path.with_suffix("").is_file():  # an export's manifest
        return read_entries(path.with_suffix(""))
    _refuse_program(path)
    saved = _read_safetensors(path) if _is_safetensors(path) else load_tensors_only(path)
    if not isinstance(saved, dict):
        return {"model": saved}
    return open_checkpoint(str(path)).contents if KEY in saved else saved  # which verifies it


def state_dict_in(entries: dict[str, Any], path: Path) -> dict[str, Tensor]:
    """In the file's order, under keys from which the wrappers' names are gone."""
    if tensors := _find_tensors(entries):
        return {without_wrappers(str(key)): tensor for key, tensor in tensors.items()}
    for name in USUAL_ENTRIES:
        if isinstance(entries.get(name), StandIn):
            raise needs_code(path, f"a whole {entries[name].name} object")
    raise UserError(
        f"{path} holds no weights. Its entries are: {some(entries, 12)}.",
        "Give a file with a state dict, bare or under `state_dict`, `model_state_dict` or `model`.",
    )


@dataclass
class Match:
    """How the tensors of a file fit a module."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """What is ready to load, by the module's keys."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)

    def add(self, key: str, offered: Tensor | None, wanted: Any) -> bool:
        if offered is None:
            self.missing.append(key)
        elif fits(offered, wanted):
            self.tensors[key] = offered
        else:
            shape = tuple(getattr(wanted, "shape", ()))
            self.misshapen.append(f"{key} {tuple(offered.shape)}, not {shape}")
        return key in self.tensors

    def load_into(self, module: nn.Module, path: str | Path, note: str = "") -> None:
        """And say what did not fit."""
        wanted = module.state_dict(keep_vars=True)
        learned = (key for key in self.tensors if isinstance(wanted[key], nn.Parameter))
        if broken := [key for key in learned if not self.tensors[key].isfinite().all()]:
            raise UserError(
                f"{path} holds weights that are not finite: {some(broken)}.",
                "Use a file saved before that training diverged.",
            )
        placed = {key: placed_like(wanted[key], tensor) for key, tensor in self.tensors.items()}
        module.load_state_dict(placed, strict=False)
        level = (
            logging.WARNING if self.missing or self.unexpected or self.misshapen else logging.INFO
        )
        log.log(level, "Weights from %s: %s%s", path, self, note)

    def __str__(self) -> str:
        kinds = {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "misshapen": self.misshapen,
        }
        counts = ", ".join(f"{len(keys)} {kind}" for kind, keys in kinds.items())
        lists = "".join(
            f"\n  {kind}: {some(keys, 6, '; ')}" for kind, keys in kinds.items() if keys
        )
        return f"{len(self.tensors)} loaded, {counts}.{lists}"


def fits(tensor: Tensor, wanted: Any) -> bool:
    return isinstance(wanted, Tensor) and (is_lazy(wanted) or wanted.shape == tensor.shape)


def key_splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to read a key as a prefix and the rest."""
    for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
        yield key[:start], key[start:]


def _find_tensors(entries: dict[Any, Any], is_expected: bool = True) -> dict[Any, Tensor]:
    """The state dict under a usual name, or else the largest one at any depth."""
    for name in USUAL_ENTRIES:
        if isinstance(entries.get(name), dict) and (found := _find_tensors(entries[name])):
            return found
    here = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    # Dots tell weights from an optimizer's moments. A single layer's keys have none.
    is_weights = any("." in str(key) for key in here) or (is_expected and len(here) == len(entries))
    deeper = (_find_tensors(part, False) for part in entries.values() if isinstance(part, dict))
    return max([here if is_weights else {}, *deeper], key=len)


def _refuse_program(path: Path) -> None:
    try:
        format = json.loads(path.with_name(f"{path.name}.json").read_bytes())["format"]
    except (OSError, ValueError, LookupError, TypeError):
        return  # only an export has such a manifest
    if format in PROGRAM_FORMATS:
        raise UserError(
            f"{path} is a program ({format}), and weights are read from data only.",
            "Give its checkpoint instead, or an export with format=safetensors.",
        )


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # a length, then a JSON header


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.", "Copy or download it again.") from error
