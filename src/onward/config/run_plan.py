"""Deciding what a `train` command means: a new run, a resume, or a fork."""

import logging
import re
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.config import stored
from onward.config.compose import (
    compose,
    configured_runs,
    note_secret_sources,
    overlay,
)
from onward.config.inheritance import keep_inherited
from onward.config.request import Request, path_keys
from onward.config.schema import AUTO, PATH
from onward.config.secrets import note_stored_secrets, require_secrets
from onward.config.settings import Settings
from onward.config.tree import Tree, map_text
from onward.engine.errors import Explained, OnwardError, UserError
from onward.engine.files import remove
from onward.engine.outputs import writing_output
from onward.engine.resume.signals import Stopped
from onward.engine.run import RUNS, Run
from onward.engine.secrets import is_masked, known, masked

log = logging.getLogger(__name__)
if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

PER_LAUNCH = {"ckpt_path": None, "allow_data_change": False}


@dataclass
class RunPlan:
    """What the first rank has decided, and hands to the others."""

    request: Request
    run: Run
    config: Settings
    checkpoint: "Checkpoint | None" = None
    before: Settings | None = None
    """The checkpoint's settings."""
    has_begun: bool = False
    is_fold: bool = False
    """It is a part of a cross-validation."""

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint is large, so it travels to other ranks as its path."""
        return vars(self) | {"checkpoint": self.checkpoint and self.checkpoint.path, "known": known}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from onward.engine.checkpoint.archive import read_checkpoint

        vars(known).update(vars(state.pop("known")))
        path = state["checkpoint"]
        vars(self).update(state, checkpoint=path and read_checkpoint(path))

    def stored_settings(self) -> dict[str, Any]:
        return masked(self.config.to_dict()) | PER_LAUNCH

    def command(self, verb: str, *settings: str) -> str:
        return self.request.command(verb, f"run_dir={self.run.folder}", *settings)

    def extend_run_hint(self) -> str | None:
        """If the checkpoint is the end of the run, the setting that would prolong it."""
        if self.checkpoint is None or self.before is None:
            return None
        saved, trainer = self.checkpoint.ours, self.config.trainer
        if (
            saved["finished"]
            and saved["should_stop"]
            and self.before.callbacks == self.config.callbacks
        ):
            return "It stopped early; raise callbacks.early_stopping.patience to train on."
        if (end := self.config.end_step) and end <= self.checkpoint.step:
            return "To train on, add end_step=null."
        limits = {
            "max_steps": (trainer.max_steps, self.checkpoint.step),
            "max_epochs": (trainer.max_epochs, saved["position"]["epoch"]),
        }
        for key, (limit, done) in limits.items():
            # A callback may add to the length that was asked for, as stochastic averaging does.
            is_over = saved["finished"] or limit != getattr(self.before.trainer, key)
            if is_over and isinstance(limit, int) and 0 < limit <= done:
                return f"To train on, raise trainer.{key} above {done}."
        return None

    def is_closed(self) -> bool:
        """Trained to its end, and scored and reported too."""
        is_reported = self.run.summary.get("status") == "finished" and self.run.report_file.exists()
        return is_reported and self.extend_run_hint() is not None


@contextmanager
def open_plan(request: Request) -> Iterator[RunPlan]:
    """Find or make the run, and hold its lock and its log until the end."""
    plan = None
    with ExitStack() as held:
        try:
            tree = compose_if_possible(request)
            if tree:
                request = with_configured_places(request, tree)
            plan = _continue(held, request, tree) if request.paths.get("ckpt_path") else None
            if plan is None:
                tree = _for_storing(tree or compose(request), request)
                plan = _new_run(held, request, Settings.parse(tree))
                from onward.config.checking import (  # slow to import
                    checked,
                    for_new_run,
                    task_class,
                )

                tree = plan.config.to_tree()
                config = checked(_for_storing(tree, request, task_class(tree).Config), request)
                plan.config = for_new_run(config, request).in_folder(plan.run.folder)
            yield plan
        except Stopped as stop:
            if not (plan and plan.has_begun):
                _record_early_stop(stop, request, plan)
            raise


def _record_early_stop(stop: Stopped, request: Request, plan: RunPlan | None) -> None:
    """What was typed may not be saved yet, so the command repeats it."""
    if plan:
        request = request.plus(f"run_dir={plan.run.folder}", "ckpt_path=last")
        if plan.run.summary.get("status") == "running":
            plan.run.update(status="stopped")
    command = shlex.join(["onward", *request.masked_words()])
    log.info("Stopped by %s before training. To continue:\n  %s", stop.reason, command)


def compose_if_possible(request: Request) -> Tree | None:
    try:
        return compose(request)
    except UserError:
        if not request.paths.get("ckpt_path"):
            raise
        return None  # its keys may be those of the run's own task, and are checked against it


def with_configured_places(request: Request, tree: Tree) -> Request:
    """`run_dir` and `ckpt_path` count the same from a config file as from the command line."""
    places = {key: str(tree[key]) for key in ("ckpt_path", "run_dir") if tree.get(key) is not None}
    tree.values |= places
    if "://" in places.get("run_dir", ""):
        raise UserError(
            f"run_dir={places['run_dir']} is a URL, and a run needs a local or shared folder.",
            "Give the URL as checkpoint.mirror.",
        )
    if _is_debugging(request):  # a preset's folder is only for a new run
        places.pop("run_dir", None)
    elif len(places) == 2 and (runs := configured_runs(request)) is not None:
        # So is one that is named by the time: `last` and `best` mean the newest of its kind.
        if places["ckpt_path"] not in ("last", "best"):
            del places["run_dir"]
        elif runs:
            places["run_dir"] = str(runs[-1].folder)
    return replace(request, paths=places | request.paths)


def _for_storing(tree: Tree, request: Request, schema: type[Settings] = Settings) -> Tree:
    """With the program's name, and with absolute paths: a resume may start in another folder."""
    tree = stored.with_defaults(tree.values, schema)
    if tree["program"] and not request.program:
        raise UserError(
            f"The run's program is {tree['program']}, not src/train.py.",
            f"Add --program {tree['program']}, or program=null to go on with src/train.py.",
        )
    tree["program"] = request.program and request.program.name
    note_secret_sources(tree, request)
    for key in {*path_keys(), *schema.marked(PATH)}:
        if key in tree:
            tree[key] = map_text(tree[key], lambda p: p if "://" in p else str(Path(p).absolute()))
    return tree


