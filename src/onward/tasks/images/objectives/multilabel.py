"""Any number of labels an image: each is a question of its own, with a threshold for yes."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from onward.engine.errors import UserError
from onward.engine.text import some
from onward.inference.answers import Labels
from onward.tasks.images.data.listing import JOINER
from onward.tasks.images.objectives.classification import Classification

if TYPE_CHECKING:
    from torchmetrics import Metric

FEWEST_TO_TUNE = 10  # validation images with a label; a threshold from fewer is mostly chance


class Multilabel(Classification):
    problem = "multilabel"
    monitor = "map"
    answer = Labels
    output = (
        "The output is logits, in the order of `classes`. An image has each label whose "
        "sigmoid is at least its entry in `objective.thresholds`."
    )
    percent: Tensor
    """The thresholds, before calibration. As whole numbers, they pass through EMA and half
    precision unchanged."""

    def __init__(self, classes: list[str], thresholds: list[float] | None = None) -> None:
        super().__init__(classes)
        percent = [round(100 * threshold) for threshold in thresholds or [0.5] * len(classes)]
        self.register_buffer("percent", torch.tensor(percent))

    @staticmethod
    def classes_in(label: str) -> list[str]:
        return label.split(JOINER) if label else []

    @classmethod
    def strata(cls, labels: list[str]) -> list[str]:
        """An image's rarest label, which is the one that chance would share out worst."""
        sets = list(map(cls.classes_in, labels))
        counts = Counter(name for names in sets for name in names)
        return [min(names, key=counts.__getitem__, default="") for names in sets]

    @classmethod
    def for_training_on(cls, labels: list[str]) -> Self:
        if len(set(labels)) < 2:
            raise UserError(
                f"Every training image has the same labels: {some(labels[:1]) or 'none'}.",
                "Check that data.labels and data.columns.label name the right table and columns.",
            )
        return cls(sorted({name for label in set(labels) for name in cls.classes_in(label)}))

    def targets(self, labels: list[str]) -> Tensor:
        number = {name: index for index, name in enumerate(self.classes)}
        ones = [(row, number[c]) for row, text in enumerate(labels) for c in self.classes_in(text)]
        targets = torch.zeros(len(labels), len(self.classes))
        targets[torch.tensor(ones, dtype=torch.long).view(-1, 2).unbind(1)] = 1
        return targets

    def losses(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0
    ) -> Tensor:
        targets = targets * (1 - smoothing) + smoothing / 2 if smoothing else targets
        return binary_cross_entropy_with_logits(
            outputs, targets.to(outputs.dtype), pos_weight=weights, reduction="none"
        ).mean(1)

    def metric(self, top_k: int | None = None, training: bool = False) -> "Metric":
        from onward.tasks.images.model.metrics import GatheredScores, MeanLoss

        return MeanLoss() if training else GatheredScores(self.scores, len(self.classes))

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`map` is over the labels that occur, and `f1` over those that occur or are given."""
        actual, given = targets.bool(), self.given(outputs)
        right, positives, claimed = (actual & given).sum(0), actual.sum(0), given.sum(0)
        each = {"precision": right / claimed.clamp(min=1), "recall": right / positives.clamp(min=1)}
        ranking = self.ranking_scores(outputs, targets)
        return {
            "map": ranking["ap"],
            "f1": (2 * right / (positives + claimed)).nanmean(),
            "exact_match": (actual == given).all(1).float().mean(),
            **ranking,
        } | {
            f"{kind}/{name}": value
            for kind, values in each.items()
            for name, value in zip(self.classes, values, strict=True)
        }

    def learn(self, outputs: Tensor, targets: Tensor) -> None:
        """For each label, the threshold with the best F1; of equals, the nearest to a half."""
        chances, actual = _percent(outputs), targets.bool()
        candidates = torch.tensor(sorted(range(1, 100), key=lambda percent: abs(percent - 50)))
        f1 = torch.stack([_f1(chances >= percent, actual) for percent in candidates])
        best = candidates[f1.argmax(0)]
        self.percent.copy_(best.where(actual.sum(0) >= FEWEST_TO_TUNE, 50))
        super().learn(outputs, targets)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def ranks(self, outputs: Tensor) -> Tensor:
        return outputs

    def actual(self, targets: Tensor) -> Tensor:
        return targets.bool()

    def given(self, outputs: Tensor) -> Tensor:
        """On the host, as MPS has no float64."""
        given = _percent(outputs.cpu()) >= self.percent.cpu()
        for index, threshold in self.thresholds.items():
            given[:, index] = self.chances(outputs[:, index]) >= threshold
        return given.to(outputs.device)

    def calibrated_thresholds(self) -> list[float]:
        """For each label, the probability from which it is given."""
        usual = self.chances((self.percent.cpu() / 100).logit()).tolist()
        return [self.thresholds.get(index, threshold) for index, threshold in enumerate(usual)]

    def claims(self, chances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return chances.flatten(), targets.bool().flatten()

    def decode(self, outputs: Tensor, top_k: int = 1) -> list[Labels]:
        chances, given = self.chances(outputs), self.given(outputs.cpu())
        all_right = chances.where(given, 1 - chances).prod(1).tolist()
        sets = [[self.classes[i] for i in row.nonzero()[:, 0].tolist()] for row in given]
        rows = zip(sets, all_right, self.likeliest(chances, top_k), strict=True)
        return [Labels(JOINER.join(names), sure, top, names) for names, sure, top in rows]

    def evidence(self, outputs: Tensor) -> Tensor:
        """For the labels that are given, or else for the likeliest."""
        return (self.given(outputs) | (outputs == outputs.amax(1, keepdim=True))).float()

    def summary(self) -> str:
        return f"{len(self.classes)} labels ({some(self.classes, 5)}), any number an image"

    def description(self) -> dict[str, Any]:
        thresholds = [percent / 100 for percent in self.percent.tolist()]
        return {"objective": {"problem": self.problem, "thresholds": thresholds}}


def _percent(outputs: Tensor) -> Tensor:
    return 100 * outputs.double().sigmoid()


def _f1(given: Tensor, actual: Tensor) -> Tensor:
    return 2 * (given & actual).sum(0) / (given.sum(0) + actual.sum(0)).clamp(min=1)
