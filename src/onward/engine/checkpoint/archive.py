"""A checkpoint's bytes: one sealed file, or a folder of which each rank writes its own part.

The file is a `torch.save` zip whose comment is a checksum of all that precedes it. torch.load
notices no flipped bit. The zip's own CRCs cover the tensors but not the headers that say where they
lie, hence the checksum. Any zip reader, torch's included, passes over the comment.

torch.distributed.checkpoint writes a folder's shards, and its own tools can read them. We do not
read them with it, because its `.metadata` is an unrestricted pickle. An ordinary sealed file beside
the shards holds the rest of the checkpoint, where each shard lies, and every file's checksum.
"""

import io
import os
import pickle
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from onward import migrations
from onward.engine.checkpoint.format import KEY, Checkpoint, DamagedCheckpoint, check_contents
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.errors import UserError
from onward.engine.files import TEMPORARY_SUFFIX, checksum, remove
from onward.engine.hardware.world import World
from onward.engine.torch_internals import shard_layout

SEAL = b"onward-crc32:"
SEAL_SIZE = len(SEAL) + 8
INDEX_FILE = "index.pt"
SHARD_FILES = "*.distcp"
Layout = dict[str, list[tuple[int, str, int, int]]]
"""For each tensor, its pieces in order: the first row, the file, the first byte and the length."""


def write_archive(contents: Any, path: Path) -> None:
    with path.open("w+b") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch.save hides a full disk behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.seek(-2, os.SEEK_END)  # a zip ends with the length of its comment
        file.write(SEAL_SIZE.to_bytes(2, "little"))
        file.write(_seal(file, length=file.tell()))


def read_archive(path: Path, mmap: bool = False) -> Any:
    """Verify the bytes, then load them onto the CPU without running any code from the file."""
    if path.is_dir():
        return _read_folder(path)
    verify_bytes(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} needs pickled code to load ({', '.join(pickled_code(path))}), and Onward "
            "never runs code from a file.",
            "If you trust it, load it once yourself and save only tensors and plain values.",
        ) from None
    except (RuntimeError, EOFError, ValueError) as error:
        raise DamagedCheckpoint(path, "torch cannot read it") from error


def read_checkpoint(path: Path) -> Checkpoint:
    contents = read_archive(path)
    try:
        contents = migrations.checkpoint(contents)
    except (LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(path, f"it is not as its format says ({error!r})") from error
    check_contents(path, contents)
    return Checkpoint(path, contents)


def is_foreign(path: Path) -> bool:
    """Whether another program saved this checkpoint. A damaged one could be anybody's."""
    if not path.is_file():
        return (path / "meta.pt").is_file()  # Lightning's own sharded form
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - SEAL_SIZE))
        if file.read().startswith(SEAL):
            return False
    try:
        contents = read_archive(path, mmap=True)
    except UserError as error:
        return not isinstance(error, DamagedCheckpoint)
    return not (isinstance(contents, dict) and KEY in contents)


def pickled_code(path: Path) -> list[str]:
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except (pickle.UnpicklingError, ValueError):
        return ["an unknown pickle instruction"]


def verify_bytes(path: Path) -> None:
    if path.is_dir():
        _verified_index(path)
        return
    size = path.stat().st_size
    if size <= SEAL_SIZE:
        raise DamagedCheckpoint(path, "it is cut short" if size else "it is empty")
    with path.open("rb") as file:
        file.seek(-SEAL_SIZE, os.SEEK_END)
        if not (found := file.read()).startswith(SEAL):
            _verify_zip(path)  # a copy that another program saved again has no seal
        elif found != _seal(file, length=size - SEAL_SIZE):
            raise DamagedCheckpoint(path, "its checksum does not match")


def _read_folder(folder: Path) -> Any:
    """A sharded checkpoint, put together into an ordinary one."""
    index = _verified_index(folder)
    try:
        return assemble(index["contents"], folder, index["layout"])
    except (LookupError, TypeError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise DamagedCheckpoint(folder, f"its shards are not as {INDEX_FILE} says") from error


def _verified_index(folder: Path) -> dict[str, Any]:
    index = read_archive(folder / INDEX_FILE) if (folder / INDEX_FILE).is_file() else None
    if not isinstance(index, dict) or not isinstance(index.get("checksums"), dict):
        raise DamagedCheckpoint(folder, f"it lacks its {INDEX_FILE}")
    found = file_checksums(folder)
    for name, expected in index["checksums"].items():
        if found.get(name) != expected:
            problem = "does not match its checksum" if name in found else "is missing"
            raise DamagedCheckpoint(folder, f"{name} {problem}")
    return index


def _verify_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            comment, damaged = archive.comment, archive.testzip()
    except Exception as error:  # zipfile has many ways to choke on damage
        raise DamagedCheckpoint(path, "it is cut short, or is not a checkpoint") from error
    with path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        had_seal = comment or file.read() != b"\0\0"
    if damaged or had_seal:
        raise DamagedCheckpoint(path, "its checksum does not match")


def _seal(file: BinaryIO, length: int) -> bytes:
    return SEAL + b"%08x" % checksum(file, length)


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


def save_shards(
    contents: dict[str, Any], path: Path, world: World
) -> tuple[dict[str, Any], Shards]:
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
    folder = world.broadcast(path.with_name(f".{path.name}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"))
    try:
        written = dcp.save(sharded, storage_writer=dcp.FileSystemWriter(folder))
    except dcp.CheckpointException as failure:  # raised on every rank, once all have stopped
        if world.is_rank_zero:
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
    checksums = {}
    for path in sorted(folder.glob(SHARD_FILES)):
        with path.open("rb") as file:
            checksums[path.name] = checksum(file, path.stat().st_size)
    return checksums


def _bytes(path: Path, start: int, length: int) -> io.BytesIO:
    with path.open("rb") as file:
        file.seek(start)
        return io.BytesIO(file.read(length))


def _tensor(piece: io.BytesIO) -> Tensor:
    piece.seek(0)
    return torch.load(piece, map_location="cpu", weights_only=True)
