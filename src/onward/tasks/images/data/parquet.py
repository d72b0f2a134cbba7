"""Images inside Parquet files, as the Hugging Face hub stores them."""

import bisect
import functools
import itertools
import json
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onward.engine.errors import OnwardError, UserError, refuse_pipe
from onward.tasks.images.data import columns
from onward.tasks.images.data.cells import as_cell
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.decode import NamedBytes, Source
from onward.tasks.images.data.listing import (
    SPLIT_WORDS,
    file_stamp,
    split_named,
)

log = logging.getLogger(__name__)
_one_reader = threading.Lock()  # so that only one decoding thread reads each row group


class ParquetRows:
    """The store of images named `FILE#ROW`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.shards: dict[str, tuple[str, str, list[int]]] = {}
        """For each file: its stamp, its image column, and the first row of each row group."""

    def add(self, file: str, column: str, metadata: pq.FileMetaData) -> None:
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        starts = list(itertools.accumulate(sizes, initial=0))
        self.shards[file] = file_stamp(self.root / file), column, starts

    def fetch(self, name: str) -> Source:
        file, _, row = name.rpartition("#")
        stamp, column, starts = self.shards[file]
        group = bisect.bisect_right(starts, int(row)) - 1
        with _one_reader:
            cells = _row_group(self.root / file, stamp, column, group)
        cell = cells[int(row) - starts[group]].as_py()
        if isinstance(cell, dict):  # the hub's form: the bytes, or else a path
            if not cell["bytes"] and cell.get("path"):
                return self.root / cell["path"]
            cell = cell["bytes"]
        content = NamedBytes(cell or b"")
        content.name = self.describe(name)
        return content

    def stamp(self, name: str) -> str:
        return str(self.shards[name.rpartition("#")[0]][:2])

    def describe(self, name: str) -> str:
        return str(self.root / name)


def holds_images(path: Path) -> bool:
    """If not, it may be a table that names them."""
    with _opened(path) as shard:
        return any(_holds_bytes(field.type) for field in shard.schema_arrow)


def read_records(path: Path) -> list[dict[str, Any]]:
    with _opened(path) as shard:
        header = [field.name for field in shard.schema_arrow if not _holds_bytes(field.type)]
        cells = [_values(shard, name) for name in header]
    return [dict(zip(header, row, strict=True)) for row in zip(*cells, strict=True)]


def of_known_splits(root: Path, files: list[str]) -> list[str]:
    """`files` without the splits that are not train, val or test, such as corrupted copies."""
    by_name = defaultdict(list)
    for file in files:
        by_name[_split_name(file)].append(file)
    outright = {split_named(n) for n in by_name if any(n in w for w in SPLIT_WORDS.values())}
    known = {
        name
        for name in by_name
        if (split := split_named(name)) and (name in SPLIT_WORDS[split] or split not in outright)
    }
    if not known and len(by_name) == 1:
        return files
    fix = "To use one, put train, val or test in its files' names, or make it the data.root."
    if not known:
        raise UserError(f"No split under {root} has a known name: {', '.join(by_name)}.", fix)
    for name in sorted(by_name.keys() - known):
        rows = 0
        for file in by_name[name]:
            with _opened(root / file) as shard:
                rows += shard.metadata.num_rows
        log.warning("Leaving out %d images of the split %s. %s", rows, name or "with no name", fix)
    return [file for file in files if _split_name(file) in known]


def _split_name(file: str) -> str:
    """The hub calls a shard SPLIT-00000-of-00001.parquet, or puts it in a folder of that name."""
    parts = file.casefold().removesuffix(".parquet").split("/")
    hub = re.fullmatch(r"(.+?)-\d+-of-\d+.*", parts[-1])
    named = next(filter(split_named, reversed(parts)), "")
    return re.sub(r"[\W_]*\d.*", "", named) or split_named(named) or (hub[1] if hub else "")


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


@functools.lru_cache(maxsize=4)
def _row_group(path: Path, stamp: str, column: str, group: int) -> pa.ChunkedArray:
    """`stamp` is here only so that a rewritten file is read again."""
    with _opened(path) as shard:
        return shard.read_row_group(group, columns=[column], use_threads=False)[column]


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        refuse_pipe(path)
        with pq.ParquetFile(path) as shard:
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
