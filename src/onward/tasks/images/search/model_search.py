"""From the cheap probe to larger images and a stronger backbone.

The first candidate is scored on all the data. Each later one races the leader on growing samples,
and is given up as soon as it cannot win. A sample holds the one before it and features are cached,
so nothing is computed twice, and the winner's trial is the run's own pass over the images.

Where the search stands follows from the recorded trials, so it goes on from there after a kill.
Without a budget no choice reads the clock, and the same data always gives the same run.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cache, partial

from onward.config.schema import AUTO
from onward.engine.budget import Budget, OutOfTime, Trial
from onward.engine.errors import UserError
from onward.tasks.images import defaults
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.defaults import GOOD_ENOUGH, Candidate, Situation
from onward.tasks.images.search import timing
from onward.tasks.images.search.probe import Probe, Result, Sample
from onward.tasks.images.search.timing import Pace

log = logging.getLogger(__name__)
SLACK = 1.15  # on the time of a trial that is to start, as one that ends late is all lost
MOST_IMAGES = 8192  # without a budget. More would hardly change a choice


class ModelSearch:
    def __init__(
        self,
        first: Probe,
        build: Callable[[Candidate], Probe],
        asked: ImageConfig,
        situation: Situation,
        budget: Budget,
    ) -> None:
        self.first, self.asked, self.situation, self.budget = first, asked, situation, budget
        self.probe = cache(lambda one: first if one == first.candidate else build(one))
        self.whole = Sample.whole(first.data)
        if not budget.is_set:
            self.whole = Sample.part(first.data, MOST_IMAGES)
        self.timed = [first.candidate]
        self.missing: set[str] = set()

    def run(self) -> Candidate:
        """A budget first tries what a run without one does, as far as there is time."""
        first = self.first.candidate
        if self.budget.is_set:
            self.budget.require(self._seconds(first), "the quickest run on this data")
        elif not (self.first.other_fit(self.asked) or self._tries_larger):
            return first
        self._race(first, None)
        while challenger := next(filter(self._fits, self._challengers()), None):
            self._race(challenger, self.leader)
        return self.leader

    @property
    def leader(self) -> Candidate:
        return Candidate.of([t for t in self._trials if t.is_better][-1].settings)

    @property
    def best(self) -> Result:
        return self.probe(self.leader).result(self.whole)

    def reason(self) -> str:
        """Why the leader is chosen, and why nothing more is tried."""
        best, count = self.best, len(self._trials)
        score = f"its {best.metric} of {best.score:.4f}"
        if best.is_perfect:
            return f"{score} leaves nothing to gain"
        if count == 1 and best.is_good_enough and not self.budget.is_set:
            return f"{score} is at least {GOOD_ENOUGH}, where more pixels seldom repay their time"
        score += f" is the best of {count} trials" if count > 1 else " is that of the only trial"
        if late := next(self._challengers(), None):
            return f"{score}; {late} needs budget={self.budget.enough_for(self._seconds(late))}"
        return score

    def _challengers(self) -> Iterator[Candidate]:
        """All that are still open, in the order in which they are worth trying."""
        leader, is_weak = self.leader, not self.best.is_good_enough
        if self.best.is_perfect:
            return
        if is_weak and (other := self.first.other_fit(self.asked)) and len(self._trials) == 1:
            yield other
        if self.budget.is_set:
            is_open = self.asked.model.name == self.asked.model.revision == AUTO
            names = defaults.backbones_from(leader.name, is_open)
        else:
            names = [leader.name] if is_weak and self._tries_larger else []
        for name in (name for name in names if name not in self.missing):
            sizes = defaults.larger_sizes(self.situation, leader, name, self.first.builder.spec)
            if self.asked.data.image_size != AUTO:
                sizes = [leader.size]
            candidates = (leader._replace(name=name, size=size) for size in sizes)
            yield from (one for one in candidates if not any(map(one.repeats, self._trials)))

    def _race(self, candidate: Candidate, leader: Candidate | None) -> None:
        (train, val), monitor = self.whole.counts, self.first.builder.task.monitor
        planned = Trial(settings=candidate.settings, train=train, val=val, metric=monitor)
        self.budget.attempt(planned, partial(self._carry_out, candidate, leader))

    def _carry_out(self, candidate: Candidate, leader: Candidate | None, trial: Trial) -> None:
        probe, deadline = self.probe(candidate), math.inf
        if leader and self.budget.is_set:
            deadline = self.budget.deadline - timing.probe_run(probe.builder, self.pace(candidate))
        for sample in Sample.growing(self.first.data, len(self.whole.train)) if leader else ():
            trial.train, trial.val = sample.counts
            own, leaders = probe.result(sample, deadline), self.probe(leader).result(sample)
            if own.is_hopeless_against(leaders):
                trial.metric, trial.score = own.metric, own.forecast(leaders, self.best)
                trial.is_forecast = True
                return
            if not self._is_affordable(candidate):  # a smaller one may still fit
                raise OutOfTime
        trial.train, trial.val = self.whole.counts
        result = probe.result(self.whole, deadline)
        trial.metric, trial.score = result.metric, result.score
        trial.is_better = not leader or result.beats(self.best)

    def pace(self, candidate: Candidate) -> Pace:
        """Measured, or else guessed from the last candidate that was."""
        known = candidate if candidate in self.timed else self.timed[-1]
        return timing.frozen_pace(self.probe(known).builder).times(candidate.work / known.work)

    def _fits(self, candidate: Candidate) -> bool:
        """A guess decides whether it is worth loading, and then its measured speed does."""
        if candidate.name in self.missing or not self._is_affordable(candidate, SLACK):
            return False
        try:
            self.probe(candidate)
        except UserError as error:
            self.missing.add(candidate.name)
            log.warning("%s is not tried. %s", candidate.name, error.cause)
            return False
        self.timed.append(candidate)
        return self._is_affordable(candidate, SLACK)

    def _is_affordable(self, candidate: Candidate, slack: float = 1) -> bool:
        """Where the default fine-tunes, a larger candidate must leave time for as much of that."""
        if not self.budget.is_set:
            return True
        config, tuning = self.first.config, 0.0
        if config.finetune.strategy != "probe":
            epoch = timing.epoch(self.first.builder, self.pace(candidate).in_training())
            tuning = epoch * (config.trainer.max_epochs or 0)
        return slack * self._seconds(candidate) + tuning <= self.budget.left

    def _seconds(self, candidate: Candidate) -> float:
        """To finish a probe of this candidate. Only a loaded one knows what is cached."""
        train, val = self.whole.counts
        if candidate in self.timed:
            train, val = map(self.probe(candidate).encoder.missing, vars(self.whole).values())
        pace = self.pace(candidate)
        return pace.of(train, val) + timing.probe_run(self.first.builder, pace)

    @property
    def _trials(self) -> list[Trial]:
        return self.budget.record.trials

    @property
    def _tries_larger(self) -> bool:
        """Whether a run with no budget may."""
        is_open = self.asked.data.try_larger and self.asked.data.image_size == AUTO
        is_probe = self.first.config.finetune.strategy == "probe"
        return (
            is_open and is_probe and defaults.has_more_to_show(self.situation, self.first.candidate)
        )
