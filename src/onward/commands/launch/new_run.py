"""Claiming a folder for a new run, and giving it back if the run is refused."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.launch.plan import Plan
from onward.engine.diagnose.known_errors import Explained
from onward.engine.errors import UserError
from onward.engine.files import remove
from onward.engine.run import Run


def plan_new_run(held: ExitStack, request: Request, settings: Settings) -> Plan:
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
    """A new run that fails before it begins leaves nothing for `ckpt_path=last` to find."""
    try:
        yield
    except Exception as error:
        if not plan.has_begun:
            kept = set(was_there or ())
            if isinstance(error, Explained):
                kept.add(plan.run.log_file)  # it has the traceback
            for path in set(plan.run.folder.iterdir()) - kept:
                remove(path)
            if was_there is None and not kept:
                plan.run.folder.rmdir()
        raise
