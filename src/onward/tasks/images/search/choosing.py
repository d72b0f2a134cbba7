"""Choosing a backbone and an image size, and then as much fine-tuning as there is time for."""

import hashlib
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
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
    if fit := _better_fit(first, build, asked, budget):
        build, asked = partial(_with, build, fit), asked.resolve(fit)
        first = Probe(build({}), stats)
    search = ModelSearch(first, lambda r: Probe(build(r.settings), stats), asked, situation, budget)
    candidate = search.run()
    chosen = fit | {
        key: value for key, value in candidate.settings.items() if asked.to_tree()[key] == AUTO
    }
    if not budget.is_set:
        return fit if candidate == first.candidate else chosen
    if asked.finetune.validate_first == AUTO and config.finetune.validate_first:
        chosen["finetune.validate_first"] = True  # so the run never ends below its best trial
    winner, pace = search.probe(candidate).builder, search.pace(candidate)
    budget.record.closing = timing.closing(winner, pace)
    if asked.finetune.strategy == "probe":
        return chosen
    if asked.finetune.strategy != AUTO:
        return chosen | _length(winner, asked, budget, is_encoded=True)
    left = budget.left - timing.probe_run(winner, pace)
    if left >= FEWEST_EPOCHS * timing.epoch(winner, pace.in_training()):
        tuning = chosen | {"finetune.strategy": "probe_then_full"}
        turns = defaults.with_turns(str(winner.task.config.data.augment))
        # A probe that cannot see a direction scores as well, or as badly, on turned images.
        flips = (survives_mirroring(winner.data.image_sets["train"], way) for way in (False, True))
        is_open = asked.data.augment == AUTO
        if turns and is_open and search.tolerates_turns(candidate, turns) and all(flips):
            tuning |= {"data.augment": turns}
            tuning |= {"finetune.views": 1} if asked.finetune.views == AUTO else {}
        return tuning | _length(build(tuning), asked, budget, is_encoded=True)
    return chosen | ({} if config.finetune.strategy == "probe" else {"finetune.strategy": "probe"})


def _better_fit(first: Probe, build: Build, asked: ImageConfig, budget: Budget) -> dict[str, Any]:
    """The whole image in the place of a crop, or the reverse, if a sample shows that it is better.

    A crop enlarges a subject in the middle, and cuts off what lies at the edge. The headers cannot
    tell which of the two counts.
    """
    config, stats = first.config, first.stats
    is_open = asked.data.fit == asked.model.crop == AUTO and config.data.problem == "multiclass"
    asks_for_crops = asked.data.augment not in (AUTO, None, "none", "flip", "turn")
    if not is_open or asks_for_crops:
        return {}
    fit: dict[str, Any] = {"data.fit": "squash", "model.crop": 1.0}
    if config.data.fit != "crop" or (config.model.crop == 1 and stats.is_square):  # it is whole now
        situation = replace(resolving.situation(config, stats, "cpu"), is_square=False)
        crop = defaults.crop(situation, first.builder.spec, first.candidate.side)
        if crop == 1 or stats.is_long:
            return {}
        fit = {"data.fit": "crop", "model.crop": crop}
    sample = Sample.part(first.data)
    train, val = sample.counts
    planned = Trial(settings=first.candidate.settings | fit, train=train, val=val, metric="val/acc")
    if not budget.recall(planned):
        whole = Sample.whole(first.data).counts
        is_late = budget.is_set and timing.frozen_pace(first.builder).of(*whole) > budget.left / 3
        if is_late or first.result(sample).is_good_enough:
            return {}

    def carry_out(trial: Trial) -> None:
        other = Probe(build(first.candidate.settings | fit), stats).result(sample)
        trial.metric, trial.score = other.metric, other.score
        trial.is_clear = other.clearly_beats(first.result(sample))

    return fit if budget.attempt(planned, carry_out).is_clear else {}


def _with(build: Build, fit: dict[str, Any], settings: dict[str, Any]) -> NetworkBuilder:
    return build(fit | settings)


def advice(builder: NetworkBuilder, stats: DataStats, metrics: dict[str, float]) -> str:
    """For a probe that had no budget, and whose model was left to Onward."""
    config = builder.task.config
    is_ours = {"model.name", "data.image_size"} <= set(config.resolved) and not config.budget
    if not (is_ours and config.finetune.strategy == "probe" and _starts_as_a_probe(builder)):
        return ""
    if not metrics or (accuracy := metrics.get("val/acc")) == 1:
        return "More time would buy nothing that this validation split could show."
    now, pace = Candidate.of(config.to_tree().flat()), timing.frozen_pace(builder)
    situation = resolving.situation(config, stats, builder.task.context.device)
    stronger = Candidate(defaults.STRONGER_BACKBONE, now.size)
    whole, part = Sample.whole(builder.data), Sample.part(builder.data)
    passes = [(now, whole), (stronger, whole)]
    passes += [
        (candidate, part)
        for candidate in defaults.larger_candidates(situation, now, now.name, builder.spec)[:1]
    ]
    seconds = sum(
        pace.times(candidate.work / now.work).of(*sample.counts) for candidate, sample in passes
    )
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
    facts += [config.finetune.cache_precision, config.checkpoint.monitor]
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
