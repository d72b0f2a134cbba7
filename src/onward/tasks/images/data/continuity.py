"""Selecting a run's images: at its start, on a resume, and to score it later.

No score counts an image that the model is trained on. Such an image keeps its split, and so its
part in the fingerprint, and is marked as unscored.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.tasks.images.data.history import RECORD
from onward.tasks.images.data.listing import ImageRecord, Listing, listed
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.records import fingerprint
from onward.tasks.images.data.selection import Selection, by_known, for_scoring, for_training
from onward.tasks.images.data.split import History, Splitter

log = logging.getLogger(__name__)
RELABELLED = (
    "\nBeside data.root, the run's data.labels and data.corrections count only if typed again."
)


def select_to_train(
    listing: Listing, splitter: Splitter, manifest: SplitManifest, begun_on: str | None = None
) -> Selection:
    """`begun_on` is the fingerprint in the checkpoint of a run that is resumed."""
    images = manifest.split_again(listing.images, splitter, listing.problem)
    before, marked = splitter.history, [p for p in manifest.images if p.is_unscored]
    kept = _with_unscored(images, before.plus([*images, *marked]).has_trained_on_its_like)
    has_val = any(image.split == "val" for image in images)
    is_left = splitter.fold is None or any(p.split == "val" and not p.is_unscored for p in kept)
    if not is_left and fingerprint(images) == begun_on:
        # It could not go on without a validation split.
        log.warning("Every val image is also trained on, so this run's val scores mean nothing.")
        kept = [p._replace(is_unscored=False) if p.split == "val" else p for p in kept]
    elif not is_left and any(map(before.has_trained_on_its_like, listing.images)):
        raise UserError(
            "No image is left for validation: model.weights or the teacher was trained on all "
            "that could be, or on their groups.",
            "Add images that it has not trained on, or leave that setting out.",
        )
    elif has_val and not is_left:
        raise UserError(
            "No image is left for validation: each val image is a copy of a training image.",
            "Add other images. If val is the data's own, take it away, and Onward draws one.",
        )
    _count_unscored(listing, _dropped(listing, images), kept)
    _warn_of_shared_groups(kept, listing.grouped_by)
    history = replace(before.plus(kept), fold=splitter.fold_name)
    selection = for_training(replace(listing, images=kept))
    if not (
        splitter.fold is None
        or any(p.split == "val" and not p.is_unscored for p in selection.images)
    ):
        raise UserError(
            "No image is left for validation.",
            "Give a class at least two images (or groups), give val the same class names as "
            "train, lower data.folds, or set data.groups=false.",
        )
    return replace(selection, packed_history=history.packed())


def select_to_score(
    listing: Listing,
    splitter: Splitter,
    manifest: SplitManifest,
    checkpoint_metadata: dict[str, Any],
) -> Selection:
    """The run's own data is split as it was in training. Other data is not split at all."""
    images = manifest.split_again(listing.images, splitter, listing.problem)
    usable, _ = by_known(images, classes := checkpoint_metadata["classes"], listing.problem)
    history, dropped = splitter.history.plus(manifest.images), _dropped(listing, images)
    if RECORD in checkpoint_metadata:
        history = History.unpacked(checkpoint_metadata[RECORD])
    is_seen = history.has_trained_on_its_like
    if fingerprint(usable) == checkpoint_metadata["fingerprint"]:
        is_seen = history.plus(usable).has_trained_on_its_like
        selection = for_training(replace(listing, images=images))
    elif manifest.is_mostly_in(images):
        changes = manifest.changes(images)
        advice = RELABELLED if " relabelled:" in changes else ""
        log.warning("The data has changed since training:%s%s", changes, advice)
        if splitter.fold is None and all(is_seen(p) for p in images if p.split == "train"):
            selection = Selection.out_of(listing, usable, classes)  # the folds have scored these
        else:
            selection = for_scoring(replace(listing, images=images), classes)
    else:
        selection, dropped, is_seen = for_scoring(listing, classes), [], history.has_trained_on
        selection = replace(selection, is_other=True)
        count = sum(not is_seen(image) for image in selection.images)
        log.info("This is not the run's own data: %d images are scored.", count)
        if checkpoint_metadata["fingerprint"] and not history.trained:
            log.warning(
                "The run's folder is not here, so images that it trained on are not noticed. "
                "Give ckpt_path as a file in that folder."
            )
    selection = replace(selection, images=_with_unscored(selection.images, is_seen))
    count = _count_unscored(listing, dropped, selection.images)
    if count and not (selection.of("val") or selection.of("test")):
        raise UserError(
            f"There is nothing to score: the model was trained on all {count} images.",
            "Set data.root to images that it has not seen.",
        )
    return selection


