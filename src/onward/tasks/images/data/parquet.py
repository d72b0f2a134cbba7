"""Images inside Parquet files, as the Hugging Face hub stores them."""

import bisect
import functools
import itertools
import json
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onward.engine.errors import OnwardError, UserError, refuse_pipe, suggest
from onward.tasks.images.data import columns
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.decode import NamedBytes, Source
from onward.tasks.images.data.listing import (
    SPLIT_WORDS,
    SPLITS,
    ImageRecord,
    Listing,
    as_cell,
    composed,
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


def list_parquet(root: Path, files: list[str], given: Columns) -> Listing:
    """List the rows of the Parquet `files`, which are relative to `root`."""
    store = ParquetRows(root)
    listing = Listing(store, [], origin="Parquet files")
    for file in files:
        with _opened(root / file) as shard:
            _add_rows(listing, store, file, shard, given)
    return listing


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


def _add_rows(
    listing: Listing, store: ParquetRows, file: str, shard: pq.ParquetFile, given: Columns
) -> None:
    roles, labels = _roles(shard, given, store.describe(file))
    store.add(file, roles.pop("file"), shard.metadata)
    cells = {role: _values(shard, column, named=False) for role, column in roles.items()}
    values = {column: _values(shard, column) for column in labels}
    file_split = next(filter(None, map(split_named, reversed(file.split("/")))), None)
    for row, label in enumerate(values[labels[0]]):
        name = f"{file}#{row:06d}"
        split = split_named(str(cells["split"][row])) if "split" in cells else file_split
        if split is None and "split" in cells:
            value = cells["split"][row]
            raise UserError(
                f"The split of {store.describe(name)} is {value!r}.", suggest(value, SPLITS)
            )
        group = cells["group"][row] if "group" in cells else None
        if len(labels) > 1:
            flags = {column: as_cell(values[column][row]) for column in labels}
            label = columns.flagged(flags, store.describe(name))
        if label not in (None, ""):
            text = composed(as_cell(label) if isinstance(label, list) else str(label))
            group = None if group is None else str(group)
            listing.images.append(ImageRecord(name, text, split, group))
        elif split != "test":  # the hub marks a test set's hidden labels with -1
            listing.skipped[store.describe(name)] = "it has no label"


def _roles(shard: pq.ParquetFile, given: Columns, file: str) -> tuple[dict[str, str], list[str]]:
    """The column of each role, and those of the labels."""
    schema = shard.schema_arrow
    header = schema.names
    binary = [at for at, field in enumerate(schema) if _holds_bytes(field.type)]
    image = binary[0] if len(binary) == 1 else columns.find_column("file", header, given, file)
    if image is None or image not in binary:
        raise columns.undecided("file", header, binary, file)
    found = {role: columns.find_column(role, header, given, file) for role in ("split", "group")}
    free = [at for at in range(len(header)) if at not in (*binary, *found.values())]
    labels = columns.label_columns(
        header, given, free, file, lambda at: map(as_cell, _values(shard, header[at]))
    )
    if pa.types.is_struct(schema[labels[0]].type):
        raise UserError(
            f"The column {header[labels[0]]} of {file} holds several values an image.",
            "Name a column with a class, or a list of them, an image: data.columns.label=...",
        )
    found["file"] = image
    roles = {role: header[at] for role, at in found.items() if at is not None}
    return roles, [header[at] for at in labels]


def _values(shard: pq.ParquetFile, column: str, named: bool = True) -> list[Any]:
    """A column, with names in place of numbered labels. A number with no name becomes None."""
    values: list[Any] = shard.read(columns=[column])[column].to_pylist()
    if not (named and (names := _class_names(shard.schema_arrow, column))):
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
