"""A sweep: the sweep.json from which it continues, and its jobs, all checked before any starts."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from onward.config.build import build
from onward.config.compose import compose, overlay, parse_options, parse_overrides
from onward.config.request import NAMED_CLASS, Request, path_keys
from onward.config.schema import Section
from onward.config.settings import Settings
from onward.config.stored import refuse_unknown_targets
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import write_json
from onward.engine.run import RUNS, Run
from onward.launch.hardware import check_batch
from onward.launch.tasks import checked, opened
from onward.sweep.space import Grid, OptunaSearch, Point, split_axes, words_of

SWEEPS = RUNS / "sweeps"
RECORD = "sweep.json"
SEARCH_WORD = re.compile(r"[+~]*search([.=]|$)")


@dataclass
class Sweep:
    folder: Path | None
    """None until the jobs' settings have been accepted."""
    words: list[str]
    """The settings that it began with."""
    changes: list[str] = field(default_factory=list)
    """Those that were added when it was continued."""
    points: list[Point] = field(default_factory=list)
    """Of the jobs that have been started. Job n has the folder `n`."""
    finished: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        try:
            return cls(folder, **json.loads((folder / RECORD).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"{folder / RECORD} does not describe a sweep: {error}",
                "Repair it, or move its folder away and start again.",
            ) from None

    def save(self) -> None:
        assert self.folder is not None
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / RECORD, fields)

    def job(self, number: int) -> Run:
        assert self.folder is not None
        return Run(self.folder / str(number))


def find_sweep(request: Request) -> Sweep:
    """The sweep that this command continues, or else a new one."""
    run_dir, ckpt_path = request.paths.get("run_dir"), request.paths.get("ckpt_path")
    words, continues = _typed_words(request), ckpt_path == "last"
    records = Path(run_dir).glob(RECORD) if run_dir else SWEEPS.glob(f"*/{RECORD}")
    for record in sorted(records, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        sweep = Sweep.read(record.parent)
        if continues and _swept(words) <= _swept(sweep.words):
            sweep.changes = _with_changes(sweep, words)
            return sweep
        is_same = set(words) in (set(sweep.words), {*sweep.words, *sweep.changes})
        if is_same and (run_dir or not sweep.finished):
            return sweep
        if run_dir:
            raise UserError(
                f"{run_dir} holds another sweep: {' '.join(sweep.words)}",
                "Continue it with ckpt_path=last and no other values to sweep, or choose another "
                "run_dir.",
            )
    if continues and not _swept(words):
        raise UserError(
            f"There is no sweep to continue in {run_dir or SWEEPS}.",
            "Name its folder with run_dir, or give the values to sweep. A single run needs no -m.",
        )
    if run_dir and any(run.exists() for run in (Run(Path(run_dir)), Run(Path(run_dir, "0")))):
        raise UserError(f"{run_dir} already holds a run.", "Give the sweep another run_dir.")
    return Sweep(None, words)


def _typed_words(request: Request) -> list[str]:
    """With absolute paths, as a sweep may be continued from another folder."""
    paths = {key: path for key, path in request.paths.items() if key != "run_dir"}
    if paths.get("ckpt_path") in ("last", None):
        paths.pop("ckpt_path", None)
    elif paths["ckpt_path"] == "best":
        raise UserError("ckpt_path=best does not say of which job.", "Name the checkpoint's file.")
    for key in (*path_keys(), "ckpt_path"):
        if (path := paths.get(key)) and "://" not in path:
            paths[key] = str(Path(path).absolute())
    places = [f"{key}={path or 'null'}" for key, path in paths.items()]
    program = [f"++program='{request.program.name}'"] if request.program else []
    return [*request.overrides, *places, *program]


def _swept(words: Iterable[str]) -> set[str]:
    overrides = parse_overrides(Request("train").plus(*words).overrides)
    return {override.input_line or "" for override in overrides if override.is_sweep_override()}


def _with_changes(sweep: Sweep, words: list[str]) -> list[str]:
    changes = {_key(word): word for word in sweep.changes}
    changes |= {_key(w): w for w in words if w not in sweep.words or _key(w) in changes}
    if pinned := changes.keys() & map(_key, _swept(sweep.words)):
        raise UserError(
            f"{min(pinned)} is what the sweep in {sweep.folder} varies.",
            "Leave it out, or drop ckpt_path to start a new sweep.",
        )
    return list(changes.values())


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")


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
        tree = compose(replace(blank, verb="sweep", overrides=(*filter(SEARCH_WORD.match, words),)))
        refuse_unknown_targets(tree.values, typed.trusted)
        self.search: Grid | OptunaSearch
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
            targets = filter(NAMED_CLASS.search, words)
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
            # Devices are not counted here: a job could not use CUDA after this process had.
            check_batch(config)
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


def _for_jobs(words: list[str]) -> list[str]:
    return [word for word in words if not SEARCH_WORD.match(word)]
