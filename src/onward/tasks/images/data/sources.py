"""From what the user pointed at to one listing, or to a question and its answers."""

import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock
from PIL import Image

from onward.config.interpolation import inert
from onward.engine.cache import create_entry
from onward.engine.console import silenced
from onward.engine.errors import UserError, command_with
from onward.engine.files import cache_home, clear_temporaries, replacing, writing
from onward.tasks.images.config import ImageDataSettings
from onward.tasks.images.data import inventory, shards
from onward.tasks.images.data.columns import Columns
from onward.tasks.images.data.corrections import corrected
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.file_names import has_likely_classes, list_file_names
from onward.tasks.images.data.folders import BY_FOLDERS, ClassFolders, Folder, class_folders
from onward.tasks.images.data.groups import grouped
from onward.tasks.images.data.label_values import settle
from onward.tasks.images.data.labels import LabelTable
from onward.tasks.images.data.layout import Layout, NamedTables, naming
from onward.tasks.images.data.listing import (
    LabelRules,
    Listing,
    Question,
    composed,
)
from onward.tasks.images.data.packed_files import files_under, open_root, open_table_at
from onward.tasks.images.data.storage.volume import AnyPath, VolumePath, name_in
from onward.tasks.images.objectives import OBJECTIVES

BRIGHTEST = 16
MOST_ANSWERS, MOST_TRIED = 3, 12
PATHS = ("data.root", "data.labels")
WORD = re.compile(r"(?!(true|false|null|inf|nan)$)[a-z]\w*", re.ASCII | re.IGNORECASE)
BY_NAMES = {"data.labels_from": "names"}
Answer = tuple[str, dict[str, Any]]
"""What some settings give, and those settings."""
Labels = str | Path | list[str] | dict[Any, Any]
"""A table, several, or one for each split."""


def list_images(
    root: Path | str | None,
    labels: Labels | None = None,
    dataset: str | None = None,
    columns: Columns | None = None,
    rules: LabelRules | None = None,
    cache_bytes: int = 0,
) -> Listing:
    """Every labelled image, in an order that depends on the names alone."""
    source = Source(
        str(root) if root else None,
        labels,
        dataset,
        columns or {},
        rules or LabelRules(),
        cache_bytes,
    )
    try:
        return source.listing()
    except Question as question:
        raise asked(question, source.answers(question)) from None


def listing_for(data: ImageDataSettings, resolved: Collection[str] = ()) -> Listing:
    """`resolved` names the settings that were left open."""
    rules = LabelRules(
        data.problem,
        data.labels_from,
        data.name_pattern,
        data.separator,
        "data.problem" in resolved,
        tuple(Path(table).expanduser() for table in data.correction_tables if table),
        data.label_map or {},
        data.groups,
        data.group_pattern,
    )
    columns = data.columns.to_dict()
    return list_images(data.root, data.labels, data.dataset, columns, rules, data.cache_bytes)


def asked(question: Question, answers: list[Answer]) -> Question:
    """With a whole command for each answer, under a line that says what it gives."""
    lines = [f"\n{gives}:\n  {command_with(*as_words(settings))}" for gives, settings in answers]
    return Question(question.cause, question.fix + "".join(lines), dict(answers).values())


def as_words(settings: dict[str, Any]) -> Iterator[str]:
    """In Hydra's grammar, which paths do not pass through."""
    for key, value in settings.items():
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        bare = text.replace('"', "")
        if isinstance(value, str) and (key in PATHS or WORD.fullmatch(value)):
            text = value
        elif isinstance(value, dict) and re.fullmatch(r"\{([-\w]+:[-\w]+,?)+\}", bare, re.ASCII):
            text = bare
        else:
            if isinstance(value, dict):  # Hydra takes no quoted keys
                text = "'{}'".format(text.replace("'", r"\'"))
            text = inert(text)
        yield f"{key}={text}"


