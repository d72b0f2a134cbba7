"""Labels that a head fitted to all other images contradicts, and images far from all others."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import JOINER
from onward.tasks.images.model.ridge import (
    DENSE_PENALTIES,
    Calibrate,
    HeadFit,
    Ridge,
    as_classes,
    as_labels,
    as_values,
)
from onward.tasks.images.objectives import OBJECTIVES
from onward.tasks.images.review.features import BATCH, Features

FEWEST = 3  # images of a class; with fewer, leaving one out leaves nothing to learn it from
CLEAR_MARGIN = 0.1  # in the regression's own unit, in which a class is 1 and the others 0
LIKELY = {"multiclass": math.log(100), "multilabel": math.log(19), "regression": 4.0}
"""Log odds against the label; for a regression, its error in robust standard deviations."""
DOUBTFUL = {"multiclass": 0.0, "multilabel": math.log(3), "regression": 3.0}
NEIGHBOURS = 5
MOST_COMPARED = 8192
FENCE = 1.5  # interquartile ranges above the third quartile, as in a box plot


class Suspect(NamedTuple):
    place: int
    suggested: str
    score: float

    def verdict(self, problem: str) -> str:
        return "likely" if self.score > LIKELY[problem] else "doubtful"


def too_rare(labels: list[str], problem: str) -> set[str]:
    """The classes that are not judged."""
    counts = Counter(name for label in labels for name in OBJECTIVES[problem].classes_in(label))
    return {name for name, count in counts.items() if count < FEWEST}


def require_judgeable(labels: list[str], problem: str) -> None:
    """Otherwise "no suspects" would pass for a clean bill. Copies have one label between them."""
    names = {name for label in labels for name in OBJECTIVES[problem].classes_in(label)}
    fewest_classes = {"multiclass": 2, "multilabel": 1, "regression": 0}[problem]
    if len(set(labels)) < 2:
        cause = f"every image has the same one, {labels[0]!r}" if labels[0] else "there are none"
    elif len(labels) < 2 * FEWEST:
        cause = f"there are only {len(labels)} distinct images"
    elif len(names - too_rare(labels, problem)) < fewest_classes:
        cause = f"too few classes have {FEWEST} distinct images or more"
    else:
        return
    raise UserError(
        f"No label can be checked: {cause}.",
        f"Give data.root or data.labels at least two labels, with {FEWEST} images of each. "
        "For images without labels, use `onward predict input=FOLDER`.",
    )


def twins(labels: list[str], originals: Sequence[int]) -> list[list[int]]:
    """The places of the copies of each image that share a label."""
    places = defaultdict(list)
    for place, key in enumerate(zip(originals, labels, strict=True)):
        places[key].append(place)
    return list(places.values())


def suspects(
    features: Features, labels: list[str], originals: Sequence[int], problem: str
) -> list[Suspect]:
    """Likely ones, then doubtful ones. Twins are judged as one, or each would vouch."""
    judge = {"multiclass": _of_classes, "multilabel": _of_labels, "regression": _of_values}[problem]
    groups = twins(labels, originals)
    firsts = [group[0] for group in groups]
    verdicts = judge(replace(features, chosen=torch.tensor(firsts)), [labels[p] for p in firsts])
    found = [verdict for verdict in verdicts if verdict.score > DOUBTFUL[problem]]
    found.sort(key=lambda verdict: -verdict.score)
    return [verdict._replace(place=place) for verdict in found for place in groups[verdict.place]]


def _of_classes(features: Features, labels: list[str]) -> Iterator[Suspect]:
    """Twice: wrong labels blur the first head, so the second learns the first one's corrections."""
    rare = too_rare(labels, "multiclass")
    if len(set(labels) - rare) < 2:
        return
    places = torch.tensor([place for place, label in enumerate(labels) if label not in rare])
    objective = OBJECTIVES["multiclass"].for_training_on([labels[p] for p in places.tolist()])
    given = targets = torch.tensor(objective.targets([labels[p] for p in places.tolist()]))
    classes = objective.classes
    calibrate = partial(as_classes, log_prior=torch.zeros(len(classes)))
    for _ in range(2):
        fit, outputs = _out_of_sample(features, places, targets, len(classes), calibrate)
        rivals, margins = map(
            torch.cat, zip(*map(_rival, outputs, given.split(BATCH)), strict=True)
        )
        assert fit.calibration
        targets = rivals.where(margins / fit.calibration.gain > CLEAR_MARGIN, given)
    for place, rival, margin in zip(
        places.tolist(), rivals.tolist(), margins.tolist(), strict=True
    ):
        yield Suspect(place, classes[rival], margin)


