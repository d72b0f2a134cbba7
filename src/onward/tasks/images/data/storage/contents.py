"""The table of all that a location holds: its loose files, and the members of its archives.

An archive among other files stands for a folder of its name, less the extension.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.walk import is_ignored
from onward.tasks.images.data.listing import encoded_names
from onward.tasks.images.data.storage import archives
from onward.tasks.images.data.storage.archives import Member
from onward.tasks.images.data.storage.location import ARCHIVE
from onward.tasks.images.data.storage.pieces import Notes
from onward.tasks.images.data.storage.prefetching import Prefetcher, ahead
from onward.tasks.images.data.storage.ranges import LOOSE, SCANS_AT_ONCE, ZIP, Columns, Ranges

TYPES = {"offset": "u8", "length": "u4", "size": "u4", "check": "u8", "text": "O"}


def contents_of(ranges: Ranges) -> Columns:
    """Sorted by `name`. `file` is the row in `ranges.files`, and the rest are a Member's fields."""
    scan = partial(_of_archive, ranges, Notes())
    packed = np.flatnonzero(ranges.files["kind"] != LOOSE).tolist()
    scans: Iterable[Columns] = map(scan, packed)
    if ranges.location.is_remote:  # one request at a time would leave the network idle
        scanner = Prefetcher()
        started = (scanner.start(file, partial(scan, file)) for file in packed)
        scans = (future.result() for future in ahead(started, SCANS_AT_ONCE - 1))
    parts = [*track(scans, "Reading archives", len(packed)), _of_loose_files(ranges)]
    order = np.concatenate([part["name"] for part in parts]).argsort(kind="stable")
    table = {key: np.concatenate([p.pop(key) for p in parts])[order] for key in list(parts[0])}
    if len(twice := np.flatnonzero(table["name"][1:] == table["name"][:-1])):
        one, other = map(ranges.name, table["file"][twice[0] :][:2].tolist())
        place = ranges.location.describe()
        raise UserError(f"{one} and {other} in {place} hold the same files.", "Keep one of them.")
    return table


def _of_loose_files(ranges: Ranges) -> Columns:
    files = np.flatnonzero(ranges.files["kind"] == LOOSE).astype("u4")
    columns = {key: np.zeros(len(files), kind) for key, kind in TYPES.items()}
    columns["text"][:] = None
    columns["length"][:] = ranges.files["size"][files].clip(max=archives.LARGEST_MEMBER)
    return columns | {"name": ranges.files["name"][files], "file": files}


def _of_archive(ranges: Ranges, notes: Notes, file: int) -> Columns:
    place = ranges.location.describe(ranges.name(file))
    with archives.explaining_damage(place):
        # The last member of a name counts, as in unpacking.
        found = {member[0]: member for member in _members(ranges, notes, file, place)}
    if max(map(len, found), default=0) > archives.LONGEST_NAME:
        cause = f"{place} has a name of over {archives.LONGEST_NAME} letters."
        raise UserError(cause, archives.UNPACK)
    has_junk = is_ignored("/".join(found))  # one search is quicker than one for each
    names = [name for name in found if name and not (has_junk and is_ignored(name))]
    # A link takes its target's bytes. One that leads out of the archive is an empty file.
    members = [found.get(found[name][-1] or name, found[name]) for name in names]
    folder = "" if ranges.location.is_one_archive else ARCHIVE.sub("/", ranges.name(file))
    values = dict(zip(archives.FIELDS, zip(*members, strict=True), strict=False))
    return {key: np.array(values.get(key, ()), kind) for key, kind in TYPES.items()} | {
        "name": encoded_names([folder + name for name in names]),
        "file": np.full(len(names), file, "u4"),
    }


def _members(ranges: Ranges, notes: Notes, file: int, place: str) -> list[Member]:
    identity = ranges.identity(file)
    if ranges.kind(file) == ZIP:
        return notes.recall(("zip", identity), partial(archives.scan_zip, ranges.open(file), place))
    stream, found, start = ranges.open_to_scan(file), [], 0
    while start is not None:
        scan = partial(archives.scan_tar, stream, start, place)
        members, start = notes.recall(("tar", identity, start), scan)
        found += members
    return found
