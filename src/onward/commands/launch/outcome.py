"""Telling the user, and summary.json, how a launch begins and ends."""

import logging
import os
import shlex
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from onward.commands.launch.plan import Plan
from onward.commands.launch.resuming import surroundings_changed
from onward.commands.report import write_report
from onward.commands.wiring.hardware import announce_hardware, environment
from onward.commands.wiring.parts import Parts
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import Store
from onward.engine.console import duration, figures
from onward.engine.diagnose.incident import NonFinite
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import OnwardError
from onward.engine.hardware.devices import versions
from onward.engine.hardware.world import World
from onward.engine.resume.signals import Stopped

log = logging.getLogger(__name__)


def announce_start(plan: Plan, parts: Parts, changes: list[str]) -> None:
    """Every setting has been accepted by now, so they become the run's own."""
    run, checkpoint = plan.run, plan.checkpoint
    plan.save_settings()
    plan.has_begun = True
    run.report_file.unlink(missing_ok=True)  # it is about to be out of date
    run.update(
        status="running",
        error=None,
        launched=datetime.now(UTC).isoformat(),
        process=f"{os.getpid()} on {socket.gethostname()}",
        global_step=checkpoint.step if checkpoint else 0,
        classes=parts.description.get("classes", []),
        counts=parts.description.get("counts", {}),
        environment=environment(plan.settings) | versions(),
    )
    announce_hardware(plan.settings)
    if checkpoint is None:
        log.info("Run folder: %s", run.folder)
        return
    log.info("Resuming %s from %s, at step %d.", run.folder, checkpoint.path.name, checkpoint.step)
    changed = "; ".join([*changes, *surroundings_changed(plan)])
    if changed:
        log.info("Changed: %s. From here on the run is no longer the same bit for bit.", changed)
    run.note(checkpoint.step, "resume", changed or "resumed")


def announce_finish(
    plan: Plan, parts: Parts, step: int, best: Checkpoint, test_scores: dict[str, float]
) -> None:
    metrics = best.ours["metrics"] | test_scores
    plan.run.update(status="finished", global_step=step, best_step=best.step, metrics=metrics)
    report = write_report(plan.run.folder, parts)
    headline = {name: value for name, value in metrics.items() if name.count("/") <= 1}
    best_of_run = ("ckpt_path=best",)
    commands = [plan.command("eval", *best_of_run)]
    if "classes" in parts.description:
        commands += [
            plan.command("predict", *best_of_run, "input=PICTURES"),
            plan.command("export", *best_of_run, "format=safetensors"),
        ]
    log.info(
        "\nFinished at step %d, after %s. Best checkpoint: step %d.\n  %s\nReport: %s\nNext:\n  %s",
        step,
        duration(time.time() - plan.request.started),
        best.step,
        figures(headline) or "(no validation)",
        report,
        "\n  ".join([*commands, shlex.join(["tensorboard", "--logdir", str(plan.run.folder)])]),
    )


@contextmanager
def recording(plan: Plan) -> Iterator[None]:
    """Leave the status, and the command that continues, when a launch ends early."""
    command = plan.command("train", "ckpt_path=last")
    try:
        yield
    except Stopped as stop:
        if plan.has_begun:  # before that, open_plan speaks
            step = max(Store(plan.run.checkpoints).steps(), default=0)
            log.info(
                "Stopped by %s, saved up to step %d. To continue:\n  %s", stop.reason, step, command
            )
            _close(plan, "stopped", step, stop.reason)
        raise
    except Exception as error:
        log.debug("The traceback:", exc_info=True)
        if plan.has_begun:
            step = max(Store(plan.run.checkpoints).steps(), default=0)
            _close(plan, "failed", step, str(error))
            if isinstance(error, OnwardError) and step:
                error.fix += _way_on(error, step, command)
        raise


@contextmanager
def explained(plan: Plan, team: World) -> Iterator[None]:
    """Explain a rank's failure. Only the first has run.log open, so the others append to it."""
    try:
        with explaining():
            yield
    except Exception:
        if not team.is_rank_zero:
            with suppress(OSError), plan.run.log_file.open("a", errors="backslashreplace") as file:
                file.write(f"The traceback of rank {team.rank}:\n{traceback.format_exc()}")
        raise


def _way_on(error: OnwardError, step: int, command: str) -> str:
    if "ckpt_path=last" in error.fix:
        return ""
    if isinstance(error, NonFinite):  # a resume is exact, so it would fail in the same way
        return f"\nSaved up to step {step}. With the cause removed, continue: {command}"
    return f"\nSaved up to step {step}. To continue: {command}"


def _close(plan: Plan, status: str, step: int, reason: str) -> None:
    with suppress(OSError, OnwardError):  # a full disk must not hide the first error
        plan.run.update(
            status=status, global_step=step, error=reason if status == "failed" else None
        )
        plan.run.note(step, "stop", reason.partition("\n")[0])
        write_report(plan.run.folder, pictures=False)
