"""Finding where two runs differ, bit for bit."""

import hashlib
import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.format import KEY
from onward.engine.run import read_metrics

LEFT_OUT = re.compile(
    rf"{KEY}\.settings"  # they name the run
    rf"|{KEY}\.found"  # it holds clocks, and what it lists depends on when the run was saved
    r"|.*\._main_snapshot\._sampler_iter_\w+"  # how far torchdata has read ahead depends on timing
    r"|callbacks\..*\.time_elapsed"  # a stock Timer's clock
    r"|callbacks\..*'every_n_train_steps'.*\.current_score"  # ModelCheckpoint never loads it
)


def row_differences(left: Path, right: Path) -> Iterator[tuple[int, dict[str, str]]]:
    no_row: dict[str, str] = {}
    for a, b in zip_longest(read_metrics(left), read_metrics(right), fillvalue=no_row):
        if names := sorted(unequal(a, b)):
            yield int((a or b)["step"]), {n: f"{a.get(n)} against {b.get(n)}" for n in names}


def unequal(left: dict[str, str], right: dict[str, str]) -> list[str]:
    return [name for name in left | right if left.get(name) != right.get(name)]


def digests(state: dict[str, Any], *run_folders: str | Path) -> dict[str, str]:
    """Of each piece of state, under its dotted name."""
    # A relative run_dir does not say where it starts.
    names = (("" if f.startswith("/") else "/.*/") + re.escape(f) for f in map(str, run_folders))
    folders = re.compile(rf"({'|'.join(names) or '(?!)'})(?!\w)")

    def pieces(value: Any, where: str) -> Iterator[tuple[str, str]]:
        if LEFT_OUT.fullmatch(where):
            return
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            for key, part in value.items():
                name = folders.sub("RUN", str(key))
                yield from pieces(part, f"{where}.{name}" if where else name)
        else:
            value = folders.sub("RUN", str(value)) if isinstance(value, str | PurePath) else value
            yield where, digest_of(value)

    return dict(pieces(state, ""))


def digest_of(value: Any) -> str:
    return hashlib.sha256(_bits(value)).hexdigest()[:16]


def _bits(value: Any) -> bytes:
    """Unlike ==, this tells 0.0 from -0.0, and finds NaN equal to itself."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if not isinstance(value, torch.Tensor) or is_lazy(value) or value.is_meta or value.is_nested:
        return ascii(value.item() if isinstance(value, np.generic) else value).encode()
    own = value.detach()
    own = own.to_local() if hasattr(own, "to_local") else own  # this rank's shard
    flat = (
        own.cpu().to_dense().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
    )
    return f"{value.dtype}{value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
