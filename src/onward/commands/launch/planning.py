"""Deciding what a `train` command means: a new run, a resume, or a fork."""

import logging
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.commands.config.changes import (
    course_changes,
    keep_resolved,
    refuse_impossible,
    reopened,
)
from onward.commands.config.compose import compose, overlay
from onward.commands.config.request import Request
from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.trust import refuse_unknown_targets
from onward.commands.config.validation import check_engine_settings
from onward.commands.launch.new_run import plan_new_run
from onward.commands.launch.plan import Plan
from onward.engine.errors import UserError
from onward.engine.resume.signals import Stopped
from onward.engine.run import RUNS, Run

if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

log = logging.getLogger(__name__)
LOCAL_PATHS = ("data.root", "data.labels", "model.weights", "checkpoint.mirror")


@contextmanager
def open_plan(request: Request) -> Iterator[Plan]:
    """Find or make the run, and hold its lock and its log until the end."""
    plan = None
    with ExitStack() as held:
        try:
            settings = _compose_if_possible(request)
            request = _with_configured_places(request, settings) if settings else request
            plan = _continue(held, request) if request.paths.get("ckpt_path") else None
            plan = plan or _begin(held, request, settings or compose(request))
            yield plan
        except Stopped as stop:
            if not (plan and plan.has_begun):
                _record_early_stop(stop, request, plan)
            raise


def _record_early_stop(stop: Stopped, request: Request, plan: Plan | None) -> None:
    """What was typed may not be saved yet, so the command repeats it."""
    if plan:
        request = request.plus(f"run_dir={plan.run.folder}", "ckpt_path=last")
        if plan.run.summary.get("status") == "running":
            plan.run.update(status="stopped")
    command = shlex.join(["onward", *request.words()])
    log.info("Stopped by %s before training. To continue:\n  %s", stop.reason, command)


def _compose_if_possible(request: Request) -> Settings | None:
    try:
        return compose(request)
    except UserError:
        if not request.paths.get("ckpt_path"):
            raise
        return None  # its keys may be those of the run's own task, and are checked against it


def _with_configured_places(request: Request, settings: Settings) -> Request:
    """`run_dir` and `ckpt_path` count the same from a config file as from the command line."""
    keys = ("ckpt_path",) if _is_debugging(request) else ("ckpt_path", "run_dir")
    places = {key: str(settings[key]) for key in keys if settings[key] is not None}
    for key, place in places.items():
        settings[key] = place
    return replace(request, paths=places | request.paths)


def _begin(held: ExitStack, request: Request, settings: Settings) -> Plan:
    """A new run. Its settings are saved before the slow imports, so a kill loses no typing."""
    _check(settings)
    plan = plan_new_run(held, request, settings)
    plan.save_settings()
    return plan


def _continue(held: ExitStack, request: Request) -> Plan | None:
    from onward.commands.launch.source import find_source

    source = find_source(held, request)
    if source is None:
        log.info("There is no run to continue, so this one starts from the beginning.")
        return None
    saved = Settings(source.settings)
    settings = overlay(reopened(saved), request)
    keep_resolved(settings, saved)
    _check(settings)
    refuse_unknown_targets(settings, request)
    if source.checkpoint:
        refuse_impossible(Settings(source.checkpoint.settings), settings)
        spares_the_run = _is_debugging(request) and _changes_course(saved, settings)
        if source.run is None or spares_the_run:
            return _fork(held, request, settings, source.checkpoint)
    assert source.run
    settings["run_dir"] = str(source.run.folder)
    held.enter_context(_settings_kept_only_if_they_work(source.run, source.settings))
    return Plan(request, source.run, settings, source.checkpoint)


def _fork(held: ExitStack, request: Request, settings: Settings, start: "Checkpoint") -> Plan:
    """A new run that begins as a copy of an old one, as that was at `start`."""
    from onward.commands.launch.source import copy_checkpoints

    old, run_dir = start.run_folder, request.paths.get("run_dir")
    if run_dir is None or (old and Path(run_dir).resolve() == old.resolve()):
        run_dir = str(Run.create("fork", RUNS / "debug").folder) if _is_debugging(request) else None
    settings["run_dir"] = run_dir
    settings["checkpoint.mirror"] = request.paths.get("checkpoint.mirror")
    plan = plan_new_run(held, request, settings)
    log.info("Forking a new run from %s; the old run stays as it is.", start.path)
    # With `saved_step`, a fork that is killed while copying is not taken for a new run.
    plan.run.update(forked_from=str(start.path), saved_step=start.step)
    plan.save_settings()
    for file in filter(Path.is_file, old.iterdir() if old else []):
        if file.name not in Run.OWN_FILES:
            shutil.copyfile(file, plan.run.folder / file.name)
    plan.checkpoint = copy_checkpoints(start, plan.run)
    return plan


def _is_debugging(request: Request) -> bool:
    return any(re.fullmatch(r"\+?debug=(?!null$).+", word) for word in request.overrides)


def _changes_course(saved: Settings, settings: Settings) -> bool:
    return any(settings.get(key) != AUTO for key in course_changes(saved, settings))


def _check(settings: Settings) -> None:
    for key in LOCAL_PATHS:
        if isinstance(path := settings.get(key), str) and "://" not in path:
            settings[key] = str(Path(path).absolute())  # a resume may start in another folder
    if "://" in str(settings["run_dir"]):
        raise UserError(
            f"run_dir={settings['run_dir']} is a URL, and a run needs a local or shared folder.",
            "Give the URL as checkpoint.mirror.",
        )
    check_engine_settings(settings)


@contextmanager
def _settings_kept_only_if_they_work(run: Run, before: dict[str, Any]) -> Iterator[None]:
    """Or a typing mistake that shows only in training would fail every later resume too."""
    saved_step = run.summary.get("saved_step")
    try:
        yield
    except UserError:
        if run.summary.get("saved_step") == saved_step and run.read_settings() != before:
            run.write_settings(before)
        raise
