"""For `onward data`: the images that a run would use, as a table and in a few lines."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.outputs import write_rows
from onward.engine.resume.seeding import derive_seed
from onward.engine.text import table
from onward.engine.walk import walk_names
from onward.task import Context, Findings
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.columns import OWN_HEADER
from onward.tasks.images.data.continuity import select_to_train
from onward.tasks.images.data.duplicates import THUMBNAILS
from onward.tasks.images.data.inventory import images_among
from onward.tasks.images.data.listing import SPLITS, Listing
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.preparing import (
    DataStats,
    decoded,
    resolve_data,
    select,
    splitter_for,
)
from onward.tasks.images.data.selection import Selection
from onward.tasks.images.data.sources import as_words
from onward.tasks.images.data.split import History
from onward.tasks.images.objectives import OBJECTIVES

MOST_CLASSES = 30
MOST_READ = 5000  # images. More would take longer than a few seconds


def overview(config: ImageDataConfig, output: str | None) -> Findings:
    try:
        stats = DataStats.of(config.data)
    except UserError as error:
        raise _with_blank_table(error, config, output) from None
    config = resolve_data(config.updated({"data.fit": "squash"}), stats, "cpu")
    listing, notes = stats.listing, []
    if output or len(listing.images) <= MOST_READ:
        # The split depends on the content. The search for duplicates needs this size anyway.
        selection = select(config, Context(), *decoded(config.data, stats, THUMBNAILS))
    else:
        unread = [image._replace(digest=derive_seed(image.name)) for image in listing.images]
        splitter = splitter_for(config.data, History())
        selection = select_to_train(replace(listing, images=unread), splitter, SplitManifest())
        notes.append(
            "So many images are not opened: damaged files and copies are still counted, and a "
            "drawn split will differ a little. With output=, the counts are exact."
        )
    root = config.data.root or (None if config.data.dataset else listing.store.describe(""))
    settings = {"data.dataset": config.data.dataset, "data.root": root, "data.labels": output}
    settings |= {"data.problem": listing.problem}
    command = shlex.join(["onward", "train", *as_words({k: v for k, v in settings.items() if v})])
    summary = "\n".join([*_counts(selection), *notes])
    return Findings({"command": command}, {"data": _rows(selection, listing)}, summary)


def _rows(selection: Selection, listing: Listing) -> list[list[Any]]:
    others = {header: cells for header, cells in listing.columns.items() if header != "group"}
    rows: list[list[Any]] = [OWN_HEADER + [f"source {h}" if h in OWN_HEADER else h for h in others]]
    for image in selection.images:
        if not image.is_unscored:
            cells = (column.get(image.name) for column in others.values())
            rows.append(
                [listing.prefix + image.name, image.label, image.split, image.group, *cells]
            )
    return rows


def _counts(selection: Selection) -> Iterator[str]:
    labels = {split: [image.label for image in selection.of(split)] for split in SPLITS}
    objective = OBJECTIVES[selection.problem].for_training_on(labels["train"])
    yield f"Data: {selection.summary(objective)}."
    if selection.problem != "regression":
        columns = {split: objective.counts(own) for split, own in labels.items() if own}
        rows = list(zip(selection.classes, *columns.values(), strict=True))
        yield table(["", *columns], rows[:MOST_CLASSES])
        if rows[MOST_CLASSES:]:
            yield f"  and {len(rows) - MOST_CLASSES} more"


def _with_blank_table(error: UserError, config: ImageDataConfig, output: str | None) -> UserError:
    """For a layout that Onward does not know, the user gets the paths to write labels beside."""
    root = Path(config.data.root or "")
    is_unknown = config.data.root and root.is_dir() and not config.data.labels
    if not (output and is_unknown) or getattr(error, "answers", None) or Path(output).exists():
        return error
    if not (images := images_among(root, list(walk_names(root)))):
        return error
    write_rows(Path(output), [OWN_HEADER, *([image, "", "", ""] for image in images)])
    more = f"Or fill in the labels in {output}, and give it as data.labels."
    return UserError(error.cause, f"{error.fix}\n{more}")
