"""A checkpoint as a folder, of which each rank writes its own part.

torch.distributed.checkpoint writes the shards, and its own tools can read them. We do not read
them with it, because its `.metadata` is an unrestricted pickle. An ordinary sealed archive beside
the shards holds the rest of the checkpoint, where each shard lies, and every file's checksum.
"""

import io
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.engine.checkpoint.format import DamagedCheckpoint
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.files import TEMPORARY_SUFFIX, checksum, remove
from onward.engine.hardware.world import World
from onward.engine.torch_internals import shard_layout

INDEX_FILE = "index.pt"
SHARD_FILES = "*.distcp"
Layout = dict[str, list[tuple[int, str, int, int]]]
"""For each tensor, its pieces in order: the first row, the file, the first byte and the length."""


@dataclass(frozen=True)
class Shards:
    """What the ranks have written, not yet under its final name."""

    folder: Path
    layout: Layout

    def read_back(self) -> Iterator[tuple[str, Tensor]]:
        for name, pieces in self.layout.items():
            for _, file, start, length in pieces:
                piece = _bytes(self.folder / file, start, length)
                if not zipfile.is_zipfile(piece) or zipfile.ZipFile(piece).testzip():
                    raise DamagedCheckpoint(self.folder, f"{file} is not as it was written")
                yield name, _tensor(piece)


def save_shards(contents: dict[str, Any], path: Path, team: World) -> tuple[dict[str, Any], Shards]:
    """Every rank must call it. Returns the contents with an empty tensor for each sharded one."""
    import torch.distributed.checkpoint as dcp  # slow to import, and only writing needs it
    from torch.distributed.tensor import DTensor

    sharded: dict[str, Tensor] = {}

    def take_out(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        sharded[name] = tensor
        return torch.empty(0)

    rest = map_tensors(contents, take_out)
    folder = team.broadcast(path.with_name(f".{path.name}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"))
    try:
        written = dcp.save(sharded, storage_writer=dcp.FileSystemWriter(folder))
    except dcp.CheckpointException as failure:  # raised on every rank, once all have stopped
        if team.is_rank_zero:
            remove(folder)
        cause, _ = next(iter(failure.failures.values()))
        raise (cause if isinstance(cause, OSError) else OSError(0, str(cause))) from None
    layout = shard_layout(written)
    return rest, Shards(folder, {name: layout[name] for name in sharded})


def assemble(rest: dict[str, Any], folder: Path, layout: Layout) -> dict[str, Any]:
    """The whole checkpoint. FSDP cuts a tensor along its first dimension only."""
    files = {path.name: path for path in folder.glob(SHARD_FILES)}

    def put_back(name: str, tensor: Tensor) -> Tensor:
        pieces = [_tensor(_bytes(files[file], *span)) for _, file, *span in layout.get(name, [])]
        return torch.cat(pieces) if pieces else tensor

    return map_tensors(rest, put_back)


def file_checksums(folder: Path) -> dict[str, int]:
    return {path.name: _checksum(path) for path in sorted(folder.glob(SHARD_FILES))}


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return checksum(file, path.stat().st_size)


def _bytes(path: Path, start: int, length: int) -> io.BytesIO:
    with path.open("rb") as file:
        file.seek(start)
        return io.BytesIO(file.read(length))


def _tensor(piece: io.BytesIO) -> Tensor:
    piece.seek(0)
    return torch.load(piece, map_location="cpu", weights_only=True)
