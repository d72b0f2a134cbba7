"""A split that outlasts changes of the data, because each picture's content draws its lot."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from onward import migrations
from onward.engine.text import some
from onward.tasks.images.data.listing import Picture
from onward.tasks.images.data.split import History, Splitter, Unit

log = logging.getLogger(__name__)
SLACK = 0.5
"""How far a class may be from its share of val. Exact shares would move pictures at any change."""


@dataclass(frozen=True)
class StableSplitter(Splitter):
    """`data.split_by=content`. Duplicates stay together, and what was trained on is not scored."""

    def split(
        self, pictures: list[Picture], earlier: dict[str, str], problem: str = "multiclass"
    ) -> list[Picture]:
        """Without the pictures of the data's own val and test that the weights were trained on."""
        trained = self.history.trained
        split = super().split(pictures, earlier, problem)
        return [p for p in split if p.split == "train" or p.digest not in trained]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"by": "content"}

    def _draw(self, pictures: list[Picture], earlier: dict[str, str]) -> dict[str, str]:
        decided = self._decide(_units(pictures), earlier)
        if all(picture.name in earlier for picture in pictures):
            return decided
        # A fixed camera may take a whole class of pictures that pass for copies of each other.
        validated = {picture.label for picture in pictures if decided[picture.name] == "val"}
        share = 1 / self.folds if self.folds else self.val_fraction
        sizes = Counter(picture.label for picture in pictures)
        starved = {c for c, n in sizes.items() if n * share >= 1 or not validated} - validated
        if not (alike := _mostly_one_picture(pictures, starved) if starved else set()):
            return decided
        log.warning(
            "Most pictures of %s look like copies of one. They are split all the same, so the "
            "scores may be too high.",
            some(map(repr, sorted(alike))),
        )
        return self._decide(_units(pictures, parted=alike), earlier)

    def _decide(self, units: list[Unit], earlier: dict[str, str]) -> dict[str, str]:
        decided: dict[str, str] = {}
        fresh = []
        for unit in sorted(units, key=self._lot):
            if side := self.side_of(unit, earlier):
                decided |= {p.name: _known_side(earlier.get(p.name)) or side for p in unit}
            else:
                fresh.append(unit)
        if self.folds:
            chosen = self._slice(fresh, self.folds) or self.fold_of(fresh, self.folds)
        else:
            settled = [p for unit in units for p in unit if decided.get(p.name) == "val"]
            totals = Counter(picture.label for unit in units for picture in unit)
            chosen = self._lowest_lots(fresh, _counts(settled), totals)
        decided |= {picture.name: "train" for unit in fresh for picture in unit}
        return decided | {picture.name: "val" for unit in chosen for picture in unit}

    def _lot(self, unit: Unit) -> float:
        """From 0 to 1. A group draws by its name, so it may gain and lose pictures."""
        groups = [picture.group for picture in unit if picture.group]
        return _uniform(self.seed, min(groups) if groups else min(p.digest for p in unit))

    def _lowest_lots(
        self, units: list[Unit], in_val: Counter[str], totals: Counter[str]
    ) -> list[Unit]:
        """Those under `val_fraction`, with as few more or fewer as keep the classes within bounds.

        `units` come in the order of their lots. Every class keeps a picture to train on.
        """
        wanted = {label: count * self.val_fraction for label, count in totals.items()}
        least = {label: math.ceil(count * (1 - SLACK)) for label, count in wanted.items()}
        all_but_one = {label: count - 1 for label, count in totals.items()}
        most = {c: min(max(1, int(n * (1 + SLACK))), all_but_one[c]) for c, n in wanted.items()}
        chosen: list[Unit] = []

        def take(unit: Unit, limits: dict[str, int]) -> bool:
            counts = _counts(unit)
            if fits := all(in_val[label] + n <= limits[label] for label, n in counts.items()):
                in_val.update(counts)
                chosen.append(unit)
            return fits

        left = []
        for unit in units:
            is_lacking = any(in_val[picture.label] < least[picture.label] for picture in unit)
            if not ((is_lacking or self._lot(unit) < self.val_fraction) and take(unit, most)):
                left.append(unit)
        for unit in sorted(left, key=len):  # too large, but better than no picture of a class
            is_minor = all(2 * n <= totals[label] for label, n in _counts(unit).items())
            if not in_val or (is_minor and not all(in_val[picture.label] for picture in unit)):
                take(unit, all_but_one)
        return chosen

    def _slice(self, units: list[Unit], folds: int) -> list[Unit]:
        """Each class is cut into `folds` runs of lots. Nothing, if that gives unusable folds."""
        by_class = defaultdict(list)
        for unit in units:
            by_class[_counts(unit).most_common(1)[0][0]].append(unit)
        slices: list[list[Unit]] = [[] for _ in range(folds)]
        for label, members in by_class.items():
            size, done = sum(map(len, members)), 0
            first = int(folds * _uniform(self.seed, label))  # or small classes would share folds
            for unit in members if len(members) > 1 else ():
                slices[(first + folds * (2 * done + len(unit)) // (2 * size)) % folds].append(unit)
                done += len(unit)
        totals = _counts([picture for unit in units for picture in unit])
        held = [_counts([picture for unit in part for picture in unit]) for part in slices]
        is_usable = all(has and all(n < totals[c] for c, n in has.items()) for has in held)
        return slices[self.fold] if is_usable else []


def stored_splitter(values: dict[str, Any]) -> Splitter:
    """From what `to_dict` gave."""
    others = migrations.splitter(values)
    by, history = others.pop("by"), History.from_dict(others.pop("history"))
    return (StableSplitter if by == "content" else Splitter)(**others, history=history)


def _units(pictures: list[Picture], parted: Collection[str] = ()) -> list[Unit]:
    """Pictures are joined by their groups and, but for the `parted` classes, by being copies."""
    joined, first = DisjointSet(range(len(pictures))), dict[Hashable, int]()
    for index, picture in enumerate(pictures):
        copies = None if picture.label in parted else picture.original or picture.digest
        for bond in filter(None, (picture.group, copies)):
            joined.merge(index, first.setdefault(bond, index))
    units = defaultdict(list)
    for index, picture in enumerate(pictures):
        units[joined[index]].append(picture)
    return list(units.values())


def _mostly_one_picture(pictures: list[Picture], labels: set[str]) -> set[str]:
    sizes = _counts(pictures)
    copies = Counter((p.label, p.original or p.digest) for p in pictures if p.label in labels)
    return {label for (label, _), n in copies.items() if n > max(1, sizes[label] / 2)}


def _counts(pictures: list[Picture]) -> Counter[str]:
    return Counter(picture.label for picture in pictures)


def _known_side(split: str | None) -> str | None:
    return split if split in ("train", "val") else None


def _uniform(seed: int, key: object) -> float:
    digest = hashlib.sha256(repr((seed, key)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
