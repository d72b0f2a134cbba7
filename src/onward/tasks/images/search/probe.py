"""Scoring one backbone at one size by a fitted head, on a sample or on all the data."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from onward.engine.checkpoint.monitor import direction
from onward.engine.console import silenced
from onward.engine.errors import UserError
from onward.engine.intervals import Z
from onward.engine.resume.seeding import derive_seed
from onward.tasks.images.data.cache import PictureCache, Reader
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.listing import Picture
from onward.tasks.images.data.preparing import DataStats, decoded
from onward.tasks.images.defaults import Rung
from onward.tasks.images.model.building import NetworkBuilder, class_weights
from onward.tasks.images.model.head_fit import fitted_head

SAMPLE_TRAIN, SAMPLE_VAL = 480, 300
PICTURES_A_CLASS = 4
BATCH = 1024


@dataclass(frozen=True)
class Sample:
    """The test split is never part of one."""

    train: list[Picture]
    val: list[Picture]

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.train), len(self.val)

    @classmethod
    def whole(cls, data: ImageData) -> "Sample":
        return cls(data.selection.of("train"), data.selection.of("val"))

    @classmethod
    def part(cls, data: ImageData) -> "Sample":
        """Drawn by content, so it stays the same as files come and go. No class is crowded out."""
        whole = cls.whole(data)
        train, val = (sorted(p, key=lambda p: derive_seed(p.digest)) for p in vars(whole).values())
        seen: Counter[str] = Counter()
        turns = {}
        for picture, stratum in zip(
            train, data.objective.strata([p.label for p in train]), strict=True
        ):
            turns[picture] = seen[stratum]
            seen[stratum] += 1
        count = max(SAMPLE_TRAIN, PICTURES_A_CLASS * len(data.classes))
        if count >= len(train) and len(val) <= SAMPLE_VAL:
            return whole
        return cls(sorted(train, key=turns.__getitem__)[:count], val[:SAMPLE_VAL])


@dataclass(frozen=True)
class Result:
    metric: str
    score: float
    losses: Tensor
    """One a validation picture."""

    def beats(self, other: "Result") -> bool:
        sign = 1 if direction(self.metric) == "max" else -1
        return sign * self.score > sign * other.score

    def is_promising_against(self, other: "Result") -> bool:
        """On a few hundred pictures the loss tells more than the score does."""
        return self.beats(other) or bool(self.losses.mean() < other.losses.mean())

    def clearly_beats(self, other: "Result") -> bool:
        """Both scored the same pictures, so the noise is that of their differences."""
        gains = other.losses - self.losses
        noise = Z * gains.std(correction=0) / math.sqrt(len(gains))
        return self.beats(other) and bool(gains.mean() > noise)


class Probe:
    """Its features go to the cache, where the run finds them if it is chosen."""

    def __init__(self, builder: NetworkBuilder, stats: DataStats) -> None:
        self.config, self.data, self.stats = builder.task.config, builder.data, stats
        self.builder, self.encoder = builder, builder.encoder
        self.rung = Rung(self.config.model.name, self.config.data.image_size)
        self.network = builder.network.to(builder.task.context.device)
        self._reader = Reader(stats.listing.store, self.encoder.preprocessing, stats.typical)
        self._pixels: PictureCache | None = None
        if self.encoder.preprocessing == self.data.preprocessing:
            self._pixels = self.data.picture_sets["train"].cache
        self._results: dict[tuple[int, int], Result] = {}

    def result(self, sample: Sample, deadline: float = math.inf) -> Result:
        if sample.counts not in self._results:
            self.encoder.deadline = deadline
            try:
                self._results[sample.counts] = self._scored(sample)
            finally:
                self.encoder.deadline = math.inf
        return self._results[sample.counts]

    def _scored(self, sample: Sample) -> Result:
        data, objective, count = self.data, self.data.objective, len(sample.train)
        if self._pixels is None and sample == Sample.whole(data):
            with silenced():  # the run has said what is wrong with its files
                self._pixels = decoded(self.config.data, self.stats, self.encoder.preprocessing)[1]
        pictures, bound = sample.train + sample.val, int(self.config.finetune.cache_gb * 10**9)
        rows = self.encoder.rows(pictures, self._plain, bound)
        targets = torch.as_tensor(objective.targets([picture.label for picture in pictures]))
        train, val = (
            (torch.stack([rows[place] for place in batch.tolist()]) for batch in part.split(BATCH))
            for part in torch.arange(len(pictures)).split([count, len(sample.val)])
        )
        weights = class_weights(self.config.model.class_weights, data)
        head = fitted_head(data, train, targets[:count], self.network.widths, weights)[1]
        outputs = torch.cat([batch @ head.weight.T + head.bias for batch in val])
        if objective.scale:
            outputs = objective.scale[0] + objective.scale[1] * outputs
        losses, scores = objective.losses(outputs, targets[count:]), objective.metric()
        scores.distributed_available_fn = lambda: False  # the other ranks are waiting
        scores.update(outputs, targets[count:], losses)
        return Result(
            f"val/{objective.monitor}", float(scores.compute()[objective.monitor]), losses
        )

    def _plain(self, picture: Picture) -> Tensor:
        """A sample is not worth decoding all pictures at this size."""
        if self._pixels is not None:
            return self.encoder.preprocessing.fit_pixels(self._pixels[picture.slot])
        read = self._reader.read(picture.name)
        if read.pixels is None or read.digest != picture.digest:
            raise UserError(
                f"{self._reader.store.describe(picture.name)} changed during the run.",
                "Start again once the files stay as they are.",
            )
        return self.encoder.preprocessing.fit_pixels(read.pixels)
