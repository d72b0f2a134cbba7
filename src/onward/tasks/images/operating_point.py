"""`recall=`: the threshold at which a class is found often enough, and what that costs.

A threshold is one of the lowest scores among held-out images of the class. Which one follows from
the binomial distribution, whatever the scores look like (Tong, Feng and Li, 2018). An ONNX export
is served without torch, so this file does without it.
"""

import math
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from onward.config.settings import Recall
from onward.engine.errors import UserError, suggest

CONFIDENCE = 0.95
"""How often a threshold reaches its recall, over the draws of the held-out images."""
MOST_CORNERS = 400
Decision = dict[str, Any]
"""How a model's outputs become answers. It is stored with the weights.

`temperature` divides the logits, and `calibration_error` is that of the confidences without and
with it. `curves` has a Curve for each class. `recall` and `thresholds` are those in force.
`is_pooled` says that the curves are from the folds of a cross-validation.
"""


class Curve(NamedTuple):
    """The corners of one class's ROC curve on held-out images, from the lowest threshold up."""

    positives: int
    independent: int
    """What the positives are worth, if they come in groups."""
    negatives: int
    thresholds: list[float]
    missed: list[int]
    false_alarms: list[int]

    @classmethod
    def of(cls, chances: np.ndarray, actual: np.ndarray, independent: int | None = None) -> "Curve":
        """Each threshold lies midway below a positive, so that rounding does not move it across."""
        from scipy.special import expit, logit

        positives, negatives = np.sort(chances[actual]), np.sort(chances[~actual])
        below, missed = np.unique(np.searchsorted(negatives, positives), return_index=True)
        if len(below) > MOST_CORNERS:  # high recalls need the finest steps
            kept = np.unique(np.geomspace(1, len(below), MOST_CORNERS).astype(int)) - 1
            below, missed = below[kept], missed[kept]
        high = positives[missed]
        low = np.where(below > 0, np.append(negatives, 0)[below - 1], high / 2)
        middle = expit(logit(np.clip([low, high], 1e-300, 1 - 1e-16)).mean(0))
        thresholds = middle.clip(np.nextafter(low, high), high).tolist()
        counts = len(positives), min(len(positives), independent or len(positives)), len(negatives)
        return cls(*counts, thresholds, missed.tolist(), (len(negatives) - below).tolist())

    def corner(self, recall: float) -> int:
        """The one with the fewest false alarms that still promises `recall`."""
        allowed = misses_allowed(self.independent, recall)
        return bisect_right(self.missed, allowed * self.positives // self.independent) - 1


def misses_allowed(count: int, recall: float) -> int:
    """The most misses in `count` that a model with just this recall would rarely get down to.

    It is a quantile of the binomial distribution. Importing SciPy's would cost a server 16 MB.
    """
    misses = np.arange(count)
    steps = np.log((count - misses) / (misses + 1) * (1 - recall) / recall)
    chances = np.exp(count * math.log(recall) + np.append(0, steps.cumsum()))
    return max(0, int((chances.cumsum() <= 1 - CONFIDENCE).sum()) - 1)


def positives_needed(recall: float) -> int:
    """With fewer, even the lowest of their scores is too high a threshold too often."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(recall))


def wanted(recall: Recall, classes: list[str], problem: str) -> dict[str, float]:
    """The setting, as a recall for each class that it names."""
    if not recall:
        return {}
    if problem == "regression":
        raise UserError("recall= is for classes, and a regression has none.", "Leave it out.")
    is_multilabel = problem == "multilabel"
    example = f"Write recall=CLASS:0.95, where CLASS is the one to find. {suggest('', classes)}"
    if isinstance(recall, float) and not is_multilabel:
        raise UserError(f"recall={recall} does not say of which class.", example)
    if isinstance(recall, float):
        pairs: list[tuple[str, Any]] = [(name, recall) for name in classes]
    elif isinstance(recall, dict):
        pairs = [(str(name), share) for name, share in recall.items()]
    else:
        words = [recall] if isinstance(recall, str) else recall
        pairs = [(name, share) for name, _, share in (word.rpartition(":") for word in words)]
    shares = {}
    for name, text in pairs:
        try:
            share = float(text)
        except ValueError:
            share = math.nan
        if not (name and 0 < share < 1):
            raise UserError(f"recall={recall} is not a class and a share between 0 and 1.", example)
        if name not in classes:
            raise UserError(f"recall= names {name!r}, which is no class.", suggest(name, classes))
        shares[name] = share
    if len(shares) > 1 and not is_multilabel:
        raise UserError(
            "An image gets one class, so a recall can be promised for only one.", "Name one class."
        )
    return shares


def require_positives(
    name: str, recall: float, count: int, independent: int, is_pooled: bool
) -> None:
    if independent >= (needed := positives_needed(recall)):
        return
    groups = f", which count as {independent} as they come in groups" * (independent < count)
    reach = math.floor(100 * (1 - CONFIDENCE) ** (1 / independent)) / 100 if independent else 0
    folds = " Training with data.folds=5, and no data.fold, holds out every image in turn."
    raise UserError(
        f"A recall of {recall:g} for {name!r} needs {needed} held-out images of that class, and "
        f"there are {count}{groups}.",
        f"Add images{f', or ask for a recall of {reach:g} at most' * bool(reach)}."
        + folds * (not is_pooled),
    )


def with_recall(decision: Decision | None, recall: dict[str, float]) -> Decision | None:
    """With the thresholds for `recall` in the place of any others."""
    if decision is None:
        if not recall:
            return None
        raise UserError(
            "A recall, typed now or for the run, needs the scores of held-out images, and this "
            "model has none. They are in each validated checkpoint of an ImageClassifier with up "
            "to 1,000 classes.",
            "Use ckpt_path=best. If that has none, train again with model.weights=RUN.",
        )
    thresholds = {}
    for name, share in recall.items():
        curve = Curve(**decision["curves"][name])
        require_positives(name, share, curve.positives, curve.independent, "is_pooled" in decision)
        thresholds[name] = curve.thresholds[curve.corner(share)]
    return decision | {"recall": recall, "thresholds": thresholds}


def operating_points(decision: Decision | None) -> dict[str, dict[str, Any]]:
    """For each class with a promised recall: its threshold, and how the held-out images fared."""
    if not decision:
        return {}
    points = {}
    for name, recall in decision["recall"].items():
        curve = Curve(**decision["curves"][name])
        corner = curve.thresholds.index(decision["thresholds"][name])
        points[name] = {
            "recall": recall,
            "confidence": CONFIDENCE,
            "threshold": curve.thresholds[corner],
            "positives": curve.positives,
            "missed": curve.missed[corner],
            "negatives": curve.negatives,
            "false_alarms": curve.false_alarms[corner],
        }
    return points


def in_words(decision: Decision | None) -> list[str]:
    sure = f"with {CONFIDENCE:.0%} confidence"
    if decision and decision.get("is_pooled"):
        sure = "going by the folds' models, so only approximately"
    return [
        f"It is set to find {100 * p['recall']:g}% of {name} in new images, {sure}: it says {name} "
        f"from a probability of {p['threshold']:.3g}. On the images that set this threshold, it "
        f"misses {p['missed']} of {p['positives']}, and raises false alarms on "
        f"{p['false_alarms']} of {p['negatives']} others"
        + (f" ({p['false_alarms'] / p['negatives']:.1%})." if p["negatives"] else ".")
        for name, p in operating_points(decision).items()
    ]
