"""From the cheap probe to larger images and a stronger backbone.

Where it stands follows from the recorded trials, so it goes on from there after a kill. Without
a budget no choice reads the clock, and the same data always gives the same run.
"""

import logging
import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any

from onward.config.schema import AUTO
from onward.engine.budget import Budget, Trial
from onward.engine.errors import UserError
from onward.tasks.images import defaults
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.defaults import Candidate, Situation
from onward.tasks.images.search import timing
from onward.tasks.images.search.probe import Probe, Sample
from onward.tasks.images.search.timing import Pace

log = logging.getLogger(__name__)
SLACK = 1.05  # on the estimate of work that is of no use unless it is finished
GUESS_SLACK = 1.15  # on that of a candidate whose speed is not measured yet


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
        self.probe = cache(
            lambda candidate: first if candidate == first.candidate else build(candidate)
        )
        self.part, self.whole = Sample.part(first.data), Sample.whole(first.data)
        self.missing: set[str] = set()

    def run(self) -> Candidate:
        """One candidate is scored in full first, and only a better score replaces it."""
        if not self.budget.is_set:
            return self._by_default()
        if not self._winners(self.whole) or self.part == self.whole:
            if (least := self._seconds(self.first.candidate)) > self.budget.left and self._larger:
                least = min(least, self._seconds(self._larger))  # it may be in the cache
            self.budget.require(least, "the quickest run on this data")
            self._attempt(self._first_in_full(), self.whole)
        while True:
            leader = self.leader
            for name in defaults.backbones_from(leader.name, self._is_backbone_open):
                self._try_on_a_part(name, self.leader)  # which changes if the part is the whole
            promising = self._promising(self.leader)
            if candidate := next(filter(self._is_affordable, reversed(promising)), None):
                self._attempt(candidate, self.whole, against=self.leader)
            elif self.leader == leader:
                return leader

    @property
    def leader(self) -> Candidate:
        return self._winners(self.whole)[-1]

    def pace(self, candidate: Candidate) -> Pace:
        """Measured, or else guessed from the last candidate that was."""
        paces = {
            Candidate.of(t.settings): Pace(*t.pace) for t in self.budget.record.trials if t.pace
        }
        paces = paces or {self.first.candidate: timing.frozen_pace(self.first.builder)}
        known = candidate if candidate in paces else list(paces)[-1]
        return paces[known].times(candidate.work / known.work)

    def tolerates_turns(self, candidate: Candidate, preset: str) -> bool:
        """Whether a head that has seen only upright images does as well on turned ones."""

        def carry_out(trial: Trial) -> None:
            upright, turned = (
                self.probe(candidate).result(self.part),
                self.probe(candidate).turned(self.part),
            )
            trial.metric, trial.score = turned.metric, turned.score
            trial.is_clear = turned.is_as_good_as(upright)

        planned = self._planned(candidate.settings | {"data.augment": preset}, self.part)
        return self.budget.attempt(planned, carry_out).is_clear

    def _first_in_full(self) -> Candidate:
        """The default's, unless a clearly better one fits only in its place."""
        default, first = self._by_default(), self.first.candidate
        if not self._larger or self.part == self.whole or self._attempt(first, self.part).is_clear:
            return default
        if default == first:
            self._try_on_a_part(default.name, default)
        elif self._is_backbone_open:
            self._try_on_a_part(defaults.STRONGER_BACKBONE, default, self._seconds(default))
        for candidate in reversed(self._promising(default)):
            if self._trials(candidate)[0].is_clear and self._is_affordable(candidate, slack=1):
                fits_too = self._is_affordable(candidate, reserve=self._seconds(default))
                return default if fits_too else candidate
        return default

    def _by_default(self) -> Candidate:
        first, larger = self.first.candidate, self._larger
        if larger is None or self._attempt(first, self.part).is_clear:
            return first
        if self._trials(larger) or self._is_affordable(larger):
            trial = self._attempt(larger, self.part, against=first)
            if not (trial.is_better if self.part == self.whole else trial.is_clear):
                return first
            if self.part == self.whole or self._is_affordable(larger, slack=1):
                return larger
        log.warning(
            "This budget has no room for %d px, which a run with no budget may go on to. "
            "That needs budget=%s.",
            *(larger.side, self.budget.enough_for(self._seconds(larger))),
        )
        return first

    def _try_on_a_part(self, name: str, leader: Candidate, reserve: float = 0) -> None:
        """At the largest size that there would be time to finish, if possible with a reserve."""
        best = [leader, *self._promising(leader)][-1]
        candidates = defaults.larger_candidates(
            self.situation, leader, name, self.first.builder.spec
        )
        if self.asked.data.image_size != AUTO:
            candidates = [Candidate(name, leader.size)]
        choices = product((reserve, 0), candidates)
        candidate = next(
            (r for kept, r in choices if self._is_affordable(r, GUESS_SLACK, kept)), None
        )
        tried = [Candidate.of(trial.settings) for trial in self.budget.record.trials]
        if (
            not candidate
            or name in self.missing
            or any(candidate.is_much_like(other) for other in tried)
        ):
            return
        try:
            self.probe(candidate)
        except UserError as error:
            self.missing.add(name)
            log.warning("%s is not tried. %s", name, error.cause)
            return
        self._attempt(candidate, self.part, against=best)

    def _attempt(
        self, candidate: Candidate, sample: Sample, against: Candidate | None = None
    ) -> Trial:
        def carry_out(trial: Trial) -> None:
            probe = self.probe(candidate)
            has_fallback = self.budget.is_set and self._winners(self.whole)
            closing = timing.probe_run(probe.builder, self.pace(candidate)) if has_fallback else 0
            result = probe.result(sample, self.budget.deadline - closing if closing else math.inf)
            other = against and self.probe(against).result(sample)
            is_better = result.beats if sample == self.whole else result.is_promising_against
            trial.score, trial.is_better = result.score, not other or is_better(other)
            trial.is_clear = result.clearly_beats(other) if other else result.is_good_enough
            trial.metric = result.metric
            if self.budget.is_set:
                trial.pace = list(timing.frozen_pace(probe.builder))

        return self.budget.attempt(self._planned(candidate.settings, sample), carry_out)

    def _planned(self, settings: dict[str, Any], sample: Sample) -> Trial:
        (train, val), monitor = sample.counts, self.first.builder.task.monitor
        return Trial(settings=settings, train=train, val=val, metric=monitor)

    @property
    def _larger(self) -> Candidate | None:
        is_open = self.asked.data.try_larger and self.asked.data.image_size == AUTO
        is_probe = self.first.config.finetune.strategy == "probe"
        return (
            defaults.larger(self.situation, self.first.candidate) if is_open and is_probe else None
        )

    @property
    def _is_backbone_open(self) -> bool:
        return self.asked.model.name == self.asked.model.revision == AUTO

    def _trials(self, candidate: Candidate) -> list[Trial]:
        return [
            trial for trial in self.budget.record.trials if trial.settings == candidate.settings
        ]

    def _winners(self, sample: Sample) -> list[Candidate]:
        """Each beat the one before it."""
        trials = (t for t in self.budget.record.trials if (t.train, t.val) == sample.counts)
        return [Candidate.of(trial.settings) for trial in trials if trial.is_better]

    def _promising(self, leader: Candidate) -> list[Candidate]:
        """Those above the leader that won on a part, and have not been tried on the whole."""
        above = (
            candidate for candidate in self._winners(self.part) if candidate.work > leader.work
        )
        return [
            candidate
            for candidate in above
            if len(self._trials(candidate)) == 1 and self.part != self.whole
        ]

    def _is_affordable(
        self, candidate: Candidate, slack: float = SLACK, reserve: float = 0
    ) -> bool:
        """Where the default fine-tunes, a larger candidate must leave time for as much of that."""
        if not self.budget.is_set:
            return True
        config, tuning = self.first.config, 0.0
        if config.finetune.strategy != "probe":
            epoch = timing.epoch(self.first.builder, self.pace(candidate).in_training())
            tuning = epoch * (config.trainer.max_epochs or 0)
        return slack * (self._seconds(candidate) + tuning) + reserve <= self.budget.left

    def _seconds(self, candidate: Candidate) -> float:
        """To finish a probe of this candidate. Only a loaded one knows what is cached."""
        train, val = self.whole.counts
        if candidate in (self.first.candidate, self._larger) or self._trials(candidate):
            train, val = map(
                self.probe(candidate).encoder.missing, (self.whole.train, self.whole.val)
            )
        pace = self.pace(candidate)
        return pace.of(train, val) + timing.probe_run(self.first.builder, pace)
