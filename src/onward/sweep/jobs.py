"""The jobs of a sweep: what each is told, and checking that before any of them starts."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from onward.config.build import build
from onward.config.compose import compose, overlay, parse_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.settings import Settings
from onward.config.stored import refuse_unknown_targets
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.launch.hardware import check_batch
from onward.launch.tasks import checked, opened
from onward.sweep.record import Sweep
from onward.sweep.space import Grid, OptunaSearch, Point, Search, split_axes, words_of

SEARCH_WORD = re.compile(r"[+~]*search([.=]|$)")


class SearchSettings(Section):
    trials: PositiveInt
    seed: NonNegativeInt
    sampler: dict[str, Any]


class SweepOptions(Section):
    search: SearchSettings


class Jobs:
    """Making one refuses any setting that is wrong on its face, in any job."""

    def __init__(self, sweep: Sweep, typed: Request) -> None:
        self.sweep, self.typed, self.changes = sweep, typed, _for_jobs(sweep.changes)
        words = [*sweep.words, *sweep.changes]
        _refuse_stored_interpolations(words, typed)
        blank = Request("train", config_dirs=typed.config_dirs, program=typed.program)
        request = blank.plus(*_for_jobs(words))
        axes, fixed = split_axes(request)
        self.shared = replace(request, overrides=tuple(fixed))
        tree = compose(replace(blank, verb="sweep", overrides=(*filter(_is_search, words),)))
        refuse_unknown_targets(tree.values, typed.trusted)
        self.search: Search
        if tree.get("search"):
            search = parse_options(SweepOptions, tree).search
            self.search = OptunaSearch(axes, search.trials, search.seed, search.sampler)
        else:
            self.search = Grid(axes)
        for point in track(list(self.search.examples()), "Checking the jobs' settings"):
            self.example = self._checked(point)

    def command(self, number: int) -> list[str]:
        """The words after `onward` that start this job, or continue it."""
        job, point = self.sweep.job(number), self.sweep.points[number]
        paths = self.shared.paths | {"run_dir": str(job.folder)}
        words = [*self.shared.overrides, *words_of(point)]
        if job.exists():  # it has its settings, but a `_target_` must be vouched for again
            targets = [word for word in words if "_target_" in word]
            words = [*targets, *self.changes]
            paths = {"run_dir": str(job.folder), "ckpt_path": "last"}
        if mirror := self._mirror(point):
            paths["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{number}"
            paths.setdefault("ckpt_path", self.typed.paths.get("ckpt_path"))  # the disk may be new
        return replace(self.shared, overrides=tuple(words), paths=paths).words()

    def _mirror(self, point: Point) -> str | None:
        with suppress(UserError):  # the job will say what is wrong with it
            return self._checked(point).checkpoint.mirror
        return None

    def _checked(self, point: Point) -> Settings:
        request, stored = self.shared.plus(*words_of(point)), None
        try:
            if start := request.paths.get("ckpt_path"):
                stored = opened(open_checkpoint(start, prefer="last").settings, self.typed)
            tree = overlay(stored, request) if stored else compose(request)
            refuse_unknown_targets(tree.values, self.typed.trusted)
            config = checked(tree, request, stored)
            check_batch(
                config
            )  # without asking CUDA for its devices, which would spoil it for jobs
            for key in ("data", "model") if config.data.task is None else ():
                build(tree[key] | {"_partial_": True, "_recursive_": False}, key)
        except UserError as error:
            job = " ".join(words_of(point))
            cause = f"{error.cause} (In the job {job}.)" if job else error.cause
            raise UserError(cause, error.fix) from None
        return config


def _refuse_stored_interpolations(words: list[str], typed: Request) -> None:
    """sweep.json, like a checkpoint, is only data."""
    for word in Request("train").plus(*words).overrides:
        if "${" in word and word not in typed.overrides:
            raise UserError(
                f"The saved sweep would resolve {word}.", "If you trust it, type that again."
            )


def _is_search(word: str) -> bool:
    return bool(SEARCH_WORD.match(word))


def _for_jobs(words: list[str]) -> list[str]:
    return [word for word in words if not _is_search(word)]
