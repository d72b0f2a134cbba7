"""Setting images aside for validation: seeded, stratified, and never parting a group.

StableSplitter chooses an image's split from a hash of its content, so it outlasts data changes.
"""

import base64
import bisect
import hashlib
import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from onward import migrations
from onward.engine.text import some
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.objectives import OBJECTIVES

Unit = list[ImageRecord]
"""Images that stay together: a group, or one image."""
DIGEST_SETS = ("trained", "validated", "groups")
log = logging.getLogger(__name__)
SLACK = 0.5
"""How far a class may be from its share of val. Exact shares would move images at any change."""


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

    def plus(self, images: Sequence[ImageRecord]) -> Self:
        """After a run on `images`. One that it could not score counts as trained on, unless it is
        only a test copy of a val image."""
        names = {p.group for p in images if p.group and p.split == "train"}
        names -= {p.group for p in images if p.split != "train" and not p.is_unscored}  # shared
        val = {p.digest for p in images if p.split == "val"}
        unscored = [
            p for p in images if p.is_unscored and (p.split == "val" or p.digest not in val)
        ]
        trained = self.trained | {p.digest for p in images if p.split == "train"}
        trained, validated = trained | {p.digest for p in unscored}, self.validated | val
        groups = self.groups | set(map(_group_digest, names))
        return replace(self, trained=trained, validated=validated - trained, groups=groups)

    def joined(self, other: "History") -> "History":
        """For a model that learns from two others."""
        trained, is_whole = self.trained | other.trained, self.is_whole and other.is_whole
        validated = (self.validated | other.validated) - trained
        return History(trained, validated, is_whole, self.groups | other.groups, self.fold)

    def has_trained_on(self, image: ImageRecord) -> bool:
        return not self.trained.isdisjoint((image.digest, *image.twins))

    def has_trained_on_its_like(self, image: ImageRecord) -> bool:
        """On the image, or on another of its group."""
        group = self.groups and image.group and _group_digest(image.group)
        return group in self.groups or self.has_trained_on(image)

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
    fold: int | None = 0
    """None trains on all of them."""
    history: History = field(default=History(), compare=False)
    """Of the weights that the run starts from."""

    @property
    def fold_name(self) -> str | None:
        return f"{self.fold} of {self.folds}" if self.folds else None

    def split(
        self, images: list[ImageRecord], earlier: dict[str, str], problem: str = "multiclass"
    ) -> list[ImageRecord]:
        """Give every image a split. Those that `earlier` has, by name, keep the one they had."""
        if not self.draws(images):
            return [image if image.split else image.in_split("train") for image in images]
        if self.fold is None:
            return [p if p.split == "test" else p.in_split("train") for p in images]
        shared = [image for image in images if image.split != "test"]
        strata = OBJECTIVES[problem].strata([image.label for image in shared])
        shared = [
            p if p.label == s else p._replace(label=s) for p, s in zip(shared, strata, strict=True)
        ]
        decided = self._draw(shared, earlier)
        return [image.in_split(decided.get(image.name, "test")) for image in images]

    def draws(self, images: list[ImageRecord]) -> bool:
        """Whether it chooses the validation images, as opposed to taking the data's own."""
        return self.folds is not None or all(image.split != "val" for image in images)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"history": self.history.to_dict(), "by": "order"}

    def side_of(self, unit: Unit, earlier: dict[str, str]) -> str | None:
        """Where the run has put it, or else the runs before it."""
        history = self.history
        if not (earlier or history.trained or history.validated or history.groups):
            return None
        if known := {earlier.get(image.name) for image in unit} & {"train", "val"}:
            return "train" if "train" in known else "val"
        if any(map(history.has_trained_on_its_like, unit)):
            return "train"
        was_val = any(image.digest in history.validated for image in unit)
        return "val" if was_val and self.fold_name in (None, history.fold) else None

    def _draw(self, images: list[ImageRecord], earlier: dict[str, str]) -> dict[str, str]:
        """The split of each image, by its name. Their labels are their strata here."""
        decided: dict[str, str] = {}
        fresh = []
        for unit in _units(images):
            if side := self.side_of(unit, earlier):
                decided |= {image.name: side for image in unit}
            else:
                fresh.append(unit)
        random.Random(self.seed).shuffle(fresh)
        chosen = self.fold_of(fresh, self.folds) if self.folds else self._share(fresh)
        decided |= {image.name: "train" for unit in fresh for image in unit}
        return decided | {image.name: "val" for unit in chosen for image in unit}

    def _share(self, units: list[Unit]) -> list[Unit]:
        """Take each unit that brings the classes nearer to their shares."""
        left = Counter(image.label for unit in units for image in unit)
        wanted = {label: max(1, round(count * self.val_fraction)) for label, count in left.items()}
        chosen, too_large = [], []
        for unit in units:
            labels = _labels(unit)
            if any(left[label] <= count for label, count in labels.items()):
                continue  # every class keeps an image to train on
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
        totals = Counter(image.label for unit in units for image in unit)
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
    """A fifth, but no more than 5,000 images or so: those measure accuracy well enough."""
    return round(min(0.2, max(0.01, 5000 / max(count, 1))), 2)


