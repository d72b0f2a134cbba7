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
from onward.engine.console import silenced, track
from onward.engine.errors import UserError, command_with, suggest
from onward.engine.files import cache_home, clear_temporaries, replacing, writing
from onward.engine.walk import walk_names
from onward.tasks.images.config import ImageDataSettings
from onward.tasks.images.data import inventory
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
    Files,
    LabelRules,
    Listing,
    Question,
    composed,
    split_named,
)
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
    root: Path | None,
    labels: Labels | None = None,
    dataset: str | None = None,
    columns: Columns | None = None,
    rules: LabelRules | None = None,
) -> Listing:
    """Every labelled image, in an order that depends on the names alone."""
    source = Source(root, labels, dataset, columns or {}, rules or LabelRules())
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
    root = Path(data.root).expanduser() if data.root else None
    return list_images(root, data.labels, data.dataset, data.columns.to_dict(), rules)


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
    root: Path | None
    labels: Labels | None
    dataset: str | None
    columns: Columns
    rules: LabelRules

    def listing(self) -> Listing:
        named, rules, root = _named_tables(self.labels), self.rules, self.root
        if self.dataset:
            from onward.tasks.images.data.named import list_named

            packed = replace(list_named(self.dataset, root), origin=self.dataset)
            listing = self._relabelled(packed, named)
        else:
            beside = [table.parent for table in named]
            if len(set(beside)) > 1:
                beside = [Path(os.path.commonpath([folder.absolute() for folder in beside]))]
            listing = self._list_files(root or (beside[0] if beside else digits_folder()), named)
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
            root=root and Path(root),
            labels=labels,
            columns={**self.columns, **columns},
            rules=rules,
        )

    def _list_files(self, root: Path, named: NamedTables) -> Listing:
        if root.is_file() and root.suffix.lower() == ".parquet":
            root, files = root.parent, [root.name]
        else:
            _require_folder(root)
            files = list(track(walk_names(root), "Listing files"))
        apart = {os.path.relpath(path.resolve(), root.resolve()) for path in self.rules.corrections}
        files = [file for file in files if file not in apart]
        if shards := _image_shards(root, files):
            return self._relabelled(self._list_shards(root, shards, named), named)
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

    def _list_shards(self, root: Path, shards: list[str], named: NamedTables) -> Listing:
        """Their own labels are not read if a table is `named`."""
        from onward.tasks.images.data.parquet import ParquetRows, add_shard, of_known_splits

        store, given = ParquetRows(root), {} if named else self.columns
        if not named and self.rules.labels_from != "literal":
            shards = of_known_splits(root, shards)
        listing = Listing(store, [], origin="Parquet files", tables=[root / one for one in shards])
        for file in shards:
            header, cells, column = add_shard(store, file, given)
            split = next(filter(None, map(split_named, reversed(file.split("/")))), None)
            rows = range(len(cells[column]))
            table = LabelTable(root / file, header, cells, rows, column, given, self.rules, split)
            images = table.read_into(listing, None if named else table.only(table.choices))
            listing.images += [image._replace(split=image.split or split) for image in images]
        return listing

    def _list_images(
        self, root: Path, files: list[str], images: list[str], named: NamedTables
    ) -> Listing:
        source = self.rules.labels_from or ("names" if self.rules.name_pattern else None)
        if named and source not in (None, "literal"):
            raise UserError(
                f"data.labels is set, and the labels are also to come from {source}.",
                "Set data.labels=null, or data.labels_from=null and data.name_pattern=null.",
            )
        listing = Listing(Files(root), [])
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
        root, names = Path(packed.store.describe("")), [image.name for image in packed.images]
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
        listing, store=Files(top.path), images=images, columns=columns, prefix=top.prefix
    )


def _named_tables(labels: Labels | None) -> NamedTables:
    if isinstance(labels, dict):
        return {Path(table).expanduser(): split for split, table in labels.items() if table}
    paths = labels if isinstance(labels, list) else [labels]
    return {Path(table).expanduser(): None for table in paths if table}


def _image_shards(root: Path, files: list[str]) -> list[str]:
    shards = [file for file in files if file.lower().endswith(".parquet")]
    # A Parquet file beside many images is only their metadata.
    if not shards or sum("/" in file for file in files) > 2 * len(shards) + 1:
        return []
    from onward.tasks.images.data.parquet import holds_images

    return shards if any(holds_images(root / shard) for shard in shards) else []


def _require_folder(root: Path) -> None:
    if root.is_dir():
        return
    if root.exists():
        raise UserError(
            f"data.root={root} is a file, not a folder.",
            "Give the folder of images. Unpack an archive first; a table goes in data.labels.",
        )
    beside = sorted(path for path in root.parent.glob("[!.]*") if path.is_dir())
    raise UserError(
        f"data.root={root} does not exist.",
        f"Check the path. {suggest(root.name, (path.name for path in beside)) if beside else ''}",
    )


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
