"""A run's index.bin: its images, read and split, in one file that every rank maps into memory.

The first rank writes it. It only saves time: without it, the data is listed and split again.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from onward.config.schema import AUTO, SOURCE
from onward.config.tree import map_text
from onward.engine.cache import is_intact, seal
from onward.engine.errors import UserError
from onward.engine.files import digest, replacing
from onward.engine.run import INDEX_FILE, SPLIT_FILE
from onward.engine.secrets import redact
from onward.task import Context
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.listing import ImageStore, Listing
from onward.tasks.images.data.packed_files import PackedFiles, Shards, files_under
from onward.tasks.images.data.records import Kind, Records
from onward.tasks.images.data.selection import Selection
from onward.tasks.images.data.sources import folder_of, named_tables
from onward.tasks.images.data.storage.location import Location
from onward.tasks.images.data.storage.pieces import key_digest
from onward.tasks.images.data.storage.ranges import Columns, Ranges
from onward.tasks.images.data.storage.volume import AnyPath, Volume, name_in

VERSION = 1
ALIGNMENT = 64
DECIDING = (
    *("root", "columns", "separator", "label_map", "groups", "problem", "max_skipped"),
    *("val_fraction", "split_seed", "split_by", "levels", "bands", "decode_first"),
)
KEYS = ("id", "seed", *(f"data.{key}" for key in DECIDING), *ImageDataConfig.marked(SOURCE))
"""The settings on which the selection depends."""


@dataclass(frozen=True)
class Index:
    store: ImageStore
    selection: Selection
    digests: np.ndarray
    """Of all the listed images. They name the entry in the image cache."""
    facts: dict[str, Any]
    """What else the first rank has found out about the images."""

    @property
    def listing(self) -> Listing:
        images: Any = self.selection.images
        return Listing(self.store, images, problem=self.selection.problem)  # type: ignore[arg-type]


def can_be_indexed(config: ImageDataConfig, context: Context) -> bool:
    """The folds' predictions need a table's other columns, which the index does not hold."""
    data = config.data
    has_files = (data.root or data.labels) and not data.dataset
    return bool(context.training and context.origin and has_files and not data.folds)


def stamp_of(config: ImageDataConfig) -> str:
    """Different whenever a file may be. It takes a listing of the files, and reads none."""
    data, stamps = config.data, hashlib.sha256()
    tables = [*named_tables(data.labels), *data.correction_tables]
    for location in (_location(config), *(Location.of(t, is_file=True) for t in tables)):
        with suppress(UserError, OSError):  # listing the images says what is wrong
            for name in location.names():
                stamps.update(repr(tuple(location.file(name))).encode())
    return stamps.hexdigest()


def read_index(config: ImageDataConfig, context: Context, stamp: str | None) -> Index | None:
    """None unless it fits. A rank that has no `stamp` trusts the first rank to have checked."""
    assert context.origin
    with suppress(OSError):
        if is_intact(path := context.origin / INDEX_FILE):
            about, arrays = _mapped(path)
            if about["version"] == VERSION and _fits(about, config, context, stamp):
                return _index(about, arrays, config)
    return None


def write_index(index: Index, config: ImageDataConfig, folder: Path, stamp: str) -> Index:
    """Returns it as it is then mapped."""
    selection, records = index.selection, index.selection.records
    about = {
        "version": VERSION,
        "stamp": stamp,
        "split": digest(folder / SPLIT_FILE),
        "settings": dict(_settings(config)),
        "resolved": [key for key in KEYS if key in config.resolved],
        "fingerprint": selection.fingerprint,
        "selection": {f.name: getattr(selection, f.name) for f in fields(selection)}
        | {"images": records.kinds, "columns": {}},
        "facts": index.facts,
    }
    arrays = {"digests": index.digests} | _named("images", records.columns)
    about["store"], stored = _stored(index.store, records, config)
    _write(folder / INDEX_FILE, about, arrays | stored)
    return _index(*_mapped(folder / INDEX_FILE), config)


def _settings(config: ImageDataConfig) -> Iterator[tuple[str, str]]:
    """As digests, since a setting may hold a secret."""
    tree = config.to_tree()
    for key in KEYS:
        value = tree.get(key)
        yield key, AUTO if value == AUTO else key_digest(map_text(value, redact))
    yield "earlier", key_digest(config.earlier_runs)


def _fits(
    about: dict[str, Any], config: ImageDataConfig, context: Context, stamp: str | None
) -> bool:
    assert context.origin
    are_same = (
        now == about["settings"].get(key) or (now == AUTO and key in about["resolved"])
        for key, now in _settings(config)
    )
    stored = context.checkpoint_metadata
    if not all(are_same) or (stored and stored["fingerprint"] != about["fingerprint"]):
        return False
    split = context.origin / SPLIT_FILE
    return not stamp or (about["stamp"] == stamp and about["split"] == digest(split))


def _index(about: dict[str, Any], arrays: Columns, config: ImageDataConfig) -> Index:
    values = about["selection"]
    records = Records(_part("images", arrays), list(map(Kind._make, values["images"])))
    selection = Selection(**values | {"images": records})
    vars(selection)["fingerprint"] = about["fingerprint"]
    return Index(
        _store(about["store"], arrays, config), selection, arrays["digests"], about["facts"]
    )


def _stored(
    store: Any, records: Records, config: ImageDataConfig
) -> tuple[dict[str, Any], Columns]:
    """Nothing in it says where the data is: that is `data.root`."""
    about = {"kind": type(store).__name__, "shards": getattr(store, "shards", None)}
    if isinstance(store.root, Path):
        return about | {"inner": name_in(_location(config).base, store.root) or ""}, {}
    volume = store.root.volume
    rows: Any = slice(None)
    if isinstance(store, PackedFiles):
        rows = np.sort(volume.rows(store.from_top(records.columns["name"])))
    members = {key: column[rows] for key, column in volume.members.items() if key != "text"}
    arrays = _named("files", volume.ranges.files) | _named("members", members)
    return about | {"inner": store.root.inner}, arrays


def _store(about: dict[str, Any], arrays: Columns, config: ImageDataConfig) -> ImageStore:
    limit = config.data.cache_bytes
    top: AnyPath = Path(_location(config).base)
    if files := _part("files", arrays):
        ranges = Ranges(_location(config), files, limit)
        top = Volume(ranges, _part("members", arrays)).root
    root: Any = top / about["inner"]
    if about["shards"] is None:
        return Shards(root) if about["kind"] == Shards.__name__ else files_under(root)
    from onward.tasks.images.data.parquet import ParquetRows

    return ParquetRows(root, limit, about["shards"])


def _location(config: ImageDataConfig) -> Location:
    return Location.of(config.data.root or folder_of(list(named_tables(config.data.labels))))


def _named(table: str, columns: Columns) -> Columns:
    return {f"{table}.{key}": column for key, column in columns.items()}


def _part(table: str, arrays: Columns) -> Columns:
    return {k.partition(".")[2]: array for k, array in arrays.items() if k.startswith(f"{table}.")}


def _write(path: Path, about: dict[str, Any], arrays: Columns) -> None:
    """A line of JSON, the arrays, and a CRC-32."""
    layout = {key: (array.dtype.str, len(array)) for key, array in arrays.items()}
    with replacing(path) as temporary:
        with temporary.open("wb") as file:
            file.write(json.dumps(about | {"arrays": layout}).encode() + b"\n")
            for array in arrays.values():
                file.write(bytes(-file.tell() % ALIGNMENT))
                array.tofile(file)
        seal(temporary)


def _mapped(path: Path) -> tuple[dict[str, Any], Columns]:
    with path.open("rb") as file:
        about, at = json.loads(file.readline()), file.tell()
        content, arrays = np.memmap(file, mode="r"), {}
    for key, (kind, count) in about["arrays"].items():
        at += -at % ALIGNMENT
        arrays[key] = np.frombuffer(content, kind, count, at)
        at += arrays[key].nbytes
    return about, arrays
