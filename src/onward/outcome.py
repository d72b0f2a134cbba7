"""Telling the user, and summary.json, how a launch begins and ends."""

import json
import logging
import shlex
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from onward.building import ModelAndData
from onward.config.checking import task_class
from onward.config.hardware import announce_hardware, environment
from onward.config.request import Request, path_keys
from onward.config.run_paths import PLACES
from onward.config.run_plan import RunPlan
from onward.engine.budget import as_words
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.console import silenced
from onward.engine.diagnose.known_errors import explaining
from onward.engine.errors import OnwardError
from onward.engine.hardware.devices import versions
from onward.engine.hardware.world import World
from onward.engine.intervals import in_words, intervals_of
from onward.engine.open_run import record_early_end, record_start
from onward.engine.resume.signals import Stopped
from onward.engine.secrets import masked_word, redact
from onward.engine.text import duration, figures
from onward.report import write_report
from onward.task import Context, Task

log = logging.getLogger(__name__)
NOT_REPEATED = (
    *(*PLACES, "id", "allow_data_change", "checkpoint.mirror"),
    *("model.weights", "model.pretrained", "model.carry_over"),
)
"""They belong to one run, or say where its first weights came from."""


def announce_start(plan: RunPlan, description: dict[str, Any], changes: list[str]) -> None:
    run, checkpoint = plan.run, plan.checkpoint
    now = environment(plan.config) | versions()
    run.write_settings(plan.stored_settings())
    plan.has_begun = True
    run.report_file.unlink(missing_ok=True)  # it is about to be out of date
    announce_hardware(plan.config)
    if checkpoint is None:
        run.update(typed=list(map(masked_word, _worth_repeating(plan.request))))
    run.update(
        standard_errors={},
        advice="",
        verdict=[],
        classes=description.get("classes", []),
        counts=description.get("counts", {}),
        effective_counts=description.get("effective_counts", {}),
    )
    # The rest of the environment is settings, and among the changes already.
    record_start(run, checkpoint, now, [*versions(), "device", "precision"], changes)


def announce_finish(
    plan: RunPlan, parts: ModelAndData, step: int, best: Checkpoint, test_scores: dict[str, float]
) -> None:
    conclusion = parts.task.conclude(parts.data, parts.model, best.ours["metrics"] | test_scores)
    metrics, monitor = conclusion.metrics, plan.config.checkpoint.monitor
    headline = {name: v for name, v in metrics.items() if name.count("/") <= 1 or name == monitor}
    extras = conclusion.facts | parts.task.summarize(parts.data, parts.model, best.step, metrics)
    plan.run.update(
        status="finished", global_step=step, best_step=best.step, metrics=metrics, **extras
    )
    if plan.is_fold:
        log.info("This fold: %s", figures(headline))
        write_report(plan.run, plan.request, parts, whole=False)
        return
    lines = [figures(headline) or "(no validation)"]
    lines += in_words(intervals_of(plan.run.summary, plan.stored_settings()))
    lines += [*conclusion.lines, *_on_time(plan, extras.get("advice", ""))]
    log.info(
        "\nFinished at step %d, after %s. Best checkpoint: step %d.\n  %s",
        *(step, duration(time.time() - plan.request.started), best.step, "\n  ".join(lines)),
    )
    report = write_report(plan.run, plan.request, parts)  # its heat maps take a while
    commands = [plan.command("eval", "ckpt_path=best")]
    if plan.config.model.predictor and "architecture" in parts.description:
        if type(parts.task).review is not Task.review:
            commands.append(plan.command("review"))
        commands.append(plan.command("predict", "ckpt_path=best", "input=FILES"))
        commands.append(plan.command("export", "ckpt_path=best", "format=safetensors"))
    commands.append(shlex.join(["tensorboard", "--logdir", str(plan.run.folder)]))
    log.info("Report: %s\nNext:\n  %s", report, "\n  ".join(commands))


