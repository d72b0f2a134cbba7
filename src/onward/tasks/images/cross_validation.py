"""`data.folds` with no `data.fold`: the folds' settings, and their answers pooled."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.engine.run import FOLDS
from onward.tasks.images.config import ImageConfig, ImageDataConfig
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.sources import listing_for
from onward.tasks.images.objectives import OBJECTIVES
from onward.tasks.images.operating_point import require_positives, wanted
from onward.tasks.images.report.predictions import Outputs

OUTPUTS_FILE, TABLE_FILE = "out_of_fold.npz", "out_of_fold.csv"
NEVER = 10**6  # epochs


def fold_settings(config: ImageDataConfig) -> list[dict[str, Any]]:
    """A fold is validated once, at its end. A best step would be chosen on the images it scores."""
    if not config.data.is_on_all_folds:
        return []
    if config.recall:  # to refuse it now, and not after the last fold
        listing = listing_for(config.data, config.resolved)
        require_recall(config, [p for p in listing.images if p.split != "test"], listing.problem)
    unset = "recall", "trainer.limit_val_batches", "trainer.val_check_interval"
    shared: dict[str, Any] = dict.fromkeys(unset)
    shared |= {"trainer.check_val_every_n_epoch": NEVER}
    shared |= {"finetune.validate_first": False} if isinstance(config, ImageConfig) else {}
    return [shared | {"data.fold": fold} for fold in range(config.data.folds or 0)]


def by_class(images: list[ImageRecord], problem: str) -> dict[str, list[ImageRecord]]:
    members = defaultdict(list)
    for image in images:
        for name in OBJECTIVES[problem].classes_in(image.label):
            members[name].append(image)
    return members


def require_recall(
    config: ImageDataConfig,
    held_out: list[ImageRecord],
    problem: str,
    classes: list[str] | None = None,
) -> None:
    """That the held-out images are enough to promise it."""
    members = by_class(held_out, problem)
    for name, share in wanted(config.recall, classes or sorted(members), problem).items():
        require_positives(name, share, len(members[name]), effective_count(members[name]))


def save_outputs(folder: Path, splits: ImageSplits, answers: Outputs) -> None:
    """A fold's, for all its validation images."""
    digests = np.array([image.digest for image in splits.selection.of("val")], np.uint64)
    _save(
        folder, digests=digests, outputs=answers.outputs.numpy(), classes=np.array(splits.classes)
    )


def pool_outputs(folder: Path, splits: ImageSplits) -> None:
    """Into the run's own folder, from which a mirror or a fork takes them along."""
    if not (files := sorted(folder.glob(f"{FOLDS}/*/{OUTPUTS_FILE}"))):
        return
    parts = [dict(np.load(file)) for file in files]
    if any(part["classes"].tolist() != splits.classes for part in parts):
        raise UserError(
            "A fold was trained on other classes than the whole data has.",
            "Start a new run. If a class has only a few images or groups, add more or drop it.",
        )
    _save(
        folder, **{key: np.concatenate([p[key] for p in parts]) for key in ("digests", "outputs")}
    )


def pooled_outputs(folder: Path, splits: ImageSplits) -> Outputs | None:
    """For each training image that a fold held out. None if the run has validation images."""
    images, file = splits.selection.of("train"), folder / OUTPUTS_FILE
    if splits.selection.of("val") or not (images and file.is_file()):
        return None
    with np.load(file) as stored:
        rows, outputs = (
            {d: row for row, d in enumerate(stored["digests"].tolist())},
            stored["outputs"],
        )
    places = [place for place, image in enumerate(images) if image.digest in rows]
    outputs = torch.from_numpy(outputs[[rows[images[place].digest] for place in places]])
    targets = torch.as_tensor(splits.image_sets["train"].labels)[places]
    return Outputs("train", places, outputs, targets) if places else None


def _save(folder: Path, **arrays: Any) -> None:
    with replacing(folder / OUTPUTS_FILE) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)
