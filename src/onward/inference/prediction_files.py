"""Writing what `predict_step` gave: as tensors, or as one row for each sample."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from onward.engine.errors import UserError
from onward.engine.text import as_text, printable
from onward.inference.samples import nested, sample_at

UNNAMED = "prediction"
LOADER = "dataloader_idx"


@dataclass(frozen=True)
class Predictions:
    """Those of one loader."""

    joined: Any
    count: int


def write_csv(loaders: Sequence[Predictions], output: TextIO, escape: bool = False) -> None:
    """A column for each number or string in a sample. `escape` is for a terminal."""
    # Two passes, as samples may differ in length, and cells take far more memory than tensors.
    columns = dict.fromkeys(place for row in _rows(loaders) for place, _ in _cells(row))

    def write(cells: list[str]) -> None:
        cells = list(map(printable, cells)) if escape else cells
        # With this line end, older Pythons leave a carriage return unquoted.
        quoting: Any = csv.QUOTE_ALL if "\r" in "".join(cells) else csv.QUOTE_MINIMAL
        csv.writer(output, lineterminator="\n", quoting=quoting).writerow(cells)

    write([as_text("_".join(map(str, place))) for place in columns])
    for row in _rows(loaders):
        cells = dict(_cells(row))
        write([cells.get(place, "") for place in columns])


def _write_json_lines(loaders: Sequence[Predictions], output: TextIO) -> None:
    for row in _rows(loaders):
        print(json.dumps(row, default=Tensor.tolist), file=output)


def _write_tensors(loaders: Sequence[Predictions], path: Path) -> None:
    results = [nested(loader.joined) for loader in loaders]
    # By way of memory: torch's own writer obscures a full disk, and stores the file's name.
    torch.save(results if len(results) > 1 else results[0], file := io.BytesIO())
    path.write_bytes(file.getbuffer())


Writer = Callable[[Sequence[Predictions], Path], None]


def _as_text_file(write: Callable[[Sequence[Predictions], TextIO], None]) -> Writer:
    def write_file(loaders: Sequence[Predictions], path: Path) -> None:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write(loaders, file)

    return write_file


WRITERS: dict[str, Writer] = {
    ".csv": _as_text_file(write_csv),
    ".jsonl": _as_text_file(_write_json_lines),
    ".pt": _write_tensors,
    ".pth": _write_tensors,
}


def writer_for(output: str) -> Writer:
    if writer := WRITERS.get(Path(output).suffix.lower()):
        return writer
    raise UserError(
        f"output={output} does not end in a format that predict writes.",
        "End it in .pt for tensors, or in .csv or .jsonl for one row a sample.",
    )


def _rows(loaders: Sequence[Predictions]) -> Iterator[dict[Any, Any]]:
    for number, loader in enumerate(loaders):
        for index in range(loader.count):
            sample = sample_at(loader.joined, index)
            row = sample if isinstance(sample, dict) else {UNNAMED: sample}
            yield {LOADER: number} | row if len(loaders) > 1 else row


def _cells(value: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(value, Tensor):
        # NumPy prints the fewest digits that give the same float32 back.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if is_narrow else value).numpy()[()]
    if isinstance(value, str):
        yield place, as_text(value)
    elif isinstance(value, dict | list | tuple | np.ndarray):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(part, (*place, key))
    else:
        yield place, "" if value is None else str(value)