@dataclass(frozen=True)
class Source:
    root: str | None
    labels: Labels | None
    dataset: str | None
    columns: Columns
    rules: LabelRules
    cache_bytes: int

    def listing(self) -> Listing:
        tables, rules = named_tables(self.labels), self.rules
        if self.dataset:
            from onward.tasks.images.data.named import list_named

            folder = Path(self.root).expanduser() if self.root else None
            packed = replace(list_named(self.dataset, folder), origin=self.dataset)
            listing = self._relabelled(packed, self._opened(tables, None))
        else:
            root, files = open_root(self.root or folder_of(list(tables)), self.cache_bytes)
            listing = self._list_files(root, files, self._opened(tables, root))
        listing.images.sort(key=lambda image: composed(image.name))
        if rules.labels_from == "literal" and rules.problem == "multiclass" and not rules.label_map:
            listing.images = [image for image in listing.images if image.label]
        else:
            listing = settle(listing, rules)
        if rules.corrections:
            listing = corrected(listing, rules.corrections)
        return grouped(listing, rules)

    def answers(self, question: Question) -> list[Answer]:
        """Those that work, with what they give. One that meets a further question is extended."""
        waiting, working = list(question.answers), list[Answer]()
        for _ in range(MOST_TRIED):
            if not waiting or len(working) == MOST_ANSWERS:
                break
            if (source := self._with(settings := waiting.pop(0))) == self:
                continue
            try:
                with silenced():
                    listing = source.listing()
                labels = [image.label for image in listing.images if image.split in (None, "train")]
                summary = OBJECTIVES[listing.problem].for_training_on(labels).summary()
            except Question as further:
                waiting[:0] = [settings | more for more in further.answers[:2]]
            except UserError:
                continue
            else:
                working.append((f"For {len(listing.images)} images, {summary}", settings))
        return working

    def _with(self, settings: dict[str, Any]) -> Self:
        values = {key.removeprefix("data."): value for key, value in settings.items()}
        columns = {key[8:]: values.pop(key) for key in list(values) if key.startswith("columns.")}
        root, labels = values.pop("root", self.root), values.pop("labels", self.labels)
        rules = replace(self.rules, **values)
        return replace(
            self,
            root=root,
            labels=labels,
            columns={**self.columns, **columns},
            rules=rules,
        )

    def _opened(self, tables: dict[str, str | None], root: AnyPath | None) -> NamedTables:
        return {open_table_at(t, root, self.cache_bytes): split for t, split in tables.items()}

    def _list_files(self, root: AnyPath, files: list[str], named: NamedTables) -> Listing:
        may_be_shards = self.rules.labels_from in (None, "literal") and not self.rules.name_pattern
        if may_be_shards and isinstance(root, VolumePath) and shards.are_shards(root, files):
            given = None if named else self.columns
            return self._relabelled(shards.list_shards(root, files, given, self.rules), named)
        real = os.path.realpath(str(root))
        apart = {name_in(real, path.resolve()) for path in self.rules.corrections}
        files = [file for file in files if file not in apart]
        if parquet := _parquet_shards(root, files):
            return self._relabelled(self._list_parquet(root, parquet, named), named)
        images = inventory.images_among(root, files)
        try:
            listing = self._list_images(root, files, images, named)
        except UserError as error:
            if named and images:  # the message is about a table that the user chose
                raise
            answers, names = getattr(error, "answers", []), [BY_NAMES] * has_likely_classes(images)
            fix = error.fix + ("" if answers else inventory.advice(root, files, images))
            answers = answers + names if BY_FOLDERS in answers else names + answers
            raise Question(error.cause, fix, answers) from None
        if len({image.label for image in listing.images}) < 2:
            listing.advice = inventory.advice(root, files, images)
            if not named and not self.rules.labels_from and has_likely_classes(images):
                cause = f"The images under {root} are in one folder, with no table of labels."
                raise Question(cause, f"Their names may be labels.{listing.advice}", [BY_NAMES])
        return listing

    def _list_parquet(self, root: AnyPath, files: list[str], named: NamedTables) -> Listing:
        """Their own labels are not read if a table is `named`."""
        from onward.tasks.images.data.parquet import ParquetRows, add_shard, row_count

        store, given = ParquetRows(root, self.cache_bytes), {} if named else self.columns
        if not named and self.rules.labels_from != "literal":
            files = shards.of_known_splits(root, files, lambda file: row_count(root / file))
        listing = Listing(store, [], origin="Parquet files", tables=[root / one for one in files])
        for file in files:
            header, cells, column = add_shard(store, file, given)
            rows, split = range(len(cells[column])), shards.split_of_shard(file)
            table = LabelTable(root / file, header, cells, rows, column, given, self.rules, split)
            images = table.read_into(listing, None if named else table.only(table.choices))
            listing.images += [image.in_split(image.split or split) for image in images]
        return listing

    def _list_images(
        self, root: AnyPath, files: list[str], images: list[str], named: NamedTables
    ) -> Listing:
        source = self.rules.labels_from or ("names" if self.rules.name_pattern else None)
        if named and source not in (None, "literal"):
            raise UserError(
                f"data.labels is set, and the labels are also to come from {source}.",
                "Set data.labels=null, or data.labels_from=null and data.name_pattern=null.",
            )
        listing = Listing(files_under(root), [])
        if source != "literal":
            for reason, find in inventory.UNWANTED.items():
                listing.left_out |= dict.fromkeys(find(root, images), reason)
        photos = [file for file in images if file not in listing.left_out]
        kept = [file for file in files if file not in listing.left_out and file[-4:] != ".csv"]
        may_use_folders = source != "names" and not (named and source)
        folders = class_folders(root, kept if may_use_folders else [], source)
        if source == "names":
            list_file_names(listing, photos, self.rules.name_pattern)
        else:
            index = FileIndex(root, files if named else images, set(listing.left_out))
            layout = Layout(listing, index, folders, self.columns, self.rules)
            layout.read(named, [] if source else files, photos)
        if by_folders := not listing.tables and source != "names":
            folders.report(listing, photos)
        lacking = inventory.report_unused(root, images, listing)
        if len(lacking) > len(listing.images) and not (named or source):
            places = list(dict.fromkeys(file.partition("/")[0] for file in lacking if "/" in file))
            raise Question(
                f"Only {len(listing.images)} images get a label from {listing.origin}, "
                f"and {len(lacking)} do not, such as {lacking[0]}.",
                "Label those too, or say which images to use.",
                [
                    naming(listing.tables) if listing.tables else BY_FOLDERS,
                    *({"data.root": str(root / place)} for place in places[:2]),
                ],
            )
        return _inside(listing, folders.top) if by_folders else listing

    def _relabelled(self, packed: Listing, named: NamedTables) -> Listing:
        """Images inside other files take their labels from a named table too."""
        if not named:
            return packed
        root, names = packed.store.root, [image.name for image in packed.images]
        folders = ClassFolders(Folder(root, "", []))
        layout = Layout(
            Listing(packed.store, []), FileIndex(root, names), folders, self.columns, self.rules
        )
        return layout.read(named, [], names)


