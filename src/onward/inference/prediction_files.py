"""Writing what `predict_step` gave: as tensors, or as one row for each sample."""

import csv
import dataclasses
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from onward.engine.errors import UserError
from onward.engine.text import as_text, printable

SCALARS = (str, int, float, bool, type(None))
UNNAMED = "prediction"
LOADER = "dataloader_idx"


class PerBatch(list[Any]):
    """A part of the outputs that cannot be told apart by sample: one entry for each batch."""


def plain(output: Any) -> Any:
    """A copy on the CPU, of only the types that `torch.load(weights_only=True)` opens."""
    if type(output) in SCALARS:
        return output
    if isinstance(output, Tensor):
        return output.detach().as_subclass(Tensor).to("cpu", copy=True)
    if isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
        return torch.from_numpy(output.copy())
    if isinstance(output, np.ndarray | np.generic):
        return plain(output.tolist())
    if isinstance(output, PathLike | Enum):
        return output.name if isinstance(output, Enum) else str(output)
    if isinstance(output, Mapping):
        return {plain(key): plain(part) for key, part in output.items()}
    if dataclasses.is_dataclass(output):
        return {f.name: plain(getattr(output, f.name)) for f in dataclasses.fields(output)}
    if isinstance(output, list | tuple):
        parts = list(map(plain, output))
        if hasattr(output, "_fields"):
            return dict(zip(output._fields, parts, strict=True))
        return tuple(parts) if isinstance(output, tuple) else parts
    raise UserError(
        f"predict_step returned a value of type {type(output).__name__}, which is not plain data.",
        "Return tensors, arrays, numbers and strings, in any nesting of tuples, lists and dicts.",
    )


@dataclasses.dataclass(frozen=True)
class Fields:
    """A dict, tuple or list that every batch had, and that each sample has too."""

    kind: type
    parts: dict[Any, Any]


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """The batches' `outputs` as one. `sizes` are their numbers of samples.

    Each leaf of the result is a tensor or a list with one entry for each sample, or a PerBatch.
    """
    first = outputs[0]
    if all(map(_is_scalar, outputs)):  # such as a loss: it holds for each sample of its batch
        values = [value for value, size in zip(outputs, sizes, strict=True) for _ in range(size)]
        return torch.stack(values) if all(isinstance(v, Tensor) for v in outputs) else values
    if any(type(output) is not type(first) for output in outputs):
        return PerBatch(outputs)
    if all(map(_has_samples, outputs, sizes)) and not all(map(_looks_like_fields, outputs, sizes)):
        if isinstance(first, Tensor) and len({output.shape[1:] for output in outputs}) == 1:
            return torch.cat(list(outputs))
        return [sample for output in outputs for sample in output]
    if isinstance(first, Tensor) or any(_keys(output) != _keys(first) for output in outputs):
        return PerBatch(outputs)
    parts = {key: join([output[key] for output in outputs], sizes) for key in _keys(first)}
    if isinstance(first, list) and all(map(_is_scalar, first)):
        return PerBatch(outputs)
    return Fields(type(first), parts)


def nested(joined: Any) -> Any:
    """In the nesting that `predict_step` gave."""
    if not isinstance(joined, Fields):
        return list(joined) if isinstance(joined, PerBatch) else joined
    parts = {key: nested(part) for key, part in joined.parts.items()}
    return parts if joined.kind is dict else joined.kind(parts.values())


def sample_at(joined: Any, index: int) -> Any:
    """In the nesting that `predict_step` gave."""
    if isinstance(joined, PerBatch):
        raise UserError(
            "predict_step returned a part that has no entry for each sample of its batch, "
            "so there are no rows to write.",
            "Give output=FILE.pt, which keeps such a part by batch, or put the batch first.",
        )
    if not isinstance(joined, Fields):
        return joined[index]
    parts = {key: sample_at(part, index) for key, part in joined.parts.items()}
    return parts if joined.kind is dict else list(parts.values())


def has_part_of(output: Any, size: int) -> bool:
    """Whether any part of `output` could be a batch of `size`."""
    parts = output.values() if isinstance(output, dict) else output
    is_nested = isinstance(output, dict | list | tuple)
    return _has_samples(output, size) or (is_nested and any(has_part_of(p, size) for p in parts))


def _is_scalar(output: Any) -> bool:
    return type(output) in SCALARS or (isinstance(output, Tensor) and output.ndim == 0)


def _has_samples(output: Any, size: int) -> bool:
    is_sequence = isinstance(output, Tensor | list | tuple) and not _is_scalar(output)
    return is_sequence and len(output) == size


def _looks_like_fields(output: Any, size: int) -> bool:
    """Tells `(logits, labels)` for a batch of two from a list of two samples."""
    if isinstance(output, tuple):
        return not all(map(_is_scalar, output))
    tensors = [part for part in output if isinstance(part, Tensor)] if type(output) is list else []
    return any(_has_samples(tensor, size) for tensor in tensors)


def _keys(output: Any) -> list[Any]:
    return list(output if isinstance(output, dict) else range(len(output)))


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