def _with_unscored(
    images: Sequence[ImageRecord], is_seen: Callable[[ImageRecord], bool]
) -> list[ImageRecord]:
    """The best checkpoint is chosen on val, so the test split must not hold those images either."""
    validated = {image.digest for image in images if image.split == "val"}

    def is_unscored(p: ImageRecord) -> bool:
        is_in_val = p.split == "test" and not validated.isdisjoint((p.digest, *p.twins))
        return is_in_val or (p.split != "train" and is_seen(p))

    return [p._replace(is_unscored=True) if is_unscored(p) else p for p in images]


def _warn_of_shared_groups(images: list[ImageRecord], grouped_by: str) -> None:
    """Only a split that came with the data can part a group."""
    trained = {image.group for image in images if image.split == "train"} - {None}
    for split in ("val", "test"):
        scored = [image for image in images if image.split == split and not image.is_unscored]
        if shared := [image.group for image in scored if image.group in trained]:
            log.warning(
                "%d of %d %s images share a group with train (by %s, such as %r), so their scores "
                "may be too high. A split that Onward draws keeps each group on one side.",
                *(len(shared), len(scored), split, grouped_by, shared[0]),
            )


def _dropped(listing: Listing, images: list[ImageRecord]) -> list[ImageRecord]:
    kept = {image.name for image in images}
    return [image for image in listing.images if image.name not in kept]


def _count_unscored(
    listing: Listing, dropped: list[ImageRecord], images: Sequence[ImageRecord]
) -> int:
    """`dropped` are those that the split has left out for the same reason."""
    if unscored := [*dropped, *(image for image in images if image.is_unscored)]:
        counts = Counter(image.split or "val" for image in unscored)
        log.warning(
            "Not scoring %s images, as the model has seen them, their copies or their groups: %s.",
            " and ".join(f"{counts[split]} {split}" for split in ("val", "test") if counts[split]),
            some([listing.store.describe(image.name) for image in unscored], 1),
        )
    for image in unscored:
        log.debug("Not scoring %s", listing.store.describe(image.name))  # to run.log only
    return len(unscored)


def require_same_data(
    selection: Selection,
    manifest: SplitManifest,
    checkpoint_metadata: dict[str, Any],
    allow_change: bool,
) -> None:
    if selection.classes != checkpoint_metadata["classes"]:
        now, before = set(selection.classes), set(checkpoint_metadata["classes"])
        lines = [f"new: {name}" for name in sorted(now - before)]
        lines += [f"gone: {name}" for name in sorted(before - now)]
        raise UserError(
            f"The data has other classes than the run was trained on:{listed(lines)}",
            "Start a new run from its weights: model.weights=CHECKPOINT run_dir=NEW_FOLDER, "
            "without ckpt_path.",
        )
    if not (changes := changes_in(selection, manifest, checkpoint_metadata)):
        return
    if not allow_change:
        raise UserError(
            f"The data has changed since the run began:{changes}",
            "Put it back as it was, or add allow_data_change=true to go on with it as it is.",
        )
    log.warning("The data has changed, so the run is no longer the same bit for bit:%s", changes)


def changes_in(
    selection: Selection, manifest: SplitManifest, checkpoint_metadata: dict[str, Any]
) -> str:
    if selection.fingerprint == checkpoint_metadata["fingerprint"]:
        return ""
    changes = manifest.changes(selection.images) if manifest.splitter else ""
    return changes or _changed_counts(checkpoint_metadata["counts"], selection.counts())


def _changed_counts(before: dict[str, int], now: dict[str, int]) -> str:
    """All that a checkpoint can tell without its run's manifest."""
    lines = [f"{k}: {before[k]} images, now {n}" for k, n in now.items() if n != before[k]]
    return listed(lines or ["as many images as before, but other contents, names or labels"])
