"""Deciding what a `train` command means: a new run, a resume, or a fork."""

import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.commands.changes import keep_resolved, refuse_impossible
from onward.commands.compose import compose, overlay
from onward.commands.request import Request
from onward.commands.settings import Settings
from onward.commands.trust import refuse_unknown_targets
from onward.commands.wiring.validation import check_engine_settings
from onward.engine.diagnose.classics import Explained
from onward.engine.errors import UserError
from onward.engine.files import remove
from onward.engine.run import Run

if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

log = logging.getLogger(__name__)
LOCAL_PATHS = ("data.root", "data.labels", "model.weights", "checkpoint.mirror")
PER_LAUNCH = {"ckpt_path": None, "allow_data_change": False}


@dataclass
class Plan:
    request: Request
    run: Run
    settings: Settings
    checkpoint: "Checkpoint | None" = None
    has_begun: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint is large, so it travels to other ranks as its path."""
        return vars(self) | {"checkpoint": self.checkpoint and self.checkpoint.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from onward.engine.checkpoint.archive import read_checkpoint

        vars(self).update(
            state, checkpoint=state["checkpoint"] and read_checkpoint(state["checkpoint"])
        )

    def hand_over_checkpoint(self) -> Path | None:
        """Let go of the contents, so that their memory is freed once the Trainer has them."""
        checkpoint, self.checkpoint = self.checkpoint, None
        return checkpoint.path if checkpoint else None

    def save_settings(self) -> None:
        self.run.write_settings(self.stored_settings())

    def stored_settings(self) -> dict[str, Any]:
        return self.settings.copy().tree | PER_LAUNCH

    def command(self, verb: str, *settings: str) -> str:
        return self.request.command(verb, f"run_dir={self.run.folder}", *settings)


@contextmanager
def open_plan(request: Request) -> Iterator[Plan]:
    """Find or make the run, and hold its lock and its log until the end."""
    with ExitStack() as held:
        ckpt_path, run_dir = request.paths.get("ckpt_path"), request.paths.get("run_dir")
        if ckpt_path is None:
            yield _begin(held, request, compose(request))
        else:
            yield _continue(held, request, ckpt_path, run_dir)


def _begin(held: ExitStack, request: Request, settings: Settings) -> Plan:
    """A new run. Its settings are saved before the slow imports, so a kill loses no typing."""
    _check(settings)
    plan = _new_plan(held, request, settings)
    plan.save_settings()
    return plan


def _continue(held: ExitStack, request: Request, ckpt_path: str, run_dir: str | None) -> Plan:
    from onward.commands.source import find_source

    source = find_source(held, request, ckpt_path, run_dir)
    if source is None:
        log.info("There is no run to continue, so this one starts from the beginning.")
        return _begin(held, request, compose(request))
    saved = Settings(source.settings)
    settings = overlay(saved, request)
    keep_resolved(settings, saved)
    _check(settings)
    refuse_unknown_targets(settings, request)
    if source.checkpoint:
        refuse_impossible(Settings(source.checkpoint.settings), settings)
    if source.run:
        settings["run_dir"] = str(source.run.folder)
        return Plan(request, source.run, settings, source.checkpoint)
    assert source.checkpoint
    return _fork(held, request, settings, source.checkpoint)


def _fork(held: ExitStack, request: Request, settings: Settings, start: "Checkpoint") -> Plan:
    """A new run that begins as a copy of an old one, as that was at `start`."""
    from onward.commands.source import copy_checkpoints

    old, run_dir = start.run_folder, request.paths.get("run_dir")
    is_old = run_dir and old and Path(run_dir).resolve() == old.resolve()
    settings["run_dir"] = None if is_old else run_dir
    settings["checkpoint.mirror"] = request.paths.get("checkpoint.mirror")
    plan = _new_plan(held, request, settings)
    log.info("Forking a new run from %s; the old run stays as it is.", start.path)
    for file in filter(Path.is_file, old.iterdir() if old else []):
        if file.name not in Run.OWN_FILES:
            shutil.copyfile(file, plan.run.folder / file.name)
    plan.checkpoint = copy_checkpoints(start, plan.run)
    plan.run.update(forked_from=str(start.path))
    plan.save_settings()
    return plan


def _check(settings: Settings) -> None:
    for key in LOCAL_PATHS:
        if isinstance(path := settings.get(key), str) and "://" not in path:
            settings[key] = str(Path(path).absolute())  # a resume may start in another folder
    check_engine_settings(settings)


def _new_plan(held: ExitStack, request: Request, settings: Settings) -> Plan:
    run_dir = settings["run_dir"]
    name = settings["name"] or Path(str(settings.get("data.root") or "digits")).name
    was_there = set(Path(run_dir).iterdir()) if run_dir and Path(run_dir).is_dir() else None
    run = Run(Path(run_dir)) if run_dir else Run.create(str(name))
    if (run.folder / "sweep.json").is_file():
        raise UserError(
            f"{run.folder} holds a sweep.", "Add -m to continue it, or choose another run_dir."
        )
    held.enter_context(run.owned())
    if run.exists():
        raise UserError(
            f"{run.folder} already holds a run.",
            "Add ckpt_path=last to continue it, or choose another run_dir.",
        )
    settings["run_dir"], settings["id"] = str(run.folder), uuid.uuid4().hex
    plan = Plan(request, run, settings)
    held.enter_context(_undone_if_refused(plan, was_there))
    run.update(status="running", global_step=0, launched=datetime.now(UTC).isoformat())
    return plan


@contextmanager
def _undone_if_refused(plan: Plan, was_there: set[Path] | None) -> Iterator[None]:
    """A new run whose settings are refused leaves nothing for `ckpt_path=last` to find."""
    try:
        yield
    except UserError as error:
        if not plan.has_begun:
            # The traceback of a library's error is in run.log.
            kept = {
                *(was_there or ()),
                *([plan.run.log_file] if isinstance(error, Explained) else ()),
            }
            for path in set(plan.run.folder.iterdir()) - kept:
                remove(path)
            if was_there is None and not kept:
                plan.run.folder.rmdir()
        raise
