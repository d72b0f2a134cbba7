"""Setting pictures aside for validation: seeded, stratified, and never parting a group."""

import base64
import hashlib
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Picture
from onward.tasks.images.objectives import OBJECTIVES

Unit = list[Picture]
"""Pictures that stay together: a group, or one picture."""
DIGEST_SETS = ("trained", "validated", "groups")


@dataclass(frozen=True)
class History:
    """The digests of the images that some weights have met."""

    trained: frozenset[int] = frozenset()
    validated: frozenset[int] = frozenset()
    is_whole: bool = True
    """False if the weights may also have been trained on images of which there is no record."""
    groups: frozenset[int] = frozenset()
    """Of the names of the groups that were trained on."""
    fold: str | None = None
    """The fold that was validated on, if it was one."""

    def plus(self, pictures: list[Picture]) -> Self:
        """After a run on `pictures`. One that it could not score counts as trained on, unless it is
        only a test copy of a val image."""
        names = {p.group for p in pictures if p.group and p.split == "train"}
        val = {p.digest for p in pictures if p.split == "val"}
        unscored = [
            p for p in pictures if p.is_unscored and (p.split == "val" or p.digest not in val)
        ]
        trained = self.trained | {p.digest for p in pictures if p.split == "train"}
        trained, validated = trained | {p.digest for p in unscored}, self.validated | val
        groups = self.groups | set(map(_group_digest, names))
        return replace(self, trained=trained, validated=validated - trained, groups=groups)

    def has_trained_on(self, picture: Picture) -> bool:
        return not self.trained.isdisjoint((picture.digest, *picture.twins))

    def has_trained_on_its_like(self, picture: Picture) -> bool:
        """On the image, or on another of its group."""
        group = self.groups and picture.group and _group_digest(picture.group)
        return group in self.groups or self.has_trained_on(picture)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {k: [f"{d:016x}" for d in sorted(vars(self)[k])] for k in DIGEST_SETS}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        sets = {key: frozenset(int(d, 16) for d in values.get(key, ())) for key in DIGEST_SETS}
        fields: dict[str, Any] = values | sets
        return cls(**fields)

    def packed(self) -> dict[str, Any]:
        """For a checkpoint, which would be slow to write with a string for each image."""
        arrays = {key: np.array(sorted(vars(self)[key]), ">u8") for key in DIGEST_SETS}
        return vars(self) | {
            k: base64.urlsafe_b64encode(a.data).decode() for k, a in arrays.items()
        }

    @classmethod
    def unpacked(cls, values: dict[str, Any]) -> Self:
        arrays = {k: np.frombuffer(base64.urlsafe_b64decode(values[k]), ">u8") for k in DIGEST_SETS}
        fields: dict[str, Any] = values | {k: frozenset(a.tolist()) for k, a in arrays.items()}
        return cls(**fields)


def _group_digest(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8])


@dataclass(frozen=True)
class Splitter:
    """`data.split_by=order`: a shuffle of the list, which any change of the list upsets."""

    seed: int
    val_fraction: float
    folds: int | None = None
    fold: int = 0
    history: History = field(default=History(), compare=False)
    """Of the weights that the run starts from."""

    @property
    def fold_name(self) -> str | None:
        return f"{self.fold} of {self.folds}" if self.folds else None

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
        return vars(self) | {"history": self.history.to_dict(), "by": "order"}

    def side_of(self, unit: Unit, earlier: dict[str, str]) -> str | None:
        """Where the run has put it, or else the runs before it."""
        sides, history = {earlier.get(picture.name) for picture in unit}, self.history
        if known := sides & {"train", "val"}:
            return "train" if "train" in known else "val"
        if any(map(history.has_trained_on_its_like, unit)):
            return "train"
        was_val = any(picture.digest in history.validated for picture in unit)
        return "val" if was_val and self.fold_name in (None, history.fold) else None

    def _draw(self, pictures: list[Picture], earlier: dict[str, str]) -> dict[str, str]:
        """The split of each picture, by its name. Their labels are their strata here."""
        decided: dict[str, str] = {}
        fresh = []
        for unit in _units(pictures):
            if side := self.side_of(unit, earlier):
                decided |= {picture.name: side for picture in unit}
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
