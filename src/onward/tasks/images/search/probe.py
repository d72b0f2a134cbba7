"""Scoring one backbone at one size by a fitted head, on a sample or on all the data."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onward.config.schema import AUTO
from onward.engine.checkpoint.monitor import direction
from onward.engine.errors import UserError
from onward.engine.resume.seeding import derive_seed
from onward.tasks.images import defaults, resolving
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.preparing import DataStats
from onward.tasks.images.data.reader import Reader
from onward.tasks.images.defaults import GOOD_ENOUGH, Candidate
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.feature_cache import CHUNK
from onward.tasks.images.model.head_fit import fitted_head
from onward.tasks.images.model.ridge import HeadFit

FIRST_SAMPLE, IMAGES_A_CLASS, GROWTH = 96, 3, 3
LEAST_GAIN = 0.05  # of the loss
TURNED_SAMPLE = 480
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
        return cls(list(data.selection.of("train")), list(data.selection.of("val")))

    @classmethod
    def part(cls, data: ImageSplits, count: int) -> "Sample":
        """Drawn by content, so it stays the same as files come and go. No class is crowded out."""
        whole, count = cls.whole(data), max(count, IMAGES_A_CLASS * len(data.classes))
        if count >= len(whole.train):
            return whole
        train, val = (sorted(p, key=lambda p: derive_seed(p.digest)) for p in vars(whole).values())
        strata = data.objective.strata([image.label for image in train])
        seen: Counter[str] = Counter()
        turns = {}
        for image, stratum in zip(train, strata, strict=True):
            turns[image] = seen[stratum]
            seen[stratum] += 1
        return cls(sorted(train, key=turns.__getitem__)[:count], val[: 2 * count // 3])

    @classmethod
    def growing(cls, data: ImageSplits, total: int) -> Iterator["Sample"]:
        """Each holds the one before. Past half of `total`, giving up would save little."""
        count = max(FIRST_SAMPLE, IMAGES_A_CLASS * len(data.classes))
        while 2 * count <= total:
            yield cls.part(data, count)
            count *= GROWTH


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

    @property
    def is_perfect(self) -> bool:
        return self._shortfall <= 0

    def beats(self, other: "Result") -> bool:
        return self._shortfall < other._shortfall

    def is_hopeless_against(self, leader: "Result") -> bool:
        """By the loss, which tells more than the score on few images.

        Both scored the same images, so the noise is that of their differences.
        """
        gains = leader.losses - self.losses
        noise = gains.std(correction=0) / math.sqrt(len(gains))
        return bool(gains.mean() + noise < LEAST_GAIN * leader.losses.mean())

    def forecast(self, leader: "Result", leader_in_full: "Result") -> float:
        """The score on all the data, if its mistakes are to the leader's as its loss is here."""
        ratio = float(self.losses.mean() / leader.losses.mean().clamp(min=1e-12))
        shortfall = ratio * leader_in_full._shortfall
        return max(1 - shortfall, 0) if direction(self.metric) == "max" else shortfall

    @property
    def _shortfall(self) -> float:
        return 1 - self.score if direction(self.metric) == "max" else self.score


class Probe:
    """Its features go to the cache, where the run finds them if it is chosen."""

    def __init__(self, builder: NetworkBuilder, stats: DataStats) -> None:
        self.config, self.data, self.stats = builder.task.config, builder.data, stats
        self.builder, self.encoder = builder, builder.encoder
        self.candidate = Candidate.of_run(self.config)
        self.network = builder.network.to(builder.task.context.device)
        self._reader = Reader(stats.listing.store, self.encoder.preprocessing, stats.typical)
        self._pixels: ImageCache | None = None
        if self.encoder.preprocessing == self.data.preprocessing:
            self._pixels = self.data.image_sets["train"].cache
        self._heads: dict[tuple[int, int], HeadFit] = {}
        self._results: dict[tuple[int, int], Result] = {}

    def result(self, sample: Sample, deadline: float = math.inf) -> Result:
        if sample.counts not in self._results:
            self.encoder.deadline = deadline
            try:
                result = self._scored(self._head(sample), sample.val, self._plain)
            finally:
                self.encoder.deadline = math.inf
            self._results[sample.counts] = result
        return self._results[sample.counts]

    def other_fit(self, asked: ImageConfig) -> Candidate | None:
        """The whole image in the place of a crop, or the reverse, if that is open.

        A crop enlarges a subject in the middle, and cuts off what lies at the edge. The headers
        cannot tell which of the two counts.
        """
        config, stats = self.config, self.stats
        is_open = asked.data.fit == asked.model.crop == AUTO and config.data.problem == "multiclass"
        if not is_open or asked.data.augment not in (AUTO, None, "none", "flip", "turn"):
            return None
        if config.data.fit == "crop" and not (config.model.crop == 1 and stats.is_square):
            return self.candidate._replace(fit="squash", crop=1.0)
        situation = replace(resolving.situation(config, stats, "cpu"), is_square=False)
        crop = defaults.crop(situation, self.builder.spec, self.candidate.side)
        return (
            None if crop == 1 or stats.is_long else self.candidate._replace(fit="crop", crop=crop)
        )

    def tolerates_turns(self) -> bool:
        """Whether a head that has seen only upright images does as well on turned ones."""
        sample = Sample.part(self.data, TURNED_SAMPLE)
        twins = {p._replace(digest=derive_seed(p.digest, "turned")): p for p in sample.val}

        def pixels(twin: ImageRecord) -> Tensor:
            way, plain = 1 + twin.digest % 7, self._plain(twins[twin])
            return (plain.flip(2) if way >= 4 else plain).rot90(way % 4, (1, 2))

        turned = self._scored(self._head(sample), list(twins), pixels)
        return bool(turned.losses.mean() <= NEAR * self.result(sample).losses.mean())

    def _head(self, sample: Sample) -> HeadFit:
        if sample.counts not in self._heads:
            data, config = self.data, self.config
            if self._pixels is None and sample == Sample.whole(data):
                self._pixels = data.image_sets["train"].cache.at(self.encoder.preprocessing)
                self._pixels.warm(data.selection.images)
            self._heads[sample.counts] = fitted_head(
                data,
                self._features(sample.train, self._plain),
                self._targets(sample.train),
                self.network.widths,
                class_weights(config.model.class_weights, data),
            )
            if sample == Sample.whole(data):
                self.builder.head_fit = self._heads[sample.counts]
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
            return self.encoder.preprocessing.fit_pixels(self._pixels[image])
        read = self._reader.read(image.name)
        if read.pixels is None or read.digest != image.digest:
            raise UserError(
                f"{self._reader.store.describe(image.name)} changed during the run.",
                "Start again once the files stay as they are.",
            )
        return self.encoder.preprocessing.fit_pixels(read.pixels)
