"""The jobs of a sweep: what each is told, and checking that before any of them starts."""

import re
from dataclasses import replace

from onward.commands.config.compose import compose, overlay
from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.config.trust import refuse_unknown_targets
from onward.commands.config.validation import check, check_engine_settings, whole
from onward.commands.sweeping.optuna_search import OptunaSearch
from onward.commands.sweeping.record import Sweep
from onward.commands.sweeping.space import Grid, Point, Search, split_axes, words_of
from onward.commands.wiring.components import build
from onward.commands.wiring.hardware import check_batch
from onward.commands.wiring.trainer import check_trainer_keys
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import track
from onward.engine.errors import UserError

SEARCH_WORD = re.compile(r"[+~]*search([.=]|$)")


class Jobs:
    """Making one refuses any setting that is wrong on its face, in any job."""

    def __init__(self, sweep: Sweep, typed: Request) -> None:
        self.sweep, self.typed, self.changes = sweep, typed, _for_jobs(sweep.changes)
        words = [*sweep.words, *sweep.changes]
        _refuse_stored_interpolations(words, typed)
        blank = Request("train", config_dirs=typed.config_dirs)
        request = blank.plus(*_for_jobs(words))
        axes, fixed = split_axes(request)
        self.shared = replace(request, overrides=tuple(fixed))
        options = compose(replace(blank, verb="sweep", overrides=(*filter(_is_search, words),)))
        check(options, {"search.trials": whole(1), "search.seed": whole(0)})
        refuse_unknown_targets(options, typed)
        self.search: Search = (
            OptunaSearch(axes, *(options[f"search.{key}"] for key in ("trials", "seed", "sampler")))
            if options.get("search")
            else Grid(axes)
        )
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
        if mirror := self._settings(point)["checkpoint.mirror"]:
            paths["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{number}"
            paths.setdefault("ckpt_path", self.typed.paths.get("ckpt_path"))  # the disk may be new
        return replace(self.shared, overrides=tuple(words), paths=paths).words()

    def _settings(self, point: Point) -> Settings:
        request = self.shared.plus(*words_of(point))
        if start := request.paths.get("ckpt_path"):
            return overlay(Settings(open_checkpoint(start, prefer="last").settings), request)
        return compose(request)

    def _checked(self, point: Point) -> Settings:
        try:
            settings = self._settings(point)
            refuse_unknown_targets(settings, self.typed)
            _check_without_building(settings)
        except UserError as error:
            job = " ".join(words_of(point))
            raise UserError(
                f"{error.cause} (In the job {job}.)" if job else error.cause, error.fix
            ) from None
        return settings


def _check_without_building(settings: Settings) -> None:
    check_engine_settings(settings)
    check_trainer_keys(settings)
    least = settings.copy()  # asking CUDA how many devices it has would spoil it for the jobs
    for key in ("trainer.devices", "trainer.num_nodes"):
        least[key] = 1 if settings[key] in ("auto", -1) else settings[key]
    check_batch(least)
    if "_target_" in settings["data"]:
        for key in ("data", "model"):
            build(settings[key] | {"_partial_": True, "_recursive_": False}, key)
    else:
        from onward.commands.wiring import fine_tuning, image_data, image_network, images

        check(settings, images.RULES | image_data.RULES | image_network.RULES | fine_tuning.RULES)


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