def _on_time(plan: RunPlan, advice: str) -> list[str]:
    chosen = plan.config.budget and (plan.run.summary.get("search") or {}).get("chosen")
    still_holds = chosen and set(chosen) <= set(as_words(plan.config.to_tree().flat()))
    again = f"For the same bits, type in place of budget=: {shlex.join(chosen or ())}"
    return [line for line in (again if still_holds else "", advice) if line]


def say_nothing_to_do(plan: RunPlan) -> None:
    assert plan.checkpoint is not None
    saved = plan.run.read_settings() or plan.checkpoint.settings
    mirror = plan.stored_settings()["checkpoint"]["mirror"]
    if saved["checkpoint"]["mirror"] != mirror:
        plan.run.write_settings(saved | {"checkpoint": saved["checkpoint"] | {"mirror": mirror}})
    step, resume_hint = plan.checkpoint.step, plan.extend_run_hint()
    if changes := _data_changes(plan):
        log.warning(
            "%s is finished, but its data has changed since:%s\nTo retrain:\n  %s",
            *(plan.run.folder, changes, _retraining_command(plan)),
        )
    else:
        log.info(
            "%s is finished, at step %d: nothing to do. %s", plan.run.folder, step, resume_hint
        )


@contextmanager
def recording(plan: RunPlan) -> Iterator[None]:
    """Leave the status, and the command that continues, when a launch ends early."""
    command = plan.command("train", "ckpt_path=last")
    try:
        yield
    except (Stopped, Exception) as error:
        if not isinstance(error, Stopped):
            log.debug("The traceback:", exc_info=True)
        if plan.has_begun:  # before that, open_plan speaks
            record_early_end(plan.run, error, command)
            with suppress(OSError, OnwardError):  # a full disk must not hide the first error
                write_report(plan.run, plan.request, whole=False)
        raise


@contextmanager
def explained(plan: RunPlan, world: World) -> Iterator[None]:
    """Explain a rank's failure. Only the first has run.log open, so the others append to it."""
    try:
        with explaining():
            yield
    except Exception:
        if not world.is_rank_zero:
            with suppress(OSError), plan.run.log_file.open("a", errors="backslashreplace") as file:
                file.write(f"The traceback of rank {world.rank}:\n{redact(traceback.format_exc())}")
        raise


def _worth_repeating(request: Request) -> list[str]:
    """What was typed for a run, but for paths, which its settings have in full."""
    return list(request.split([*NOT_REPEATED, "teacher", *_data_paths()])[1].overrides)


def _data_changes(plan: RunPlan) -> str:
    assert plan.checkpoint is not None
    context = Context(origin=plan.run.folder, checkpoint_metadata=plan.checkpoint.task)
    try:
        with silenced():  # the run has said it all before
            return task_class(plan.config.to_tree())(plan.config, context).data_changes()
    except OnwardError as error:
        log.warning("Whether the data has changed cannot be told. %s", error.cause)
        return ""


def _retraining_command(plan: RunPlan) -> str:
    """A new run from this one's weights, with what was typed for it then and now."""
    tree = plan.config.to_tree()
    data = {key: tree[key] for key in _data_paths() if tree.get(key)}
    paths: dict[str, str | None] = {k: v for k, v in data.items() if isinstance(v, str)}
    several = [f"{key}={_in_hydras_words(data[key])}" for key in data if key not in paths]
    words = [*plan.run.summary.get("typed", []), *_worth_repeating(plan.request), *several]
    paths["model.weights"] = str(plan.run.folder)
    paths |= {"teacher": plan.config.teacher} if plan.config.teacher else {}
    request = replace(
        plan.request, overrides=tuple(dict.fromkeys(words)), paths=paths, swept=frozenset()
    )
    return shlex.join(["onward", *request.masked_words()])


def _data_paths() -> list[str]:
    return sorted(key for key in path_keys() if key.startswith("data."))


def _in_hydras_words(value: Any) -> str:
    """Its grammar is JSON's, but takes no quotes around a key."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydras_words(v)}" for key, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
