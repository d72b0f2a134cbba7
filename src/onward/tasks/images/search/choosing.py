"""Choosing a backbone and an image size, and then as much fine-tuning as there is time for."""

import hashlib
import logging
import math
from collections.abc import Callable
from typing import Any

from onward.config.schema import AUTO
from onward.engine.budget import MARGIN, Budget, Trial, as_span
from onward.engine.recipe.lr_finder import RATES
from onward.tasks.images import defaults, resolving
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.mirroring import survives_mirroring
from onward.tasks.images.data.preparing import DataStats
from onward.tasks.images.defaults import Candidate
from onward.tasks.images.model.building import NetworkBuilder
from onward.tasks.images.search import timing
from onward.tasks.images.search.model_search import ModelSearch
from onward.tasks.images.search.probe import Probe, Sample
from onward.tasks.images.search.timing import Pace

log = logging.getLogger(__name__)
Build = Callable[[dict[str, Any]], NetworkBuilder]
"""The run's builder as it would be with these settings."""
PLANNED_SHARE = 0.9  # of the time that is left, so that the schedule usually reaches its end
FEWEST_EPOCHS = 3  # fewer do not improve on a fitted head
MOST_EPOCHS = 4  # times the default


def choose(
    builder: NetworkBuilder, build: Build, asked: ImageConfig, stats: DataStats, budget: Budget
) -> dict[str, Any]:
    try:
        return _chosen(builder, build, asked, stats, budget)
    finally:
        builder.network.cpu()  # trials move it to the device, and the strategy is to place it


def _chosen(
    builder: NetworkBuilder, build: Build, asked: ImageConfig, stats: DataStats, budget: Budget
) -> dict[str, Any]:
    config = builder.task.config
    situation = resolving.situation(config, stats, builder.task.context.device)
    if not _starts_as_a_probe(builder):
        is_timed = budget.is_set and not config.is_debug_run
        return _length(builder, asked, budget, is_encoded=False) if is_timed else {}
    budget.base_on(_basis(builder))
    first = Probe(builder, stats)
    search = ModelSearch(first, lambda c: Probe(build(c.settings), stats), asked, situation, budget)
    candidate = search.run()
    chosen = {
        key: value for key, value in candidate.settings.items() if asked.to_tree()[key] == AUTO
    }
    budget.record.reason = search.reason() if budget.record.trials else ""
    if not budget.is_set:
        return {} if candidate == first.candidate else chosen
    if asked.finetune.validate_first == AUTO and config.finetune.validate_first:
        chosen["finetune.validate_first"] = True  # so the run never ends below its best trial
    winner = search.probe(candidate).builder
    pace = timing.frozen_pace(winner)
    budget.record.closing = timing.closing(winner, pace)
    if asked.finetune.strategy == "probe":
        return chosen
    if asked.finetune.strategy != AUTO:
        return chosen | _length(winner, asked, budget, is_encoded=True)
    epoch = timing.epoch(winner, pace.in_training())
    needed = timing.probe_run(winner, pace) + FEWEST_EPOCHS * epoch
    if not search.best.is_perfect:
        if needed <= budget.left:
            budget.record.reason += ", and there is time to fine-tune it"
            tuning = chosen | _tuning(search.probe(candidate), asked)
            return tuning | _length(build(tuning), asked, budget, is_encoded=True)
        budget.record.reason += f"; fine-tuning it needs budget={budget.enough_for(needed)}"
    return chosen | ({} if config.finetune.strategy == "probe" else {"finetune.strategy": "probe"})


def _tuning(winner: Probe, asked: ImageConfig) -> dict[str, Any]:
    """With quarter turns, if the images prove to have no up."""
    tuning: dict[str, Any] = {"finetune.strategy": "probe_then_full"}
    turns = asked.data.augment == AUTO and defaults.with_turns(str(winner.config.data.augment))
    # A probe that cannot see a direction scores as well, or as badly, on turned images.
    flips = (survives_mirroring(winner.data.image_sets["train"], way) for way in (False, True))
    if turns and all(flips) and winner.tolerates_turns():
        tuning |= {"data.augment": turns}
        tuning |= {"finetune.views": 1} if asked.finetune.views == AUTO else {}
    return tuning


