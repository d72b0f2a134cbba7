"""Pictures inside Parquet files, as the Hugging Face hub stores them."""

import bisect
import functools
import itertools
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onward.engine.errors import OnwardError, UserError, refuse_pipe, suggest
from onward.tasks.images.data import tables
from onward.tasks.images.data.decode import NamedBytes, Source
from onward.tasks.images.data.listing import (
    SPLITS,
    Listing,
    Picture,
    composed,
    file_stamp,
    split_named,
)
from onward.tasks.images.data.tables import Columns

_one_reader = threading.Lock()  # so that only one decoding thread reads each row group


class ParquetRows:
    """The store of pictures named `FILE#ROW`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.shards: dict[str, tuple[str, str, list[int]]] = {}
        """For each file: its stamp, its picture column, and the first row of each row group."""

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
    listing = Listing(store, [])
    for file in files:
        with _opened(root / file) as shard:
            _add_rows(listing, store, file, shard, given)
    return listing


def _add_rows(
    listing: Listing, store: ParquetRows, file: str, shard: pq.ParquetFile, given: Columns
) -> None:
    roles = _roles(shard.schema_arrow, given, store.describe(file))
    store.add(file, roles.pop("file"), shard.metadata)
    names = _class_names(shard.schema_arrow, roles["label"])
    table = shard.read(columns=list(roles.values()))
    cells = {role: table[column].to_pylist() for role, column in roles.items()}
    file_split = next(filter(None, map(split_named, reversed(file.split("/")))), None)
    for row, label in enumerate(cells["label"]):
        name = f"{file}#{row:06d}"
        split = split_named(str(cells["split"][row])) if "split" in cells else file_split
        if split is None and "split" in cells:
            value = cells["split"][row]
            raise UserError(
                f"The split of {store.describe(name)} is {value!r}.", suggest(value, SPLITS)
            )
        group = cells["group"][row] if "group" in cells else None
        if label not in (None, "") and not (names and label not in names):
            text = composed(str(names.get(label, label)))
            group = None if group is None else str(group)
            listing.pictures.append(Picture(name, text, split, group))
        elif split != "test":  # the hub marks a test set's hidden labels with -1
            listing.skipped[store.describe(name)] = f"its label is {label!r}"


def _roles(schema: pa.Schema, given: Columns, file: str) -> dict[str, str]:
    header = schema.names
    binary = [at for at, field in enumerate(schema) if _holds_bytes(field.type)]
    picture = binary[0] if len(binary) == 1 else tables.find_column("file", header, given, file)
    if picture is None or picture not in binary:
        raise tables.undecided("file", header, binary, file)
    found = {role: tables.find_column(role, header, given, file) for role in ("split", "group")}
    free = [at for at in range(len(header)) if at not in (*binary, *found.values())]
    label = tables.label_column(header, given, free, file)
    if pa.types.is_nested(schema[label].type):
        raise UserError(
            f"The column {header[label]} of {file} holds several values a picture.",
            "Name a column with one class a picture: data.columns.label=...",
        )
    found |= {"file": picture, "label": label}
    return {role: header[at] for role, at in found.items() if at is not None}


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema, column: str) -> dict[Any, str]:
    """The names of numbered labels, which the hub keeps in the file's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return dict(enumerate(features[column]["names"]))
    except (KeyError, TypeError, ValueError):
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
