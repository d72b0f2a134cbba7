"""How long the parts of a run will take on this machine, from a few timed batches."""

import math
import time
from typing import NamedTuple

import torch

from onward.tasks.images.model.building import NetworkBuilder
from onward.tasks.images.model.reference_keeper import FEWEST_ENCODED, SHARE_ENCODED
from onward.tasks.images.report.sections import MISTAKES

# Rough figures for what surrounds the network's own work.
SECONDS_TO_CLOSE = 2.0
SECONDS_A_STEP = 0.008
SECONDS_A_PICTURE = 0.0004
SAVED_BYTES_A_SECOND = 2e8
PASSES_A_HEAT_MAP = 7
PASSES_A_STEP = 3.2
CPU_BATCH = 8


class Pace(NamedTuple):
    """The seconds that one picture takes."""

    train: float
    val: float

    def times(self, factor: float) -> "Pace":
        return Pace(self.train * factor, self.val * factor)

    def in_training(self) -> "Pace":
        """A guess from a frozen pass."""
        return Pace(PASSES_A_STEP * self.val, self.val)


def frozen_pace(builder: NetworkBuilder) -> Pace:
    return Pace(builder.encoder.pace(training=True), builder.encoder.pace(training=False))


def training_pace(builder: NetworkBuilder) -> Pace:
    """With every layer that will ever train. No weight and no statistic changes."""
    config, device = builder.task.config, builder.task.context.device
    network, size = builder.network.to(device), config.data.image_size
    share = config.data.batch_size // (config.trainer.world_size * config.trainer.micro_batches)
    count = max(1, min(share, CPU_BATCH * max(1, (112 // size) ** 2)) if device == "cpu" else share)
    pictures = torch.zeros(count, 3, size, size, device=device)
    pictures = pictures.contiguous(memory_format=torch.channels_last)
    half = torch.bfloat16 if config.trainer.precision == "bf16-mixed" else torch.float16
    builder.schedule.apply(network, math.inf)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    network.eval()
    for _ in range(2):  # the first is slow
        started = time.monotonic()
        with torch.autocast(device, half, enabled=str(config.trainer.precision).endswith("-mixed")):
            total = network(pictures).sum()
        total.item()  # waits for a GPU
        forward = time.monotonic() - started
        torch.autograd.grad(total, trained, materialize_grads=True)[0].sum().item()
        both = time.monotonic() - started
    builder.schedule.apply(network.train(), 0)
    return Pace(both / count, forward / count)


def closing(builder: NetworkBuilder, pace: Pace) -> float:
    """The last checkpoint, the test split and the report."""
    passes = builder.data.selection.counts()["test"] + MISTAKES * PASSES_A_HEAT_MAP
    return SECONDS_TO_CLOSE + 2 * _saving(builder) + passes * pace.val


def probe_run(builder: NetworkBuilder, pace: Pace) -> float:
    """All of a probe's run but its pass over the pictures."""
    views, count = builder.task.config.finetune.views, builder.data.train_count
    epochs = (views - 1) * count * pace.train + 3 * epoch(builder, Pace(0, 0))
    return restart(builder, pace) + epochs + closing(builder, pace)


def restart(builder: NetworkBuilder, pace: Pace) -> float:
    """Building the run again with what was chosen, and fitting its head."""
    batches = 2 * builder.task.config.finetune.cache_batch_size
    return 2 * _saving(builder) + batches * pace.val + SECONDS_A_PICTURE * builder.data.train_count


def epoch(builder: NetworkBuilder, pace: Pace) -> float:
    config, counts = builder.task.config, builder.data.selection.counts()
    scored = counts["val"] + max(FEWEST_ENCODED, counts["train"] // SHARE_ENCODED)
    work = counts["train"] * (pace.train + SECONDS_A_PICTURE) + scored * pace.val
    steps = counts["train"] / config.data.batch_size * SECONDS_A_STEP
    return work / config.trainer.world_size + steps + _saving(builder)


def _saving(builder: NetworkBuilder) -> float:
    return sum(p.nbytes for p in builder.network.parameters()) / SAVED_BYTES_A_SECOND