def _new_run(held: ExitStack, request: Request, config: Settings, **summary: Any) -> RunPlan:
    """Claim a folder and save the settings, so that a kill loses nothing that was typed."""
    folder = Path(config.run_dir) if config.run_dir else None
    was_there = set(folder.iterdir()) if folder and folder.is_dir() else None
    run = Run(folder) if folder else Run.create(config.run_name)
    if (run.folder / "sweep.json").is_file():
        raise UserError(
            f"{run.folder} holds a sweep.", "Add -m to continue it, or choose another run_dir."
        )
    run.require_no_users_files()
    owning = held.enter_context(ExitStack())
    owning.enter_context(run.owned())
    if run.exists():
        raise UserError(
            f"{run.folder} already holds a run.",
            "Add ckpt_path=last to continue it, or choose another run_dir.",
        )
    config = config.updated({"run_dir": str(run.folder), "id": uuid.uuid4().hex})
    plan = RunPlan(request, run, config.in_folder(run.folder))
    held.enter_context(_undone_if_refused(plan, was_there, owning))
    summary |= {"launched": datetime.now(UTC).isoformat(), "command": request.masked_words()}
    run.update(status="running", global_step=0, **summary)
    run.write_settings(plan.stored_settings())
    return plan


@contextmanager
def _undone_if_refused(
    plan: RunPlan, was_there: set[Path] | None, owning: ExitStack
) -> Iterator[None]:
    """A new run that fails before it begins leaves nothing for `ckpt_path=last` to find."""
    try:
        yield
    except Exception as error:
        if not plan.has_begun:
            run = plan.run
            made = {run.folder / name for name in Run.NAMES} - set(was_there or ())
            is_failure = isinstance(error, OnwardError) and not isinstance(error, UserError)
            if isinstance(error, Explained) or (is_failure and error.__cause__):
                made.discard(run.log_file)  # it has the traceback
            still_open = made & {run.log_file, run.lock_file}
            with suppress(OSError):  # which must not hide the refusal
                for path in made - still_open:
                    remove(path)
                owning.close()  # NFS and FUSE keep a deleted file while it is open
                for path in still_open:
                    remove(path)
                if was_there is None:
                    run.folder.rmdir()
        raise


