"""A sweep's jobs: all are checked before any starts, and each has a command."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from onward.config.build import build
from onward.config.checking import checked, opened
from onward.config.compose import compose, overlay
from onward.config.hardware import check_batch
from onward.config.request import Request, is_needed_again
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.stored import refuse_unknown_targets
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.sweep.options import SEARCH_WORD, sweep_options
from onward.sweep.record import Sweep
from onward.sweep.space import Grid, OptunaSearch, Point, split_axes, words_of

USUAL_PARALLEL_TRIALS = 4  # with more at once, few trials would learn from any other
# A launcher's setting that cannot put a command into a batch script.
INERT_WORD = re.compile(r"\+*launcher(\.(?!setup|teardown|srun|additional)\w+)?=[\w.,:/@&|'\"-]*")


class Jobs:
    """Making one refuses any setting that is wrong on its face, in any job."""

    def __init__(self, sweep: Sweep, typed: Request) -> None:
        self.sweep, self.typed, self.changes = sweep, typed, _for_jobs(sweep.changes)
        words = [*sweep.words, *sweep.changes, *sweep.implied]
        _refuse_stored_code(words, sweep.launcher, typed)
        blank = Request("train", config_dirs=typed.config_dirs, program=typed.program)
        request = blank.plus(*_for_jobs(words))
        axes, fixed = split_axes(request)
        self.shared = replace(request, overrides=tuple(fixed))
        self.options = sweep_options([*words, *sweep.launcher], typed)
        self.search: Grid | OptunaSearch
        if search := self.options.search:
            self.search = OptunaSearch(axes, search.trials, search.seed, search.sampler)
        else:
            self.search = Grid(axes)
        points = track(list(self.search.examples()), "Checking the jobs' settings")
        self.examples = [self._checked(point) for point in points]

    @property
    def parallel(self) -> int:
        """How many jobs in a row do not wait for each other's scores."""
        if (search := self.options.search) is None:
            return self.search.size
        return self.sweep.parallel if search.parallel == AUTO else search.parallel

    def settle_width(self, room: int) -> int:
        """How many jobs run at once, if `room` of them fit. A new search keeps that number."""
        asked = self.options.launcher.jobs
        if self.options.search and not self.sweep.points:
            self.sweep.parallel = min(room, USUAL_PARALLEL_TRIALS) if asked == AUTO else asked
        return min(room if asked == AUTO else asked, self.parallel, self.search.size)

    def command(self, number: int, resuming: bool, resolved: Sequence[str] = ()) -> list[str]:
        """The words after `onward` that start this job with `resolved` added, or continue it."""
        job, point = self.sweep.job(number), self.sweep.points[number]
        paths = self.shared.paths | {"run_dir": str(job.folder)}
        words = [*self.shared.overrides, *words_of(point), *resolved]
        if resuming:  # it has its settings, but not its secrets, nor a voucher for its classes
            words = [*filter(is_needed_again, words), *self.changes]
            paths = {"run_dir": str(job.folder), "ckpt_path": "last"}
        if mirror := self.settings(number).checkpoint.mirror:
            paths["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{number}"
            paths.setdefault("ckpt_path", self.typed.paths.get("ckpt_path"))  # the disk may be new
        return replace(self.shared, overrides=tuple(words), paths=paths).words()

    def settings(self, number: int) -> Settings:
        with suppress(UserError):  # the job will say what is wrong with it
            return self._checked(self.sweep.points[number])
        return self.examples[0]

    def _checked(self, point: Point) -> Settings:
        request, stored = self.shared.plus(*words_of(point)), None
        try:
            if start := request.paths.get("ckpt_path"):
                stored = opened(open_checkpoint(start, prefer="last").settings, self.typed)
            tree = overlay(stored, request) if stored else compose(request)
            refuse_unknown_targets(tree.values, self.typed.trusted)
            config = checked(tree, request, stored)
            # Devices are not counted here: a job could not use CUDA after this process had.
            check_batch(config)
            for key in ("data", "model") if config.data.task is None else ():
                build(tree[key] | {"_partial_": True, "_recursive_": False}, key)
        except UserError as error:
            job = " ".join(words_of(point))
            cause = f"{error.cause} (In the job {job}.)" if job else error.cause
            raise UserError(cause, error.fix) from None
        return config


def _refuse_stored_code(words: list[str], launcher: list[str], typed: Request) -> None:
    """sweep.json, like a checkpoint, is only data."""
    for word in Request("train").plus(*words).overrides:
        if "${" in word and word not in typed.overrides:
            raise UserError(
                f"The saved sweep would resolve {word}.", "If you trust it, type that again."
            )
    for word in launcher:
        if not INERT_WORD.fullmatch(word) and word not in typed.overrides:
            raise UserError(
                f"The saved sweep would put {word} into a batch script.",
                "If you trust it, type that again.",
            )


def _for_jobs(words: list[str]) -> list[str]:
    return [word for word in words if not SEARCH_WORD.match(word)]
