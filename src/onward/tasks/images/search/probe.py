"""Scoring one backbone at one size by a fitted head, on a sample or on all the data."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from onward.engine.checkpoint.monitor import direction
from onward.engine.console import silenced
from onward.engine.errors import UserError
from onward.engine.intervals import Z
from onward.engine.resume.seeding import derive_seed
from onward.tasks.images.data.cache import ImageCache, Reader
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.preparing import DataStats, decoded
from onward.tasks.images.defaults import GOOD_ENOUGH, Candidate
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.feature_cache import CHUNK
from onward.tasks.images.model.head_fit import fitted_head
from onward.tasks.images.model.ridge import HeadFit

SAMPLE_TRAIN, SAMPLE_VAL = 480, 300
IMAGES_A_CLASS = 4
NEAR = 1.25  # of two losses
BATCH = 4 * CHUNK  # as the run's own fit sums them
Pixels = Callable[[ImageRecord], Tensor]


@dataclass(frozen=True)
class Sample:
    """The test split is never part of one."""

    train: list[ImageRecord]
    val: list[ImageRecord]

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.train), len(self.val)

    @classmethod
    def whole(cls, data: ImageSplits) -> "Sample":
        return cls(data.selection.of("train"), data.selection.of("val"))

    @classmethod
    def part(cls, data: ImageSplits) -> "Sample":
        """Drawn by content, so it stays the same as files come and go. No class is crowded out."""
        whole = cls.whole(data)
        train, val = (sorted(p, key=lambda p: derive_seed(p.digest)) for p in vars(whole).values())
        seen: Counter[str] = Counter()
        turns = {}
        for image, stratum in zip(
            train, data.objective.strata([p.label for p in train]), strict=True
        ):
            turns[image] = seen[stratum]
            seen[stratum] += 1
        count = max(SAMPLE_TRAIN, IMAGES_A_CLASS * len(data.classes))
        if count >= len(train) and len(val) <= SAMPLE_VAL:
            return whole
        return cls(sorted(train, key=turns.__getitem__)[:count], val[:SAMPLE_VAL])


@dataclass(frozen=True)
class Result:
    metric: str
    scores: dict[str, float]
    losses: Tensor
    """One a validation image."""

    @property
    def score(self) -> float:
        return self.scores[self.metric]

    @property
    def is_good_enough(self) -> bool:
        """A large class must not hide the small ones."""
        return (
            min(self.scores.get(f"val/{name}", 0) for name in ("acc", "balanced_acc"))
            >= GOOD_ENOUGH
        )

    def beats(self, other: "Result") -> bool:
        sign = 1 if direction(self.metric) == "max" else -1
        return sign * self.score > sign * other.score

    def is_promising_against(self, other: "Result") -> bool:
        """On a few hundred images the loss tells more than the score does."""
        return self.beats(other) or bool(self.losses.mean() < other.losses.mean())

    def clearly_beats(self, other: "Result") -> bool:
        """Both scored the same images, so the noise is that of their differences."""
        gains = other.losses - self.losses
        noise = Z * gains.std(correction=0) / math.sqrt(len(gains))
        return self.beats(other) and bool(gains.mean() > noise)

    def is_as_good_as(self, other: "Result") -> bool:
        is_near = self.losses.mean() <= NEAR * other.losses.mean()
        return bool(is_near) and not other.clearly_beats(self)


class Probe:
    """Its features go to the cache, where the run finds them if it is chosen."""

    def __init__(self, builder: NetworkBuilder, stats: DataStats) -> None:
        self.config, self.data, self.stats = builder.task.config, builder.data, stats
        self.builder, self.encoder = builder, builder.encoder
        self.candidate = Candidate.of(self.config.to_tree().flat())
        self.network = builder.network.to(builder.task.context.device)
        self._reader = Reader(stats.listing.store, self.encoder.preprocessing, stats.typical)
        self._pixels: ImageCache | None = None
        if self.encoder.preprocessing == self.data.preprocessing:
            self._pixels = self.data.image_sets["train"].cache
        self._heads: dict[tuple[int, int], HeadFit] = {}

    def result(self, sample: Sample, deadline: float = math.inf) -> Result:
        self.encoder.deadline = deadline
        try:
            return self._scored(self._head(sample), sample.val, self._plain)
        finally:
            self.encoder.deadline = math.inf

    def turned(self, sample: Sample) -> Result:
        """As `result`, with each validation image turned or mirrored in one of the seven ways."""
        twins = {p._replace(digest=derive_seed(p.digest, "turned")): p for p in sample.val}

        def pixels(twin: ImageRecord) -> Tensor:
            way, plain = 1 + twin.digest % 7, self._plain(twins[twin])
            return (plain.flip(2) if way >= 4 else plain).rot90(way % 4, (1, 2))

        return self._scored(self._head(sample), list(twins), pixels)

    def _head(self, sample: Sample) -> HeadFit:
        if sample.counts not in self._heads:
            data, config = self.data, self.config
            if self._pixels is None and sample == Sample.whole(data):
                with silenced():  # the run has said what is wrong with its files
                    self._pixels = decoded(config.data, self.stats, self.encoder.preprocessing)[1]
            _, self._heads[sample.counts] = fitted_head(
                data,
                self._features(sample.train, self._plain),
                self._targets(sample.train),
                self.network.widths,
                class_weights(config.model.class_weights, data),
            )
        return self._heads[sample.counts]

    def _scored(self, head: HeadFit, images: list[ImageRecord], pixels: Pixels) -> Result:
        objective, targets = self.data.objective, self._targets(images)
        outputs = torch.cat([f @ head.weight.T + head.bias for f in self._features(images, pixels)])
        if objective.scale:
            outputs = objective.scale[0] + objective.scale[1] * outputs
        losses = objective.losses(outputs, targets)
        scores = objective.score(outputs, targets, self.config.model.top_k)
        named = {f"val/{name}": value for name, value in scores.items()}
        monitor = self.config.checkpoint.monitor
        if not (monitor in named and direction(monitor)):
            monitor = self.builder.task.monitor
        if monitor != "val/acc" and targets.ndim == 1:  # every class counts alike in the loss too
            weights = 1 / targets.bincount()[targets]
            losses = losses * weights / weights.mean()
        return Result(monitor, named, losses)

    def _features(self, images: list[ImageRecord], pixels: Pixels) -> Iterator[Tensor]:
        rows = self.encoder.rows(images, pixels, int(self.config.finetune.cache_gb * 10**9))
        for places in torch.arange(len(images)).split(BATCH):
            yield torch.stack([rows[place] for place in places.tolist()])

    def _targets(self, images: list[ImageRecord]) -> Tensor:
        return torch.as_tensor(self.data.objective.targets([p.label for p in images]))

    def _plain(self, image: ImageRecord) -> Tensor:
        """A sample is not worth decoding all images at this size."""
        if self._pixels is not None:
            return self.encoder.preprocessing.fit_pixels(self._pixels[image.slot])
        read = self._reader.read(image.name)
        if read.pixels is None or read.digest != image.digest:
            raise UserError(
                f"{self._reader.store.describe(image.name)} changed during the run.",
                "Start again once the files stay as they are.",
            )
        return self.encoder.preprocessing.fit_pixels(read.pixels)