def _rival(outputs: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest other class, and by how much it is ahead of the given one."""
    best, rival = outputs.scatter(1, given[:, None], -math.inf).max(1)
    return rival, best - outputs.gather(1, given[:, None])[:, 0]


def _of_labels(features: Features, labels: list[str]) -> Iterator[Suspect]:
    objective = OBJECTIVES["multilabel"].for_training_on(labels)
    targets, classes = torch.as_tensor(objective.targets(labels)), objective.classes
    places = torch.arange(len(labels))
    outputs = torch.cat([*_out_of_sample(features, places, targets, len(classes), as_labels)[1]])
    against = (outputs * (1 - 2 * targets)).where(targets.sum(0) >= FEWEST, -math.inf)
    scores = against.amax(1)
    mended = targets.bool() ^ ((against > LIKELY["multilabel"]) | (against == scores[:, None]))
    for place, score in enumerate(scores.tolist()):
        names = (name for name, has in zip(classes, mended[place].tolist(), strict=True) if has)
        yield Suspect(place, JOINER.join(names), score)


def _of_values(features: Features, labels: list[str]) -> Iterator[Suspect]:
    objective = OBJECTIVES["regression"].for_training_on(labels)
    mean, deviation = objective.scale or (0, 1)
    targets = (torch.as_tensor(objective.targets(labels)) - mean) / deviation
    places = torch.arange(len(labels))
    outputs = torch.cat([*_out_of_sample(features, places, targets, 1, as_values)[1]])[:, 0]
    errors = (outputs - targets[:, 0]).abs()
    # The median of a normal error is 0.6745 deviations.
    scores = errors / (errors.median() / 0.6745).clamp(min=0.01)
    for place, (output, score) in enumerate(zip(outputs.tolist(), scores.tolist(), strict=True)):
        yield Suspect(place, f"{mean + deviation * output:.6g}", score)


def _out_of_sample(
    features: Features, places: Tensor, targets: Tensor, outputs: int, calibrate: Calibrate
) -> tuple[HeadFit, Iterator[Tensor]]:
    ridge = Ridge(features.batches(places), targets, outputs, sum(features.widths))
    fit = ridge.best(DENSE_PENALTIES, features.widths, calibrate)
    return fit, ridge.out_of_sample(fit, features.batches(places))


def outliers(features: Features, originals: list[int]) -> list[tuple[int, float]]:
    """Places and distances, the farthest first. Copies share an original, and count as one."""
    firsts = {original: place for place, original in reversed(list(enumerate(originals)))}
    if len(firsts) <= 2 * NEIGHBOURS:
        return []
    first_copies = torch.tensor([firsts[original] for original in originals])
    order = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(0))
    compared = first_copies.unique()[order[:MOST_COMPARED]]

    def directions(batch: Tensor) -> Tensor:
        return normalize(batch[:, -features.widths[-1] :])

    others, parts = torch.cat([*map(directions, features.batches(compared))]), []
    batches = features.batches(torch.arange(len(originals)))
    for batch, own in zip(batches, first_copies.split(BATCH), strict=True):
        apart = (1 - directions(batch) @ others.T).where(own[:, None] != compared, torch.inf)
        parts.append(apart.topk(NEIGHBOURS, largest=False).values.mean(1))
    distances = torch.cat(parts)
    low, high = distances[compared].quantile(torch.tensor([0.25, 0.75]))
    places = distances.argsort(descending=True, stable=True)
    places = places[distances[places] > high + FENCE * (high - low)]
    return list(zip(places.tolist(), distances[places].tolist(), strict=True))
