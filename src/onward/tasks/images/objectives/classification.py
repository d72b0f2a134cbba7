"""What one class an image and several labels share: probabilities, and scores of their ranking."""

from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onward.engine.errors import UserError
from onward.tasks.images.objectives.objective import Objective
from onward.tasks.images.operating_point import Curve

MOST_FITTED = 2**20  # outputs. One temperature needs no more
TEMPERATURES = 0.01, 100
BINS = 10


@dataclass(frozen=True)
class Bin:
    """The answers given with about the same confidence."""

    count: int
    confidence: float
    accuracy: float


class Classification(Objective):
    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def actual(self, targets: Tensor) -> Tensor:
        """Whether each image has each class."""

    @abstractmethod
    def given(self, outputs: Tensor) -> Tensor:
        """Whether each image is given each class."""

    @abstractmethod
    def claims(self, chances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities whose calibration is judged, and whether each came true."""

    @property
    def temperature(self) -> float:
        return self.decision["temperature"] if self.decision else 1.0

    @property
    def thresholds(self) -> dict[int, float]:
        """Those of `recall=`, by the number of their class."""
        named = self.decision["thresholds"] if self.decision else {}
        return {self.classes.index(name): threshold for name, threshold in named.items()}

    def chances(self, outputs: Tensor, temperature: float | None = None) -> Tensor:
        """Calibrated. On the host, as MPS has no float64."""
        return self.probabilities(outputs.cpu().double() / (temperature or self.temperature))

    def learn(self, outputs: Tensor, targets: Tensor) -> None:
        self.calibrate(outputs, targets)
        with suppress(UserError):  # a trial validates on a batch or two
            self.decide(self.decision)

    def calibrate(self, outputs: Tensor, targets: Tensor) -> None:
        """A temperature, and then each class's curve on the calibrated probabilities."""
        outputs = outputs.nan_to_num()
        fitted = self._best_temperature(outputs, targets)
        errors = {t: calibration_error(self.bins(outputs, targets, t)) for t in (1.0, fitted)}
        temperature = min(errors, key=errors.__getitem__)  # the lowest loss may not be the truest
        chances, actual = self.chances(outputs, temperature).numpy(), self.actual(targets).numpy()
        columns = zip(self.classes, chances.T, actual.T, strict=True)
        self.decision = {
            "temperature": temperature,
            "calibration_error": [round(errors[t], 6) for t in (1, temperature)],
            "recall": {},
            "thresholds": {},
            "curves": {
                name: Curve.of(column, has, self.independent.get(name))._asdict()
                for name, column, has in columns
            },
        }

    def bins(self, outputs: Tensor, targets: Tensor, temperature: float) -> list[Bin]:
        sure, right = map(Tensor.numpy, self.claims(self.chances(outputs, temperature), targets))
        places = np.minimum((np.nan_to_num(sure) * BINS).astype(int), BINS - 1)
        members = [places == place for place in np.unique(places)]
        return [Bin(int(m.sum()), float(sure[m].mean()), float(right[m].mean())) for m in members]

    def ranking_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each class against the rest. The means are over the classes that occur."""
        from torchmetrics.functional.classification import binary_auroc

        ranks, actual = self.ranks(outputs).nan_to_num().T, self.actual(targets).T
        precisions = torch.stack(list(map(average_precision, ranks, actual)))
        scores = {"ap": precisions[actual.any(1)].mean()}
        if mixed := (actual.any(1) & ~actual.all(1)).nonzero()[:, 0].tolist():
            areas = [
                binary_auroc(as_places(ranks[i]), actual[i], validate_args=False) for i in mixed
            ]
            scores["auroc"] = torch.stack(areas).mean().float()
        return scores | {f"ap/{name}": v for name, v in zip(self.classes, precisions, strict=True)}

    def quick_score(self, name: str, outputs: Tensor, targets: Tensor) -> Tensor:
        actual = self.actual(targets)
        if name == "balanced_acc":
            return ((self.given(outputs) & actual).sum(0) / actual.sum(0)).nanmean()
        precisions = torch.stack(list(map(average_precision, self.ranks(outputs).T, actual.T)))
        return precisions[actual.any(0)].mean()

    def ranks(self, outputs: Tensor) -> Tensor:
        """Numbers that order the images as each class's probability does."""
        return self.chances(outputs)

    def likeliest(self, chances: Tensor, top_k: int) -> list[list[tuple[str, float]]]:
        """For each image, `top_k` classes with their probabilities."""
        best = chances.topk(min(top_k, len(self.classes)))
        rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [[(self.classes[i], p) for i, p in zip(*row, strict=True)] for row in rows]

    def _best_temperature(self, outputs: Tensor, targets: Tensor) -> float:
        from scipy.optimize import minimize_scalar

        stride = -(-outputs.numel() // MOST_FITTED)
        outputs, targets = outputs[::stride].double(), targets[::stride]
        smoothing = 2 / (len(outputs) + 2)  # Platt's: a few right answers do not prove certainty

        def loss(power: float) -> float:
            return self.losses(outputs / 10**power, targets, smoothing=smoothing).mean().item()

        power = minimize_scalar(loss, bounds=np.log10(TEMPERATURES), options={"xatol": 1e-4}).x
        return float(f"{10**power:.3g}")


def calibration_error(bins: list[Bin]) -> float:
    """The gap between confidence and accuracy, averaged over the answers."""
    return sum(b.count * abs(b.confidence - b.accuracy) for b in bins) / sum(b.count for b in bins)


def average_precision(outputs: Tensor, actual: Tensor) -> Tensor:
    """The mean, over the images with the label, of the precision down to each one."""
    positive = outputs[actual]
    ranked, ranked_positive = (
        len(values) - torch.searchsorted(values.sort().values, positive)
        for values in (outputs.contiguous(), positive)
    )
    return (ranked_positive / ranked).sum() / max(len(positive), 1)


def as_places(values: Tensor) -> Tensor:
    """From 0 to 1, in the same order. torchmetrics would squash other numbers until they tie."""
    return values.unique(return_inverse=True)[1].double() / len(values)
