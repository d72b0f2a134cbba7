"""For `onward data`: the images that a run would use, as a table and in a few lines."""

import shlex
from collections import Counter
from pathlib import Path

from onward.engine.errors import UserError
from onward.engine.outputs import write_rows
from onward.engine.text import table
from onward.engine.walk import walk_names
from onward.task import Context, Findings
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.columns import OWN_HEADER
from onward.tasks.images.data.duplicates import THUMBNAILS
from onward.tasks.images.data.inventory import images_among
from onward.tasks.images.data.listing import SPLITS
from onward.tasks.images.data.preparing import DataStats, decoded, resolve_data, select
from onward.tasks.images.data.sources import as_words
from onward.tasks.images.objectives import OBJECTIVES

MOST_CLASSES = 30


def overview(config: ImageDataConfig, output: str | None) -> Findings:
    try:
        stats = DataStats.of(config.data)
    except UserError as error:
        raise _with_blank_table(error, config, output) from None
    # The split depends on the images' content. The search for duplicates needs this size anyway.
    config = resolve_data(config.updated({"data.fit": "squash"}), stats, "cpu")
    listing, cache = decoded(config.data, stats, THUMBNAILS)
    selection, kind = select(config, Context(), listing, cache), OBJECTIVES[listing.problem]
    images = [image for image in selection.images if not image.is_unscored]
    others = {header: cells for header, cells in listing.columns.items() if header != "group"}
    rows = [[*OWN_HEADER, *(f"source {h}" if h.casefold() in OWN_HEADER else h for h in others)]]
    for p in images:
        cells = (column.get(p.name, "") for column in others.values())
        rows.append([listing.prefix + p.name, p.label, str(p.split), p.group or "", *cells])
    counts = Counter((name, p.split) for p in images for name in kind.classes_in(p.label))
    splits = [split for split in SPLITS if selection.of(split)]
    by_class = [[name, *(counts[name, s] for s in splits)] for name in selection.classes]
    objective = kind.for_training_on([image.label for image in selection.of("train")])
    lines = [f"Data: {selection.summary(objective)}."]
    if listing.problem != "regression":
        lines.append(table(["", *splits], by_class[:MOST_CLASSES]))
        lines += [f"  and {more} more" for more in [len(by_class) - MOST_CLASSES] if more > 0]
    place = Path(listing.store.describe("")).parents if listing.prefix else None
    root = place[listing.prefix.count("/") - 1] if place else listing.store.describe("")
    source = (
        {"data.dataset": config.data.dataset} if config.data.dataset else {"data.root": str(root)}
    )
    words = as_words(source | {"data.labels": output, "data.problem": listing.problem})
    command = shlex.join(["onward", "train", *words])
    return Findings({"command": command}, {"data": rows}, "\n".join(lines))


def _with_blank_table(error: UserError, config: ImageDataConfig, output: str | None) -> UserError:
    """For a layout that Onward does not know, the user gets the paths to write labels beside."""
    root = Path(config.data.root or "")
    if not (output and config.data.root and root.is_dir()) or Path(output).exists():
        return error
    if not (images := images_among(root, list(walk_names(root)))):
        return error
    write_rows(Path(output), [OWN_HEADER, *([image, "", "", ""] for image in images)])
    more = (
        f"\nOr fill in the labels in {output}, which lists the images, and give it as data.labels."
    )
    return UserError(error.cause, error.fix + more)
