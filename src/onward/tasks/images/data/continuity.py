"""Selecting a run's pictures: at its start, on a resume, and to score it later."""

import logging
from dataclasses import replace
from typing import Any

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Listing, listed
from onward.tasks.images.data.manifest import SplitManifest, fingerprint
from onward.tasks.images.data.selection import Selection, by_known, for_scoring, for_training
from onward.tasks.images.data.split import Splitter
from onward.tasks.images.data.stable_split import StableSplitter

log = logging.getLogger(__name__)
RELABELLED = (
    "\nBeside data.root, the run's data.labels and data.corrections count only if typed again."
)


def select_to_train(listing: Listing, splitter: Splitter, manifest: SplitManifest) -> Selection:
    pictures = manifest.split_again(listing.pictures, splitter, listing.problem)
    if len(pictures) < len(listing.pictures):
        kept = {picture.name for picture in pictures}
        left_out = [listing.store.describe(p.name) for p in listing.pictures if p.name not in kept]
        log.warning(
            "Not scoring %d val or test pictures that the weights were trained on:%s",
            len(left_out),
            listed(left_out, most=5),
        )
    if _trained_before(splitter) & {p.digest for p in listing.pictures} and not any(
        picture.split == "val" for picture in pictures
    ):
        raise UserError(
            "No picture is left for validation: the weights were trained on all that could be.",
            "Add the earlier run's validation pictures, or new ones. To validate on familiar "
            "pictures all the same, add data.split_by=order.",
        )
    return for_training(replace(listing, pictures=pictures))


def _trained_before(splitter: Splitter) -> frozenset[int]:
    return splitter.history.trained if isinstance(splitter, StableSplitter) else frozenset()


def select_to_score(
    listing: Listing, splitter: Splitter, manifest: SplitManifest, remembered: dict[str, Any]
) -> Selection:
    """The run's own data is split as it was in training. Other data is not split at all."""
    pictures = manifest.split_again(listing.pictures, splitter, listing.problem)
    usable, _ = by_known(pictures, classes := remembered["classes"], listing.problem)
    if fingerprint(usable) == remembered["fingerprint"]:
        return for_training(replace(listing, pictures=pictures))
    if manifest.is_mostly_in(pictures):
        changes = manifest.changes(pictures)
        advice = RELABELLED if " relabelled:" in changes else ""
        log.warning("The data has changed since training:%s%s", changes, advice)
        return for_scoring(replace(listing, pictures=pictures), classes)
    selection = for_scoring(listing, classes)
    log.info(
        "This is not the run's own data: %d pictures are scored as val.", len(selection.of("val"))
    )
    trained = manifest.digests("train") | _trained_before(splitter)
    if seen := [listing.store.describe(p.name) for p in selection.pictures if p.digest in trained]:
        log.warning(
            "The scores are too high, as the model was trained on %d of these pictures:%s",
            len(seen),
            listed(seen, most=5),
        )
    return selection


def require_same_data(
    selection: Selection, manifest: SplitManifest, remembered: dict[str, Any], allow_change: bool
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
    if not (changes := changes_in(selection, manifest, remembered)):
        return
    if not allow_change:
        raise UserError(
            f"The data has changed since the run began:{changes}",
            "Put it back as it was, or add allow_data_change=true to go on with it as it is.",
        )
    log.warning("The data has changed, so the run is no longer the same bit for bit:%s", changes)


def changes_in(selection: Selection, manifest: SplitManifest, remembered: dict[str, Any]) -> str:
    if fingerprint(selection.pictures) == remembered["fingerprint"]:
        return ""
    changes = manifest.changes(selection.pictures) if manifest.splitter else ""
    return changes or _changed_counts(remembered["counts"], selection.counts())


def _changed_counts(before: dict[str, int], now: dict[str, int]) -> str:
    """All that a checkpoint can tell without its run's manifest."""
    lines = [f"{k}: {before[k]} pictures, now {n}" for k, n in now.items() if n != before[k]]
    return listed(lines or ["as many pictures as before, but other contents, names or labels"])
