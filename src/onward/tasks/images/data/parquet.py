"""Images inside Parquet files, as the Hugging Face hub stores them."""

import bisect
import itertools
import json
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from onward.engine.cache import Entry
from onward.engine.errors import OnwardError, UserError, refuse_pipe
from onward.engine.files import cache_home
from onward.tasks.images.data import columns
from onward.tasks.images.data.cells import as_cell
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.decode import NamedBytes, Source
from onward.tasks.images.data.listing import (
    ImageStore,
    decoded_name,
)
from onward.tasks.images.data.storage.pieces import Notes, Pieces, key_digest
from onward.tasks.images.data.storage.prefetching import Prefetcher, ahead
from onward.tasks.images.data.storage.ranges import content_digest
from onward.tasks.images.data.storage.volume import (
    IMAGES_AHEAD,
    AnyPath,
)

MOST_IN_MEMORY = 256 * 10**6
PATH, CONTENT = b"p", b"c"  # the first byte of a cell that is laid out
BOUND = struct.Struct("<QQ")
_one_reader = threading.Lock()  # so that only one decoding thread reads each row group


class ParquetRows(ImageStore):
    """The store of images named `FILE#ROW`.

    A row group can only be read whole. So it is laid out in the cache, where one image can be read.
    """

    has_blocks = True

    def __init__(self, root: AnyPath, limit: int, shards: dict[str, Any] | None = None) -> None:
        self.root, self.limit, self.prefetcher = root, limit, Prefetcher()
        self.shards = shards or {}
        """For each file: its identity, its image column, each row group's first row, its size."""
        self._recent: dict[object, bytes] = {}

    def add(self, file: str, column: str, metadata: pq.FileMetaData) -> None:
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        path, size = self.root / file, sum(group.total_byte_size for group in groups)
        if isinstance(path, Path):
            self.shards[file] = content_digest(path, Notes()), column, starts, size
        else:
            self.shards[file] = path.volume.identity(path.inner), column, starts, size

    def fetch(self, name: str) -> Source:
        file, group, row = self._place(name)
        self.prefetcher.wait(key := self._key(file, group))
        read = partial(self._pieces.read, key)
        if not (cell := _cell(read, row)):
            with _one_reader:
                if not (cell := _cell(read, row)):
                    self._remember(key, whole := self._laid_out(file, group))
                    cell = _cell(lambda offset, length: whole[offset : offset + length], row)
        assert cell
        if cell.startswith(PATH):
            return self.root / cell[1:].decode()
        content = NamedBytes(cell[1:])
        content.name = self.describe(name)
        return content

    def stamp(self, name: str) -> str:
        return str(self.shards[name.rpartition("#")[0]][:2])

    def reserve(self) -> int:
        return self._pieces.entry.claimed

    def prefetched(self, names: Iterable[str | None], by_block: bool) -> Iterator[str | None]:
        if not self.is_remote or not self.reserve():
            return iter(names)
        asked: set[tuple[str, int]] = set()

        def request(name: str | None) -> str | None:
            if name and by_block and (group := self._place(name)[:2]) not in asked:
                asked.add(group)
                if not self._pieces.has(key := self._key(*group)):
                    self.prefetcher.start(key, partial(self._laid_out, *group))
            return name

        return ahead(map(request, names), IMAGES_AHEAD)

    def blocks(self, names: np.ndarray) -> np.ndarray:
        numbers: dict[tuple[str, int], int] = {}
        groups = (self._place(decoded_name(name))[:2] for name in names.tolist())
        return np.array([numbers.setdefault(group, len(numbers)) for group in groups])

    @cached_property
    def _pieces(self) -> Pieces:
        name = key_digest(sorted(shard[0] for shard in self.shards.values()))
        entry = Entry(cache_home() / "pictures" / f"rows-{name}", self.limit)
        entry.claim(min(2 * self._size, self.limit // 2))
        return Pieces(entry)

    def _place(self, name: str) -> tuple[str, int, int]:
        """The file, the row group, and the row in that."""
        file, _, row = name.rpartition("#")
        group = bisect.bisect_right(starts := self.shards[file][2], int(row)) - 1
        return file, group, int(row) - starts[group]

    def _key(self, file: str, group: int) -> tuple[str, str, int]:
        identity, column, *_ = self.shards[file]
        return identity, column, group

    def _laid_out(self, file: str, group: int) -> bytes:
        if content := self._recent.get(key := self._key(file, group)):
            return content
        self._pieces.write(key, content := _row_group(self.root / file, *key[1:]))
        return content

    def _remember(self, key: object, content: bytes) -> None:
        """Where the cache cannot hold them all, the last row groups stay in memory too."""
        room = MOST_IN_MEMORY * (self.reserve() < self._size)
        self._recent[key] = content
        while len(self._recent) > 1 and sum(map(len, self._recent.values())) > room:
            del self._recent[next(iter(self._recent))]

    @cached_property
    def _size(self) -> int:
        return sum(shard[3] for shard in self.shards.values())


def _cell(read: Callable[[int, int], bytes | None], row: int) -> bytes | None:
    if not (bounds := read(row * BOUND.size // 2, BOUND.size)):
        return None
    start, end = BOUND.unpack(bounds)
    return read(start, end - start)


def holds_images(path: AnyPath) -> bool:
    """If not, it may be a table that names them."""
    with _opened(path) as shard:
        return any(_holds_bytes(field.type) for field in shard.schema_arrow)


def read_records(path: AnyPath) -> list[dict[str, Any]]:
    with _opened(path) as shard:
        header = [field.name for field in shard.schema_arrow if not _holds_bytes(field.type)]
        cells = [_values(shard, name) for name in header]
    return [dict(zip(header, row, strict=True)) for row in zip(*cells, strict=True)]


def row_count(path: AnyPath) -> int:
    with _opened(path) as shard:
        return int(shard.metadata.num_rows)


def add_shard(
    store: ParquetRows, file: str, given: Columns
) -> tuple[list[str], list[Sequence[str]], int]:
    """Its header, its columns, and that of the images, which has each row's name in their place."""
    with _opened(path := store.root / file) as shard:
        schema, rows = shard.schema_arrow, shard.metadata.num_rows
        header, binary = schema.names, [at for at, f in enumerate(schema) if _holds_bytes(f.type)]
        image = binary[0] if len(binary) == 1 else columns.find_column("file", header, given, path)
        if image is None or image not in binary:
            raise columns.undecided("file", header, [[column] for column in binary], path)
        store.add(file, header[image], shard.metadata)
        cells: list[Sequence[str]] = [[""] * rows for _ in header]
        for at, field in enumerate(schema):
            if at not in binary and not pa.types.is_struct(field.type):
                cells[at] = list(map(as_cell, _values(shard, field.name)))
    cells[image] = [f"{file}#{row:06d}" for row in range(rows)]
    return header, cells, image


def _values(shard: pq.ParquetFile, column: str) -> list[Any]:
    """A column, with names in place of numbered labels. A number with no name becomes None."""
    values: list[Any] = shard.read(columns=[column])[column].to_pylist()
    if not (names := _class_names(shard.schema_arrow, column)):
        return values
    return [list(map(names.get, v)) if isinstance(v, list) else names.get(v) for v in values]


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema, column: str) -> dict[Any, str]:
    """The names of numbered labels, which the hub keeps in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        feature = features[column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(enumerate(feature["names"]))
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _row_group(path: AnyPath, column: str, group: int) -> bytes:
    """Where each cell begins, and then the cells."""
    with _opened(path) as shard:
        stored = shard.read_row_group(group, columns=[column], use_threads=False)[column]
    cells = []
    for cell in (one.as_py() for one in stored):
        # The hub's form is the bytes, or else a path.
        content, name = (
            (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        )
        cells.append(PATH + name.encode() if name and not content else CONTENT + (content or b""))
    starts = itertools.accumulate(map(len, cells), initial=8 * (len(cells) + 1))
    return b"".join([np.array(list(starts), "<u8").tobytes(), *cells])


@contextmanager
def _opened(path: AnyPath) -> Iterator[pq.ParquetFile]:
    try:
        if isinstance(path, Path):
            refuse_pipe(path)
        with pq.ParquetFile(path if isinstance(path, Path) else path.open("rb")) as shard:
            yield shard
    except MemoryError as error:
        raise OnwardError(
            f"There is not enough memory to read {path}.",
            "Write it with smaller row groups, or give the command more memory.",
        ) from error
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a readable Parquet file ({error}).",
            "Download it again. A clone made without Git LFS holds only pointers to the files.",
        ) from error
