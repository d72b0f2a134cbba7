"""`eval by=`: the scores of the images that share a value in a column of the label table."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from onward.engine.errors import UserError, suggest
from onward.engine.intervals import Interval, Z, wilson
from onward.engine.text import table
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.selection import Selection
from onward.tasks.images.objectives import OBJECTIVES, Classification, Objective
from onward.tasks.images.report.predictions import Outputs
from onward.tasks.images.report.verdict import HEADLINE

MOST_VALUES = 1000
MOST_PRINTED = 20
FEWEST_JUDGED = 5  # images. A value with fewer is not called the weakest
MOST_WATCHED = 3  # classes whose recall and false alarms get columns
BLANK = "(blank)"
Column = dict[str, str]
"""Each image's cell, by the image's name."""


def columns_named(text: str, selection: Selection, others: dict[str, Column]) -> dict[str, Column]:
    """`text` is the setting `by`. The columns that gave the labels and the splits count too."""
    images, classes_in = selection.images, OBJECTIVES[selection.problem].classes_in
    own: dict[str, Any] = {"label": lambda p: p.label, "split": lambda p: p.split}
    own |= {"group": lambda p: p.group} if selection.grouped_by else {}
    if selection.problem == "multilabel":
        own |= {c: lambda p, c=c: str(int(c in classes_in(p.label))) for c in selection.classes}
    if selection.label_header:
        own.setdefault(selection.label_header, own["label"])
    known, columns = [*dict.fromkeys([*others, *own])], {}
    for name in [text] if text in known else map(str.strip, text.strip("[]").split(",")):
        if name not in known:
            raise UserError(f"by={name} is no column of these labels.", suggest(name, known))
        columns[name] = others.get(name) or {p.name: own[name](p) for p in images}
        if (count := len({columns[name].get(p.name) for p in images})) > MOST_VALUES:
            raise UserError(
                f"by={name} has {count} values, and the limit is {MOST_VALUES}.",
                "Name a column whose values repeat.",
            )
    return columns


@dataclass(frozen=True)
class Part:
    """The images that have one value."""

    value: str
    images: int
    scores: dict[str, float]
    intervals: dict[str, Interval]


@dataclass(frozen=True)
class Breakdown:
    column: str
    headline: str
    parts: list[Part]
    """The weakest first."""

    @classmethod
    def of(
        cls, name: str, column: Column, images: list[ImageRecord], answers: Outputs, objective: Any
    ) -> "Breakdown":
        rows = defaultdict(list)
        for row, image in enumerate(images):
            rows[column.get(image.name) or BLANK].append(row)
        watched, parts = _watched(objective, images), []
        for value, own in sorted(rows.items()):
            members = [images[row] for row in own]
            outputs, targets = answers.outputs[own], answers.targets[own]
            scores = objective.score(outputs, targets, None)
            counts = objective.counts([image.label for image in members])
            absent = {c for c, count in zip(objective.classes, counts, strict=True) if not count}
            scores = {
                key: score
                for key, score in scores.items()
                if key.partition("/")[2] not in absent and math.isfinite(score)
            }
            intervals = _intervals(objective, outputs, targets, members, watched)
            parts.append(Part(value, len(own), scores, intervals))
        headline = HEADLINE[objective.problem]
        sign = -1 if headline == "mae" else 1
        parts.sort(key=lambda part: sign * part.scores[headline])
        return cls(name, headline, parts)

    @property
    def shown(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in part.intervals))

    @property
    def judged(self) -> list[Part]:
        """Empty unless two values with enough images differ."""
        parts = [part for part in self.parts if part.images >= FEWEST_JUDGED]
        return parts if len({part.scores[self.headline] for part in parts}) > 1 else []

    def verdict(self) -> str:
        if not self.judged:
            return f"No two values of {self.column} with {FEWEST_JUDGED} images or more differ."
        (weakest, *_, best), name = self.judged, self.headline
        is_noise = weakest.intervals[name].is_within_noise_of(best.intervals[name])
        return (
            f"It is weakest where {self.column} is {weakest.value}: {name} is "
            f"{weakest.scores[name]:.3g}, against {best.scores[name]:.3g} for {best.value}. "
            f"That gap is {'within' if is_noise else 'more than'} noise."
        )

    def cells(self, part: Part) -> list[str]:
        found = map(part.intervals.get, self.shown)
        return [f"{i.score:.3f} ({i.low:.3f} to {i.high:.3f})" if i else "-" for i in found]

    def printed(self) -> str:
        rows = [[p.value, p.images, *self.cells(p)] for p in self.parts[:MOST_PRINTED]]
        more = [f"  and {len(self.parts) - MOST_PRINTED} more"] * (len(self.parts) > MOST_PRINTED)
        return "\n".join([table([self.column, "images", *self.shown], rows), *more, self.verdict()])

    def numbers(self, part: Part) -> dict[str, float]:
        """For the JSON file."""
        numbers = {"images": part.images, **part.scores}
        for name, (low, score, high) in part.intervals.items():
            kind, slash, rest = name.partition("/")
            ends = {f"{kind}_low{slash}{rest}": low, f"{kind}_high{slash}{rest}": high}
            numbers |= {name: score} | ends
        return numbers


def _watched(objective: Objective, images: list[ImageRecord]) -> list[str]:
    """Those with a promised recall, or else the rarer of two classes."""
    if promised := list((objective.decision or {}).get("recall", ())):
        return promised[:MOST_WATCHED]
    counts = objective.counts([image.label for image in images])
    return [objective.classes[counts.index(min(counts))]] if len(counts) == 2 else []


def _intervals(
    objective: Objective,
    outputs: Tensor,
    targets: Tensor,
    images: list[ImageRecord],
    watched: list[str],
) -> dict[str, Interval]:
    if not isinstance(objective, Classification):
        errors = (outputs - targets).abs().double()
        mean, half = errors.mean().item(), Z * errors.std(correction=0).item()
        half /= math.sqrt(max(effective_count(images) - 1, 1))
        return {"mae": Interval(max(mean - half, 0), mean, mean + half)}
    actual, given = objective.actual(targets), objective.given(outputs)
    is_right = (actual == given).all(1)
    shares = {HEADLINE[objective.problem]: (is_right, is_right | ~is_right)}
    for name in watched:
        has, gets = (flags[:, objective.classes.index(name)] for flags in (actual, given))
        shares |= {f"recall/{name}": (gets, has), f"false_alarms/{name}": (gets, ~has)}
    intervals = {}
    for name, (counted, among) in shares.items():
        if members := [images[row] for row in among.nonzero()[:, 0].tolist()]:
            intervals[name] = wilson(
                counted[among].double().mean().item(), effective_count(members)
            )
    return intervals
