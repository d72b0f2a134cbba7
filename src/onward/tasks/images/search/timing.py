"""How long the parts of a run will take on this machine, from a few timed batches."""

import math
import time
from typing import NamedTuple

import torch

from onward.engine.hardware.memory import is_out_of_memory, release_memory
from onward.tasks.images.model.building import NetworkBuilder
from onward.tasks.images.model.encoding import HALVES
from onward.tasks.images.model.reference_keeper import FEWEST_ENCODED, SHARE_ENCODED
from onward.tasks.images.preprocessing import mean_side, memory_format
from onward.tasks.images.report.sections import MISTAKES

# Rough figures for what surrounds the network's own work.
SECONDS_TO_CLOSE = 2.0
SECONDS_A_STEP = 0.008
SECONDS_AN_IMAGE = 0.0004
SAVED_BYTES_A_SECOND = 2e8
PASSES_A_HEAT_MAP = 7
PASSES_A_STEP = 3.2
CPU_PIXELS = 20 * 112**2
"""In a timed batch. With fewer, what is done once a step would count too much."""


class Pace(NamedTuple):
    """The seconds that one image takes."""

    train: float
    val: float

    def times(self, factor: float) -> "Pace":
        return Pace(self.train * factor, self.val * factor)

    def of(self, train: int, val: int) -> float:
        return train * self.train + val * self.val

    def in_training(self) -> "Pace":
        """A guess from a frozen pass."""
        return Pace(PASSES_A_STEP * self.val, self.val)


def frozen_pace(builder: NetworkBuilder) -> Pace:
    builder.network.to(builder.task.context.device)
    return Pace(builder.encoder.pace(training=True), builder.encoder.pace(training=False))


def training_pace(builder: NetworkBuilder) -> Pace:
    """With every layer that will ever train. No weight and no statistic changes."""
    config, device = builder.task.config, builder.task.context.device
    count = config.data.batch_size // (config.trainer.world_size * config.trainer.micro_batches)
    if device == "cpu":
        count = min(count, max(CPU_PIXELS // mean_side(config.data.image_size) ** 2, 4))
    builder.schedule.apply(builder.network.to(device).eval(), math.inf)
    try:
        while True:
            try:
                _timed_step(builder, max(count, 1))  # the first is slow
                return _timed_step(builder, max(count, 1))
            except Exception as error:  # the run itself may accumulate, recompute or shard
                if count <= 1 or not is_out_of_memory(error):
                    raise
            count //= 2
            release_memory()
    finally:
        builder.schedule.apply(builder.network.train(), 0)


def _timed_step(builder: NetworkBuilder, count: int) -> Pace:
    config, device, network = builder.task.config, builder.task.context.device, builder.network
    images = torch.zeros(count, *builder.network.input_shape, device=device)
    half = HALVES.get(str(config.trainer.precision))
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    started = time.monotonic()
    with torch.autocast(device, half, enabled=bool(half)):
        total = network(images.contiguous(memory_format=memory_format())).sum()
    total.item()  # waits for a GPU
    forward = time.monotonic() - started
    if teacher := builder.task.teacher:
        teacher.features(images.to(torch.uint8))
    torch.autograd.grad(total, trained, materialize_grads=True)[0].sum().item()
    return Pace((time.monotonic() - started) / count, forward / count)


def closing(builder: NetworkBuilder, pace: Pace) -> float:
    """The last checkpoint, the test split and the report."""
    passes = builder.data.selection.counts()["test"] + MISTAKES * PASSES_A_HEAT_MAP
    return SECONDS_TO_CLOSE + 2 * _saving(builder) + passes * pace.val


def probe_run(builder: NetworkBuilder, pace: Pace) -> float:
    """All of a probe's run but its pass over the images."""
    views, count = builder.task.config.finetune.views, builder.data.train_count
    epochs = (views - 1) * count * pace.train + epoch(builder, Pace(0, 0))
    return restart(builder, pace) + epochs + closing(builder, pace)


def restart(builder: NetworkBuilder, pace: Pace) -> float:
    """Building the run again with what was chosen, and fitting its head."""
    batches = 2 * builder.task.config.finetune.cache_batch_size
    return 2 * _saving(builder) + batches * pace.val + SECONDS_AN_IMAGE * builder.data.train_count


def epoch(builder: NetworkBuilder, pace: Pace) -> float:
    config, counts = builder.task.config, builder.data.selection.counts()
    trainer, batch = config.trainer, config.data.batch_size
    train = _limited(len(builder.data["train"]), trainer.limit_train_batches, batch)
    train = _limited(train, trainer.max_steps if trainer.max_steps > 0 else None, batch)
    val = _limited(counts["val"], trainer.limit_val_batches, batch)
    scored = val and val + max(FEWEST_ENCODED, counts["train"] // SHARE_ENCODED)
    work = train * (pace.train + SECONDS_AN_IMAGE) + scored * pace.val
    steps = train / batch * SECONDS_A_STEP
    return work / config.trainer.world_size + steps + _saving(builder)


def _limited(count: float, limit: float | None, batch: int) -> float:
    """A whole number counts batches, and a fraction is a share."""
    if limit is None:
        return count
    return min(count, limit * batch) if isinstance(limit, int) else count * limit


def _saving(builder: NetworkBuilder) -> float:
    return sum(p.nbytes for p in builder.network.parameters()) / SAVED_BYTES_A_SECOND
