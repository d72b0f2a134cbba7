"""Scoring an export on images, which it sees just as validation did."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.engine.console import track
from onward.inference.predictor import in_batches
from onward.task import Context, Findings, Holdout
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.preparing import DataStats, prepare_splits, resolve_data
from onward.tasks.images.objectives import stored_objective
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.report.predictions import Outputs
from onward.tasks.images.report.scoring import findings_of

BATCH_SIZE = 32
HEADLINES = {"multiclass": "val/acc", "multilabel": "val/map", "regression": "val/r2"}
WITHOUT_A_RUN = {"fingerprint": "", "class_counts": [], "counts": {"train": 0}}


class ImageHoldout(Holdout):
    def __init__(self, config: ImageDataConfig, context: Context) -> None:
        """The model decides how an image is read, whatever the settings say."""
        checkpoint_metadata: dict[str, Any] = WITHOUT_A_RUN | (context.checkpoint_metadata or {})
        fitted, problem = (
            checkpoint_metadata["preprocessing"],
            stored_objective(checkpoint_metadata).problem,
        )
        settled = {"fit": fitted.get("fit", "crop"), "problem": problem, "resident": False}
        settled |= {key: fitted.get(key) for key in ("levels", "bands")}
        config = config.updated({f"data.{key}": value for key, value in settled.items()})
        stats = DataStats.of_run(config, context)
        config, context = (
            resolve_data(config, stats, "cpu"),
            replace(context, checkpoint_metadata=checkpoint_metadata),
        )
        self.data = prepare_splits(config, context, stats, Preprocessing.from_dict(fitted))
        self.title = config.data.root or "The run's data"
        self.top_k = config.to_tree().get("model.top_k")
        self.headline, self.counts = HEADLINES[problem], self.data.selection.counts()
        self.effective_counts = self.data.selection.group_counts().get("effective_counts")
        self.answers: dict[str, Outputs] = {}

    def score(self, predictor: Classifier, split: str, most: int | None = None) -> dict[str, float]:
        places, objective = self._sample(split, most), predictor.objective
        outputs = torch.cat(list(map(predictor.logits, self._batches(split, places, "Scoring"))))
        targets = torch.as_tensor(self.data.image_sets[split].labels)[places]
        self.answers[split] = Outputs.of([(outputs, targets)], places)
        scores = objective.score(outputs, targets, self.top_k)
        return {f"{split}/{name}": value for name, value in scores.items()}

    def findings(self, predictor: Classifier, step: int) -> Findings:
        def heat(images: list[Tensor]) -> Iterator[Tensor]:
            return (predictor.heat(image[None])[0] for image in images)

        return findings_of(self.data, self.title, self.answers, predictor.objective, heat, step)

    def training_inputs(self, most: int) -> Iterator[Tensor]:
        split = "train" if self.counts.get("train") else "val"  # other data is all validation
        batches = self._batches(split, self._sample(split, most, in_order=False), "Calibrating")
        return map(self.data.preprocessing.normalize, batches)

    def references(self, predictor: Classifier, most: int) -> dict[str, Any]:
        references = predictor.references
        assert references
        batches = self._batches("val", self._sample("val", most), "Calibrating reject=")
        features = torch.cat([predictor.logits_and_features(batch)[1] for batch in batches])
        return references.calibrated(features.numpy())

    def _sample(self, split: str, most: int | None, in_order: bool = True) -> list[int]:
        places = np.random.default_rng(0).permutation(len(self.data.image_sets[split]))[:most]
        return sorted(places.tolist()) if in_order else places.tolist()

    def _batches(self, split: str, places: list[int], doing: str) -> Iterator[Tensor]:
        images = map(self.data.image_sets[split].plain, track(places, doing, unit="images"))
        return map(torch.stack, in_batches(images, BATCH_SIZE))