def _units(images: list[ImageRecord]) -> list[Unit]:
    units = defaultdict(list)
    for image in images:
        units[image.group or (image.name,)].append(image)
    return list(units.values())


def _labels(unit: Unit) -> dict[str, int]:
    return {unit[0].label: 1} if len(unit) == 1 else Counter(image.label for image in unit)


@dataclass(frozen=True)
class StableSplitter(Splitter):
    """`data.split_by=content`. Duplicates stay together, and what was trained on is not scored."""

    def split(
        self, images: list[ImageRecord], earlier: dict[str, str], problem: str = "multiclass"
    ) -> list[ImageRecord]:
        """Without the images of the data's own val and test that the weights were trained on."""
        trained = self.history.trained
        split = super().split(images, earlier, problem)
        return [p for p in split if p.split == "train" or p.digest not in trained]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"by": "content"}

    def _draw(self, images: list[ImageRecord], earlier: dict[str, str]) -> dict[str, str]:
        decided = self._decide(_content_units(images), earlier)
        if all(image.name in earlier for image in images):
            return decided
        # A fixed camera may take a whole class of images that pass for copies of each other.
        validated = {image.label for image in images if decided[image.name] == "val"}
        share = 1 / self.folds if self.folds else self.val_fraction
        sizes = Counter(image.label for image in images)
        starved = {c for c, n in sizes.items() if n * share >= 1 or not validated} - validated
        if not (alike := _mostly_one_image(images, starved) if starved else set()):
            return decided
        log.warning(
            "Most images of %s look like copies of one. They are split all the same, so the "
            "scores may be too high.",
            some(map(repr, sorted(alike))),
        )
        return self._decide(_content_units(images, parted=alike), earlier)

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
            totals = Counter(image.label for unit in units for image in unit)
            chosen = self._lowest_lots(fresh, _counts(settled), totals)
        decided |= {image.name: "train" for unit in fresh for image in unit}
        return decided | {image.name: "val" for unit in chosen for image in unit}

    def _lot(self, unit: Unit) -> float:
        """From 0 to 1. A group draws by its name, so it may gain and lose images."""
        if len(unit) == 1:
            return _uniform(self.seed, unit[0].group or unit[0].digest)
        groups = [image.group for image in unit if image.group]
        return _uniform(self.seed, min(groups) if groups else min(p.digest for p in unit))

    def _lowest_lots(
        self, units: list[Unit], in_val: Counter[str], totals: Counter[str]
    ) -> list[Unit]:
        """Those under `val_fraction`, with as few more or fewer as keep the classes within bounds.

        `units` come in the order of their lots. Every class keeps an image to train on.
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

        def lacks(unit: Unit) -> bool:
            return any(in_val[image.label] < least[image.label] for image in unit)

        drawn = bisect.bisect_left(units, self.val_fraction, key=self._lot)
        left = [unit for unit in units[:drawn] if not take(unit, most)]
        if all(in_val[label] >= count for label, count in least.items()):
            return chosen
        left += [unit for unit in units[drawn:] if not (lacks(unit) and take(unit, most))]
        for unit in sorted(left, key=len):  # too large, but better than no image of a class
            if all(in_val[image.label] for image in unit):
                continue
            if not in_val or all(2 * n <= totals[label] for label, n in _counts(unit).items()):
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
        totals = _counts([image for unit in units for image in unit])
        held = [_counts([image for unit in part for image in unit]) for part in slices]
        is_usable = all(has and all(n < totals[c] for c, n in has.items()) for has in held)
        return slices[self.fold or 0] if is_usable else []


def stored_splitter(values: dict[str, Any]) -> Splitter:
    """From what `to_dict` gave."""
    others = migrations.splitter(values)
    by, history = others.pop("by"), History.from_dict(others.pop("history"))
    return (StableSplitter if by == "content" else Splitter)(**others, history=history)


def _content_units(images: list[ImageRecord], parted: Collection[str] = ()) -> list[Unit]:
    """Images are joined by their groups and, but for the `parted` classes, by being copies."""
    joined, first = DisjointSet(), dict[Hashable, int]()
    for index, image in enumerate(images):
        copies = None if image.label in parted else image.original or image.digest
        for bond in (image.group, copies):
            if bond and (other := first.setdefault(bond, index)) != index:
                joined.add(other)
                joined.add(index)
                joined.merge(index, other)
    roots, units = {index: joined[index] for index in joined}, defaultdict(list)
    for index, image in enumerate(images):
        units[roots.get(index, index)].append(image)
    return list(units.values())


def _mostly_one_image(images: list[ImageRecord], labels: set[str]) -> set[str]:
    sizes = _counts(images)
    copies = Counter((p.label, p.original or p.digest) for p in images if p.label in labels)
    return {label for (label, _), n in copies.items() if n > max(1, sizes[label] / 2)}


def _counts(images: list[ImageRecord]) -> Counter[str]:
    return Counter(image.label for image in images)


def _known_side(split: str | None) -> str | None:
    return split if split in ("train", "val") else None


def _uniform(seed: int, key: object) -> float:
    digest = hashlib.sha256(repr((seed, key)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