def advice(builder: NetworkBuilder, stats: DataStats, metrics: dict[str, float]) -> str:
    """For a probe that had no budget, and whose model was left to Onward."""
    config = builder.task.config
    is_ours = {"model.name", "data.image_size"} <= set(config.resolved) and not config.budget
    if not (is_ours and config.finetune.strategy == "probe" and _starts_as_a_probe(builder)):
        return ""
    if not metrics or (accuracy := metrics.get("val/acc")) == 1:
        return "More time would buy nothing that this validation split could show."
    now, pace = Candidate.of_run(config), timing.frozen_pace(builder)
    situation = resolving.situation(config, stats, builder.task.context.device)
    stronger = Candidate(defaults.STRONGER_BACKBONE, now.size)
    work = now.work + stronger.work
    for size in defaults.larger_sizes(situation, now, now.name, builder.spec)[:1]:
        work += now._replace(size=size).work  # which a budget tries first
    seconds = pace.times(work / now.work).of(*Sample.whole(builder.data).counts)
    seconds += timing.probe_run(builder, pace.times(stronger.work / now.work))
    line = f"With more time, budget={as_span(MARGIN * seconds)} has room for {stronger.name}."
    if accuracy is None:
        return line
    return (
        f"{line} A rough guess at the gain: {defaults.USUAL_GAIN * (1 - accuracy):.3f} of val/acc."
    )


def _starts_as_a_probe(builder: NetworkBuilder) -> bool:
    """Then a trial's features and head are the run's own."""
    config = builder.task.config
    if not (config.model.pretrained and config.finetune.fit_head and config.finetune.cache):
        return False
    is_whole = builder.prefix is not None and builder.prefix.block is None
    return is_whole and not config.model.weights


def _basis(builder: NetworkBuilder) -> str:
    """Of all that a trial's score depends on."""
    config = builder.task.config
    facts = [builder.data.fingerprint, config.model.to_dict(), config.data.balanced]
    facts += [config.finetune.cache_precision, config.checkpoint.monitor, [*Trial.model_fields]]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _length(
    builder: NetworkBuilder, asked: ImageConfig, budget: Budget, is_encoded: bool
) -> dict[str, Any]:
    """As many epochs as fit. A length that was typed is kept, and ends early if it must."""
    config, counts = builder.task.config, builder.data.selection.counts()
    pace, finetune = timing.training_pace(builder), config.finetune
    passes = finetune.views - is_encoded if finetune.cache else int(finetune.fit_head is True)
    before = passes * counts["train"] + (0 if is_encoded else counts["val"])
    budget.record.closing = timing.closing(builder, pace)
    fixed = timing.restart(builder, pace) + before * pace.val + budget.record.closing
    if config.optimizer.lr == AUTO:
        fixed += len(RATES) * config.data.batch_size * pace.train / config.trainer.world_size
    if is_encoded:  # validation on cached features says nothing of how long the last one takes
        budget.record.closing += counts["val"] * pace.val
    is_cached = finetune.cache and finetune.strategy == "probe"
    epoch = timing.epoch(builder, Pace(0, 0) if is_cached else pace)
    if not is_encoded:
        budget.require(fixed + epoch, "one epoch with these settings")
    if asked.trainer.max_epochs not in (AUTO, None) or asked.trainer.max_steps > 0:
        return {}
    usual = config.trainer.max_epochs or 1
    free = min(builder.schedule.changes(), default=0) if is_encoded else 0
    epochs = free + max(1, math.floor(PLANNED_SHARE * (budget.left - fixed) / epoch))
    epochs = min(epochs, usual if finetune.strategy == "probe" else MOST_EPOCHS * usual)
    if epochs < usual:
        needed = budget.enough_for(fixed + (usual - free) * epoch / PLANNED_SHARE)
        log.warning(
            "There is time for %d epochs. The usual %d need budget=%s.", epochs, usual, needed
        )
    return {"trainer.max_epochs": epochs}
