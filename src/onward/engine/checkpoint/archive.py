"""A checkpoint's bytes: a `torch.save` zip whose comment is a checksum of all that precedes it.

torch.load notices no flipped bit. The zip's own CRCs cover the tensors but not the headers that say
where they lie, hence the checksum. Any zip reader, torch's included, passes over the comment.
"""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from onward.engine.checkpoint.format import Checkpoint, DamagedCheckpoint, check_contents
from onward.engine.checkpoint.sharded import INDEX_FILE, assemble, file_checksums
from onward.engine.errors import UserError
from onward.engine.files import checksum

SEAL = b"onward-crc32:"
SEAL_SIZE = len(SEAL) + 8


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
    check_contents(path, contents)
    return Checkpoint(path, contents)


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
