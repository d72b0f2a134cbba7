"""Data that is cut into shards: the splits that their names give, and WebDataset's samples.

In a WebDataset tar, the files of one sample share their name up to its first dot.
"""

import json
import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import inventory
from onward.tasks.images.data.cells import as_cell
from onward.tasks.images.data.columns import Columns, undecided
from onward.tasks.images.data.folders import BY_FOLDERS
from onward.tasks.images.data.labels import LabelTable
from onward.tasks.images.data.listing import SPLIT_WORDS, LabelRules, Listing, Question, split_named
from onward.tasks.images.data.packed_files import Shards
from onward.tasks.images.data.storage.location import ARCHIVE
from onward.tasks.images.data.storage.volume import AnyPath, VolumePath

log = logging.getLogger(__name__)
SAMPLE = 64
CLASS = "cls"
TABLES = (".csv", ".tsv", ".xlsx", ".jsonl")
MOST_FIELDS = 256


@dataclass
class Samples:
    """A table with a row for each image. The first column has the images' names."""

    header: list[str]
    cells: list[Sequence[str]]
    shards: list[str]
    """Each row's."""
    imageless: list[str]


def of_known_splits(root: AnyPath, files: list[str], count: Callable[[str], int]) -> list[str]:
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
        rows = sum(map(count, by_name[name]))
        log.warning("Leaving out %d images of the split %s. %s", rows, name or "with no name", fix)
    return [file for file in files if _split_name(file) in known]


def _split_name(file: str) -> str:
    """The hub calls a shard SPLIT-00000-of-00001.parquet, or puts it in a folder of that name."""
    parts = ARCHIVE.sub("", file).casefold().removesuffix(".parquet").split("/")
    hub = re.fullmatch(r"(.+?)-\d+-of-\d+.*", parts[-1])
    named = next(filter(split_named, reversed(parts)), "")
    return re.sub(r"[\W_]*\d.*", "", named) or split_named(named) or (hub[1] if hub else "")


def split_of_shard(file: str) -> str | None:
    return next(filter(None, map(split_named, reversed(file.split("/")))), None)


def are_shards(root: VolumePath, files: list[str]) -> bool:
    """Images in class folders, or with a table of labels, may have notes too, but no `.cls`."""
    volume, texts = root.volume, root.volume.members["text"]
    if root.inner:
        return False
    rows = [row for row, file in enumerate(files) if file.lower().endswith(inventory.IMAGES)]
    rows = rows[:: 1 + len(rows) // SAMPLE]
    keys = [_key_and_field(files[row])[0] for row in rows]

    def has(key: str, field: str) -> bool:
        return (row := volume.find(f"{key}.{field}")) is not None and texts[row] is not None

    def mostly_have(*fields: str) -> bool:
        return 2 * sum(any(has(key, field) for field in fields) for key in keys) > len(keys)

    is_flat = len(set(map(posixpath.dirname, keys))) == len(set(volume.archives_of(rows)))
    has_table = any(file.lower().endswith(TABLES) for file in files)
    return mostly_have(CLASS) or (
        is_flat and not has_table and mostly_have("json", "txt", "class", "label")
    )


def list_shards(
    root: VolumePath, files: list[str], given: Columns | None, rules: LabelRules
) -> Listing:
    """All shards make one table, as one shard may hold only one class.

    `given` is None if the labels are to come from elsewhere.
    """
    samples, columns = _read_samples(root, files, given or {}), dict(given or {})
    if CLASS in samples.header and not columns.get("label"):
        columns["label"] = CLASS
    listing = Listing(Shards(root), [], origin="WebDataset shards", tables=[root])
    listing.skipped = {str(root / key): "it has no image" for key in samples.imageless}
    rows = range(1, len(samples.shards) + 1)
    table = LabelTable(root, samples.header, samples.cells, rows, 0, columns, rules)
    if given is not None and not table.has_label_header:  # a note need not be a label
        question = undecided("label", table.header, table.choices, root)
        raise Question(question.cause, question.fix, [*question.answers[:2], BY_FOLDERS])
    listing.images = table.read_into(listing, None if given is None else table.only(table.choices))
    used = list(sizes := Counter(samples.shards))
    if given is not None and rules.labels_from != "literal":
        used = of_known_splits(root, used, sizes.__getitem__)
    splits = {file: split_of_shard(file) for file in used}
    if any(splits.values()):
        shard_of = dict(zip(samples.cells[0], samples.shards, strict=True))
        kept = (image for image in listing.images if shard_of[image.name] in splits)
        listing.images = [p.in_split(p.split or splits[shard_of[p.name]]) for p in kept]
    return listing


def _read_samples(root: VolumePath, files: list[str], given: Columns) -> Samples:
    images: dict[str, dict[int, str]] = defaultdict(dict)
    fields: dict[str, dict[int, str]] = defaultdict(dict)
    firsts: list[int] = []
    last, tidied = None, dict[str, str]()
    for place, (name, text) in enumerate(zip(files, root.volume.members["text"], strict=True)):
        key, field = _key_and_field(name)
        if key != last:
            last, row = key, len(firsts)
            firsts.append(place)
        if text is None:
            if name.lower().endswith(inventory.IMAGES):
                images[field.lower()][row] = name
        elif field == "json":
            for column, value in _fields_in(text).items():
                fields[column][row] = as_cell(value)
        else:
            fields[field][row] = tidied.get(text) or tidied.setdefault(text, as_cell(text))
    chosen = _chosen(images, given.get("file"), root)
    rows = sorted(chosen)
    header = sorted(fields, key=lambda field: -len(fields[field]))[:MOST_FIELDS]
    cells: list[Sequence[str]] = [[fields[field].get(row, "") for row in rows] for field in header]
    shards = root.volume.archives_of([firsts[row] for row in rows])
    labelled = {row for field in header for row in fields[field] if row not in chosen}
    imageless = [_key_and_field(files[firsts[row]])[0] for row in sorted(labelled)]
    return Samples(["", *header], [[chosen[row] for row in rows], *cells], shards, imageless)


def _chosen(images: dict[str, dict[int, str]], asked: object, root: VolumePath) -> dict[int, str]:
    """Each sample's image. One such as `depth.png` beside a `jpg` is not it."""
    if asked is not None and asked not in images:
        cause = f"data.columns.file={asked} is no kind of image in {root}."
        raise UserError(cause, suggest(asked, sorted(images)))
    kinds = [str(asked)] if asked else [kind for kind in images if "." not in kind] or list(images)
    chosen = {row: name for kind in kinds for row, name in images[kind].items()}
    if len(chosen) < sum(len(images[kind]) for kind in kinds):
        common = [kind for kind, _ in Counter({k: len(images[k]) for k in kinds}).most_common(3)]
        raise Question(
            f"The samples in {root} have several images each: {', '.join(common)}.",
            "Give the extension of the one to use as data.columns.file.",
            [{"data.columns.file": kind} for kind in common],
        )
    return chosen


def _key_and_field(name: str) -> tuple[str, str]:
    dot = name.find(".", name.rfind("/") + 1)
    return (name, "") if dot < 0 else (name[:dot], name[dot + 1 :])


def _fields_in(text: str) -> dict[str, object]:
    try:
        value = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}  # the sample is then reported as having no label
    return value if isinstance(value, dict) else {"json": value}
