"""Holding the data of a resume or an evaluation against what the checkpoint was trained on."""

import logging
from dataclasses import replace
from typing import Any

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Listing, listed
from onward.tasks.images.data.manifest import Manifest, fingerprint
from onward.tasks.images.data.selection import Selection, for_scoring, for_training
from onward.tasks.images.data.split import Splitter

log = logging.getLogger(__name__)


def select_to_train(listing: Listing, splitter: Splitter, manifest: Manifest) -> Selection:
    return for_training(replace(listing, pictures=manifest.split_again(listing.pictures, splitter)))


def select_to_score(
    listing: Listing, splitter: Splitter, manifest: Manifest, remembered: dict[str, Any]
) -> Selection:
    """The run's own data is split as it was in training. Other data is not split at all."""
    pictures, classes = manifest.split_again(listing.pictures, splitter), remembered["classes"]
    known = set(classes)
    usable = [picture for picture in pictures if picture.label in known]
    if fingerprint(usable) == remembered["fingerprint"]:
        return for_training(replace(listing, pictures=pictures))
    if manifest.is_mostly_in(pictures):
        log.warning("The data has changed since training:%s", manifest.changes(pictures))
        return for_scoring(replace(listing, pictures=pictures), classes)
    selection = for_scoring(listing, classes)
    log.info(
        "This is not the run's own data: %d pictures are scored as val.", len(selection.of("val"))
    )
    return selection


def require_same_data(
    selection: Selection, manifest: Manifest, remembered: dict[str, Any], allow_change: bool
) -> None:
    if selection.classes != remembered["classes"]:
        now, before = set(selection.classes), set(remembered["classes"])
        lines = [f"new: {name}" for name in sorted(now - before)]
        lines += [f"gone: {name}" for name in sorted(before - now)]
        raise UserError(
            f"The data has other classes than the run was trained on:{listed(lines)}",
            "Start a new run from its weights: model.weights=CHECKPOINT run_dir=NEW_FOLDER, "
            "without ckpt_path.",
        )
    if fingerprint(selection.pictures) == remembered["fingerprint"]:
        return
    changes = manifest.changes(selection.pictures) if manifest.pictures else ""
    changes = changes or _changed_counts(remembered["counts"], selection.counts())
    if not allow_change:
        raise UserError(
            f"The data has changed since the run began:{changes}",
            "Put it back as it was, or add allow_data_change=true to go on with it as it is.",
        )
    log.warning("The data has changed, so the run is no longer the same bit for bit:%s", changes)


def _changed_counts(before: dict[str, int], now: dict[str, int]) -> str:
    """All that a checkpoint can tell without its run's manifest."""
    lines = [
        f"{key}: {before[key]} pictures, now {now[key]}" for key in now if now[key] != before[key]
    ]
    return listed(lines or ["as many pictures as before, but other contents, names or labels"])
