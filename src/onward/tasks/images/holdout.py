"""Scoring an export on pictures, which it sees just as validation did."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.engine.console import track
from onward.inference.predictor import in_batches
from onward.task import Context, Findings, Holdout
from onward.tasks.images import resolving
from onward.tasks.images.config import PictureConfig
from onward.tasks.images.data.preparing import DataStats, prepare_data
from onward.tasks.images.objectives import stored_objective
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.report.evaluation import findings_of
from onward.tasks.images.report.predictions import Outputs

BATCH_SIZE = 32
HEADLINES = {"multiclass": "val/acc", "multilabel": "val/map", "regression": "val/r2"}
WITHOUT_A_RUN = {"fingerprint": "", "class_counts": [], "counts": {"train": 0}}


class PictureHoldout(Holdout):
    def __init__(self, config: PictureConfig, context: Context) -> None:
        """The model decides how a picture is read, whatever the settings say."""
        remembered: dict[str, Any] = WITHOUT_A_RUN | (context.remembered or {})
        fitted, problem = remembered["preprocessing"], stored_objective(remembered).problem
        settled = {"fit": fitted.get("fit", "crop"), "problem": problem, "resident": False}
        settled |= {key: fitted.get(key) for key in ("levels", "bands")}
        config = config.updated({f"data.{key}": value for key, value in settled.items()})
        stats = DataStats.of(config.data, config.resolved)
        config, context = (
            resolving.data(config, stats, "cpu"),
            replace(context, remembered=remembered),
        )
        self.data = prepare_data(config, context, stats, Preprocessing.from_dict(fitted))
        self.title = config.data.root or "The run's data"
        self.top_k = config.to_tree().get("model.top_k")
        self.headline, self.counts = HEADLINES[problem], self.data.selection.counts()
        self.answers: dict[str, Outputs] = {}

    def score(self, predictor: Classifier, split: str, most: int | None = None) -> dict[str, float]:
        places, objective = self._sample(split, most), predictor.objective
        outputs = torch.cat(list(map(predictor.logits, self._batches(split, places, "Scoring"))))
        targets = torch.as_tensor(self.data.picture_sets[split].labels)[places]
        self.answers[split] = Outputs.of([(outputs, targets)], places)
        metric = objective.metric(self.top_k)
        metric.update(outputs, targets, objective.losses(outputs, targets))
        return {f"{split}/{name}": float(value) for name, value in metric.compute().items()}

    def findings(self, predictor: Classifier, step: int) -> Findings:
        def heat(pictures: list[Tensor]) -> Iterator[Tensor]:
            return (predictor.heat(picture[None])[0] for picture in pictures)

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
        familiar = references.novelty(features).sort().values.tolist()
        return replace(references, familiar=familiar).to_dict()

    def _sample(self, split: str, most: int | None, in_order: bool = True) -> list[int]:
        places = np.random.default_rng(0).permutation(len(self.data.picture_sets[split]))[:most]
        return sorted(places.tolist()) if in_order else places.tolist()

    def _batches(self, split: str, places: list[int], doing: str) -> Iterator[Tensor]:
        pictures = map(self.data.picture_sets[split].plain, track(places, doing))
        return map(torch.stack, in_batches(pictures, BATCH_SIZE))