def _inside(listing: Listing, top: Folder) -> Listing:
    """With names from `top`, so that they stay the same when an archive's folder is taken away."""
    cut = len(top.prefix)
    images = [image._replace(name=image.name[cut:]) for image in listing.images]
    columns = {
        k: {f[cut:]: cell for f, cell in cells.items()} for k, cells in listing.columns.items()
    }
    return replace(
        listing, store=files_under(top.path), images=images, columns=columns, prefix=top.prefix
    )


def named_tables(labels: Labels | None) -> dict[str, str | None]:
    if isinstance(labels, dict):
        return {str(table): split for split, table in labels.items() if table}
    return {
        str(table): None for table in (labels if isinstance(labels, list) else [labels]) if table
    }


def folder_of(tables: list[str]) -> str:
    """What `data.root` is if it is not set."""
    if not tables:
        return str(digits_folder())
    if "://" in tables[0]:
        return "/".join(os.path.commonprefix([table.split("/")[:-1] for table in tables]))  # noqa: RUF071
    beside = [Path(table).expanduser().parent for table in tables]
    return (
        os.path.commonpath([f.absolute() for f in beside])
        if len(set(beside)) > 1
        else str(beside[0])
    )


def _parquet_shards(root: AnyPath, files: list[str]) -> list[str]:
    found = [file for file in files if file.lower().endswith(".parquet")]
    # A Parquet file beside many images is only their metadata.
    if not found or sum("/" in file for file in files) > 2 * len(found) + 1:
        return []
    from onward.tasks.images.data.parquet import holds_images

    return found if any(holds_images(root / file) for file in found) else []


def digits_folder() -> Path:
    folder = cache_home() / "built-in" / "digits"
    if folder.is_dir():
        return folder
    with writing(folder, "Set ONWARD_CACHE to a folder that you can write to."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                clear_temporaries(folder.parent)
                with replacing(folder) as temporary:
                    _write_digits(temporary)
    return folder


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    create_entry(folder)
    digits = load_digits()
    images = np.rint(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    for number, (pixels, digit) in enumerate(zip(images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(digit) / f"{number:04d}.png")
