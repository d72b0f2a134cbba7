"""`data.folds` with no `data.fold`: the folds' settings, and their answers pooled."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.engine.run import FOLDS, OUT_OF_FOLD, Run
from onward.tasks.images.config import ImageConfig, ImageDataConfig
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.manifest import fingerprint
from onward.tasks.images.data.selection import require_held_out
from onward.tasks.images.data.sources import listing_for
from onward.tasks.images.objectives import Objective
from onward.tasks.images.report.predictions import Outputs

OUTPUTS_FILE, TABLE_FILE = OUT_OF_FOLD
NEVER = 10**6  # epochs


def fold_settings(config: ImageDataConfig) -> list[dict[str, Any]]:
    """A fold is validated once, at its end. A best step would be chosen on the images it scores."""
    if not config.data.is_on_all_folds:
        return []
    if config.recall:  # to refuse it now, and not after the last fold
        listing = listing_for(config.data, config.resolved)
        held_out = [image for image in listing.images if image.split != "test"]
        require_held_out(config.recall, held_out, listing.problem)
    unset = "recall", "trainer.limit_val_batches", "trainer.val_check_interval"
    shared: dict[str, Any] = dict.fromkeys(unset)
    shared |= {"trainer.check_val_every_n_epoch": NEVER}
    shared |= {"finetune.validate_first": False} if isinstance(config, ImageConfig) else {}
    return [shared | {"data.fold": fold} for fold in range(config.data.folds or 0)]


def is_fold(folder: Path, config: ImageDataConfig) -> bool:
    """Whether the run in `folder` is a part of a cross-validation, and not of a sweep."""
    parent = folder.parent.name == FOLDS and Run(folder.parent.parent).saved_id()
    return bool(parent) and config.id == f"{parent}-{folder.name}"


def save_outputs(folder: Path, splits: ImageSplits, answers: Outputs) -> None:
    """A fold's, for all its validation images."""
    digests = np.array([image.digest for image in splits.selection.of("val")], np.uint64)
    _save(folder, digests=digests, outputs=answers.outputs.numpy(), data=_identity(splits))


def finished_folds(run: Path, splits: ImageSplits) -> list[dict[str, np.ndarray]]:
    """Their saved outputs, which must be about the data as it is now."""
    parts = [dict(np.load(file)) for file in sorted(run.glob(f"{FOLDS}/*/{OUTPUTS_FILE}"))]
    if any(part["data"] != _identity(splits) for part in parts):
        raise UserError(
            "The images, their labels or the classes have changed since the first fold.",
            "Put the data back as it was, or start a new run.",
        )
    return parts


def pool_outputs(run: Path, splits: ImageSplits) -> None:
    """Into the run's own folder, from which a mirror or a fork takes them along."""
    if parts := finished_folds(run, splits):
        _save(
            run, **{k: np.concatenate([part[k] for part in parts]) for k in ("digests", "outputs")}
        )


def pooled_outputs(folder: Path, splits: ImageSplits) -> Outputs | None:
    """For each training image that a fold held out. None if the run has validation images."""
    images, file = splits.selection.of("train"), folder / OUTPUTS_FILE
    if splits.selection.of("val") or not (images and file.is_file()):
        return None
    stored = dict(np.load(file))
    rows = {digest: row for row, digest in enumerate(stored["digests"].tolist())}
    places = [place for place, image in enumerate(images) if image.digest in rows]
    outputs = torch.from_numpy(stored["outputs"][[rows[images[place].digest] for place in places]])
    targets = torch.as_tensor(splits.image_sets["train"].labels)[places]
    return Outputs("train", places, outputs, targets) if places else None


def learnt_from_folds(
    run: Path, pooled: Outputs, objective: Objective, has_same_features: bool
) -> dict[str, Any]:
    """What a validation would have taught about the final model."""
    objective.learn(pooled.outputs, pooled.targets)
    objective.decide(objective.decision and objective.decision | {"is_pooled": True})
    learnt = {"decision": objective.decision}
    if has_same_features and (first := run / FOLDS / "0").is_dir():
        learnt["references"] = open_checkpoint("last", str(first)).learnt.get("references")
    return learnt


def _identity(splits: ImageSplits) -> str:
    """The same in every fold."""
    images = [p._replace(split=None) for p in splits.selection.images if p.split != "test"]
    return f"{fingerprint(images)} {splits.classes}"


def _save(folder: Path, **arrays: Any) -> None:
    with replacing(folder / OUTPUTS_FILE) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)
