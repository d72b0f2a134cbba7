"""From what `predict_step` gave for each batch to one entry for each sample."""

import dataclasses
from collections.abc import Mapping, Sequence
from enum import Enum
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.engine.errors import UserError

SCALARS = (str, int, float, bool, type(None))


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