def _continue(held: ExitStack, request: Request, composed: Tree | None) -> RunPlan | None:
    from onward.config.resume_point import drop_stored_secrets, find_resume_point

    point = find_resume_point(held, request)
    if point is None:
        log.info("There is no run to continue, so this one starts from the beginning.")
        return None
    from onward.config.checking import checked, for_new_run, opened, task_class

    note_stored_secrets(point.settings, request, point.run)
    saved = opened(point.settings, request)
    if point.run and not saved["secrets_from"]:  # then its first command says where they are
        for first in _first_request(point.run):
            with suppress(UserError):
                note_secret_sources(saved, replace(first, config_dirs=request.config_dirs))
    schema = task_class(saved).Config
    tree = _for_storing(overlay(stored.reopened(saved), request), request, schema)
    require_secrets(tree, training=True)
    keep_inherited(tree, saved, schema, request)
    stored.keep_resolved(tree, saved, schema)
    stored.refuse_unknown_targets(tree.values, request.trusted)
    before = None
    if point.checkpoint:
        before = schema.parse(stored.with_defaults(point.checkpoint.settings, schema))
        stored.refuse_fixed_changes(before.to_tree(), tree, schema)
    config = checked(tree, request, saved)
    if point.run and not point.checkpoint and "counts" not in point.run.summary:
        config = for_new_run(config, request, *_first_request(point.run))  # it had not begun
    changed = [key for key in stored.course_changes(saved, tree, schema) if tree.get(key) != AUTO]
    if point.checkpoint and (point.run is None or (_is_debugging(request) and changed)):
        if composed and composed.get("run_dir") and not _is_debugging(request):
            request = replace(request, paths={"run_dir": composed["run_dir"]} | request.paths)
        plan = _fork(held, request, config, point.checkpoint)
    else:
        assert point.run
        held.enter_context(_settings_kept_only_if_they_work(point.run, point.settings))
        config = config.updated({"run_dir": str(point.run.folder)}).in_folder(point.run.folder)
        plan = RunPlan(request, point.run, config, point.checkpoint)
    if plan.checkpoint and masked(plan.checkpoint.settings) != plan.checkpoint.settings:
        plan.checkpoint = drop_stored_secrets(plan.run, plan.checkpoint)
    plan.before = before and before.in_folder(plan.run.folder)
    if (cwd := saved.get("run_paths.cwd")) and not Path(cwd).is_dir():
        log.info("%s is gone, so the settings that named it now name %s.", cwd, Path.cwd())
    return plan


def _first_request(run: Run) -> list[Request]:
    with suppress(UserError, KeyError):
        return [Request.parse([word for word in run.summary["command"] if not is_masked(word)])]
    return []


def _fork(held: ExitStack, request: Request, config: Settings, start: "Checkpoint") -> RunPlan:
    """A new run that begins as a copy of an old one, as that was at `start`."""
    from onward.engine.checkpoint.store import Store

    old, run_dir = start.run_folder, request.paths.get("run_dir")
    if run_dir is None or (old and Path(run_dir).resolve() == old.resolve()):
        run_dir = str(Run.create("fork", RUNS / "debug").folder) if _is_debugging(request) else None
    mirror = request.paths.get("checkpoint.mirror") and config.checkpoint.mirror
    config = config.updated({"run_dir": run_dir, "checkpoint.mirror": mirror})
    # With `saved_step`, a fork that is killed while copying is not taken for a new run.
    plan = _new_run(held, request, config, forked_from=str(start.path), saved_step=start.step)
    log.info("Forking a new run from %s; the old run stays as it is.", start.path)
    for file in filter(Path.is_file, old.iterdir() if old else []):
        if file.name not in Run.OWN_FILES:
            with writing_output(plan.run.folder / file.name) as temporary:
                shutil.copyfile(file, temporary)
    plan.checkpoint = Store(plan.run.checkpoints).adopt(start)
    return plan


def _is_debugging(request: Request) -> bool:
    return any(re.fullmatch(r"\+?debug=(?!null$).+", word) for word in request.overrides)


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
