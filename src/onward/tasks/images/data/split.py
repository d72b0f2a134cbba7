"""Setting pictures aside for validation: seeded, stratified, and never parting a group."""

import random
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Picture
from onward.tasks.images.objectives import OBJECTIVES

Unit = list[Picture]
"""Pictures that stay together: a group, or one picture."""


@dataclass(frozen=True)
class Splitter:
    """`data.split_by=order`: a shuffle of the list, which any change of the list upsets."""

    seed: int
    val_fraction: float
    folds: int | None = None
    fold: int = 0

    def split(
        self, pictures: list[Picture], earlier: dict[str, str], problem: str = "multiclass"
    ) -> list[Picture]:
        """Give every picture a split. Those that `earlier` has, by name, keep the one they had."""
        _refuse_parted_groups(pictures)
        if not self.draws(pictures):
            return [picture._replace(split=picture.split or "train") for picture in pictures]
        shared = [picture for picture in pictures if picture.split != "test"]
        strata = OBJECTIVES[problem].strata([picture.label for picture in shared])
        shared = [p._replace(label=s) for p, s in zip(shared, strata, strict=True)]
        decided = self._draw(shared, earlier)
        return [picture._replace(split=decided.get(picture.name, "test")) for picture in pictures]

    def draws(self, pictures: list[Picture]) -> bool:
        """Whether it chooses the validation pictures, as opposed to taking the data's own."""
        return self.folds is not None or all(picture.split != "val" for picture in pictures)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _draw(self, pictures: list[Picture], earlier: dict[str, str]) -> dict[str, str]:
        """The split of each picture, by its name. Their labels are their strata here."""
        decided: dict[str, str] = {}
        fresh = []
        for unit in _units(pictures):
            before = {earlier.get(picture.name, "") for picture in unit} & {"train", "val"}
            if before:
                decided |= {picture.name: min(before) for picture in unit}
            else:
                fresh.append(unit)
        random.Random(self.seed).shuffle(fresh)
        chosen = self.fold_of(fresh, self.folds) if self.folds else self._share(fresh)
        decided |= {picture.name: "train" for unit in fresh for picture in unit}
        return decided | {picture.name: "val" for unit in chosen for picture in unit}

    def _share(self, units: list[Unit]) -> list[Unit]:
        """Take each unit that brings the classes nearer to their shares."""
        left = Counter(picture.label for unit in units for picture in unit)
        wanted = {label: max(1, round(count * self.val_fraction)) for label, count in left.items()}
        chosen, too_large = [], []
        for unit in units:
            labels = _labels(unit)
            if any(left[label] <= count for label, count in labels.items()):
                continue  # every class keeps a picture to train on
            if sum(abs(wanted[c]) - abs(wanted[c] - count) for c, count in labels.items()) <= 0:
                too_large.append(unit)
                continue
            chosen.append(unit)
            for label, count in labels.items():
                left[label] -= count
                wanted[label] -= count
        return chosen or sorted(too_large, key=len)[:1]

    def fold_of(self, units: list[Unit], folds: int) -> list[Unit]:
        """Deal each unit, the large ones first, to the fold that has least of its classes."""
        totals = Counter(picture.label for unit in units for picture in unit)
        held: list[Counter[str]] = [Counter() for _ in range(folds)]
        sizes, chosen = [0] * folds, []
        for unit in sorted(units, key=len, reverse=True):
            labels = _labels(unit)
            if any(totals[label] == count for label, count in labels.items()):
                continue  # all there is of a class is trained on in every fold
            shares = [sum(has[label] / totals[label] for label in labels) for has in held]
            _, _, fold = min(zip(shares, sizes, range(folds), strict=True))
            held[fold].update(labels)
            sizes[fold] += len(unit)
            if fold == self.fold:
                chosen.append(unit)
        return chosen


def usual_val_fraction(count: int) -> float:
    """A fifth, but no more than 5,000 pictures or so: those measure accuracy well enough."""
    return round(min(0.2, max(0.01, 5000 / max(count, 1))), 2)


def _units(pictures: list[Picture]) -> list[Unit]:
    units = defaultdict(list)
    for picture in pictures:
        units[picture.group or (picture.name,)].append(picture)
    return list(units.values())


def _labels(unit: Unit) -> dict[str, int]:
    return {unit[0].label: 1} if len(unit) == 1 else Counter(picture.label for picture in unit)


def _refuse_parted_groups(pictures: list[Picture]) -> None:
    firsts: dict[str, Picture] = {}
    for picture in pictures:
        first = firsts.setdefault(picture.group, picture) if picture.group else picture
        if first.split != picture.split:
            raise UserError(
                f"The group {picture.group!r} straddles splits: {first.name} is in {first.split} "
                f"and {picture.name} is in {picture.split}.",
                "Give the whole group one split, or drop the splits and let Onward make them.",
            )
