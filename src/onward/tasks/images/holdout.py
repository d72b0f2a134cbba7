"""Scoring an export on images, which it sees just as validation did."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.engine.console import track
from onward.inference.predictor import in_batches
from onward.task import Conclusion, Context, Findings, Holdout, Metrics
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.preparing import DataStats, prepare_splits, resolve_data
from onward.tasks.images.objectives import Classification, stored_objective
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.report.evaluation import Evaluation
from onward.tasks.images.report.predictions import Outputs

BATCH_SIZE = 32
HEADLINES = {"multiclass": "val/acc", "multilabel": "val/map", "regression": "val/r2"}
NO_LIMITS = {"trainer.limit_val_batches": None, "trainer.limit_test_batches": None}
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
        self.evaluation = Evaluation(self.data, config.updated(NO_LIMITS), run=None)
        self.top_k = config.to_tree().get("model.top_k")
        self.headline, self.counts = HEADLINES[problem], self.data.selection.counts()
        self.effective_counts = self.data.selection.group_counts().get("effective_counts")
        self.answers: dict[str, Outputs] = {}
        self._last: tuple[Any, Outputs | None] = None, None

    def group_by(self, columns: str) -> None:
        self.evaluation.group_by(columns)

    def score(self, predictor: Classifier, split: str, most: int | None = None) -> dict[str, float]:
        answers = self.answers[split] = self._outputs(predictor, split, most)
        scores = predictor.objective.score(answers.outputs, answers.targets, self.top_k)
        return {f"{split}/{name}": value for name, value in scores.items()}

    def conclude(self, predictor: Classifier, metrics: Metrics) -> Conclusion:
        return self.evaluation.conclusion(predictor.objective, metrics)

    def findings(self, predictor: Classifier, step: int) -> Findings:
        def heat(images: list[Tensor]) -> Iterator[Tensor]:
            return (predictor.heat(image[None])[0] for image in images)

        return self.evaluation.findings(self.answers, predictor.objective, heat, step)

    def recalibrated(self, predictor: Classifier) -> Classifier:
        """Only on the run's own validation images: other data may be a test set."""
        if self.data.selection.is_other or not (decision := predictor.decision):
            return predictor
        answers, objective = self._outputs(predictor, "val"), copy.deepcopy(predictor.objective)
        objective.recall = decision["recall"]
        objective.independent = {c: curve["independent"] for c, curve in decision["curves"].items()}
        assert isinstance(objective, Classification)
        objective.calibrate(answers.outputs, answers.targets)
        objective.decide(objective.decision)
        return replace(predictor, objective=objective)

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

    def _outputs(self, predictor: Classifier, split: str, most: int | None = None) -> Outputs:
        """A quantized export is calibrated and then scored, on one pass."""
        places, (forward, last) = self._sample(split, most), self._last
        if not (last and forward is predictor.forward and last[:2] == (split, places)):
            logits = map(predictor.logits, self._batches(split, places, "Scoring"))
            targets = torch.as_tensor(self.data.image_sets[split].labels)[places]
            last = Outputs.of(split, [(torch.cat(list(logits)), targets)], places)
            self._last = predictor.forward, last
        return last

    def _sample(self, split: str, most: int | None, in_order: bool = True) -> list[int]:
        places = np.random.default_rng(0).permutation(len(self.data.image_sets[split]))[:most]
        return sorted(places.tolist()) if in_order else places.tolist()

    def _batches(self, split: str, places: list[int], doing: str) -> Iterator[Tensor]:
        images = map(self.data.image_sets[split].plain, track(places, doing, unit="images"))
        return map(torch.stack, in_batches(images, BATCH_SIZE))
