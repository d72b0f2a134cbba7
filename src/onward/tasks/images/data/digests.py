"""Knowing each image by its content. That takes one pass over the bytes, and no decoding."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from PIL import Image

from onward.engine.console import Tally
from onward.tasks.images.data.decode import Source, UnreadableImage, open_file, reading
from onward.tasks.images.data.listing import ImageStore
from onward.tasks.images.data.storage.archives import digest_of_bytes
from onward.tasks.images.data.storage.pieces import Notes, key_digest

PART = 1024  # images, on average


def digest_of(source: Source) -> int:
    if isinstance(source, Image.Image | np.ndarray):
        source = source.tobytes()
    if isinstance(source, bytes):
        return digest_of_bytes(source)
    digest = hashlib.sha256()
    with open_file(source) as file:
        while content := file.read(2**20):  # `file_digest` would clear a large buffer for each file
            digest.update(content)
    return int.from_bytes(digest.digest()[:8])


def digests_of(store: ImageStore, names: Sequence[str]) -> list[int]:
    """0 for a file that cannot be opened."""
    digests, notes = store.known_digests(names), Notes()
    unknown = np.flatnonzero(digests == 0)
    with Tally("Checking files", len(unknown)) as tally:
        for part in _parts([names[place] for place in unknown.tolist()]):
            key = "digests", store.describe(""), key_digest([(n, store.stamp(n)) for n in part])
            found = notes.recall(key, partial(_read, store, part))
            # A problem can go away with the file unchanged, as when a mount is back.
            found = [
                digest or _read(store, [name])[0] for name, digest in zip(part, found, strict=True)
            ]
            digests[unknown[tally.done : tally.done + len(part)]] = found
            tally.show(tally.done + len(part))
    return digests.tolist()


def _parts(names: list[str]) -> Iterator[list[str]]:
    """The names decide where a part ends, so a new file changes only its own part."""
    start = 0
    for end, name in enumerate(names, 1):
        is_boundary = not zlib.crc32(name.encode(errors="replace")) % PART
        if is_boundary or end in (len(names), start + 4 * PART):
            yield names[start:end]
            start = end


def _read(store: ImageStore, names: list[str]) -> list[int]:
    digests = dict.fromkeys(names, 0)
    for name in filter(None, store.prefetched(names, by_block=True)):
        with suppress(UnreadableImage), reading(source := store.fetch(name)):
            digests[name] = digest_of(source)
    return [digests[name] for name in names]
