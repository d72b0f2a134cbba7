"""The checks of `onward doctor`, in their order."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onward.config.settings import Settings
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.diagnose import data_checks, incident, model_checks, preflight, step_checks
from onward.engine.diagnose.bench import AtFirstBatch, Bench
from onward.engine.diagnose.doctor import Checks, Doctor, Finding, error, ok
from onward.engine.diagnose.incident import FIXES
from onward.engine.hardware.world import World
from onward.engine.run import RUNS
from onward.launch import class_checks
from onward.launch.hardware import check_batch, claim_device, resolve_hardware
from onward.launch.tasks import Parts, resolved_task
from onward.launch.trainer import build_trainer, chosen_callbacks
from onward.task import Context


def examine(
    doctor: Doctor, config: Settings, start: dict[str, Any], samples: int, steps: int
) -> None:
    """`start` is empty, or has the `task`, `state_dict` and run `folder` to begin from."""
    parts = _build(doctor, config, start)
    space = partial(preflight.disk_space, module=parts.model, kept=config.checkpoint.least_kept)
    doctor.run({"disk space": space}, Path(config.run_dir or RUNS))
    reading = data_checks.Reading(parts.data, samples)

    def read_data() -> None:
        doctor.run(data_checks.CHECKS, reading)
        doctor.run(parts.task.checks(), parts.data)

    _on_bench(doctor, parts, _bench_checks(parts, reading, steps), read_data)


def replay(doctor: Doctor, config: Settings, kept: dict[str, Any]) -> None:
    def run_again(bench: Bench) -> list[Finding]:
        if verdict := incident.replay(bench.module, kept):
            cause = f"Step {kept['step']} is not finite. {verdict.cause}"
            return [error(cause, FIXES[verdict.stage])]
        return [ok(f"Step {kept['step']} now has a finite loss and finite gradients.")]

    _on_bench(doctor, _build(doctor, config, kept), {"replay": run_again})


def _bench_checks(parts: Parts, reading: data_checks.Reading, steps: int) -> Checks[Bench]:
    names = parts.description.get("classes", [])
    checks: dict[str, Any] = {
        "shapes": step_checks.shapes,
        "value ranges": step_checks.value_ranges,
        "target range": partial(class_checks.target_range, reading=reading, classes=names),
        "loss": _first_loss,
        "gradients": step_checks.gradients,
        "parameters": step_checks.parameters,
        "eval mode": model_checks.eval_mode,
        "overfit": partial(model_checks.overfit, steps=steps, is_right=class_checks.all_right),
        "checkpoint": model_checks.checkpoint,
    }
    if not parts.model.automatic_optimization:
        skipped = [ok("Not checked: the module runs its optimizers itself.")]
        checks |= dict.fromkeys(("loss", "gradients", "parameters", "overfit"), lambda _: skipped)
    return checks


def _first_loss(bench: Bench) -> Iterator[Finding]:
    yield from step_checks.finite_loss(bench)
    yield from class_checks.loss_near_chance(bench)


def _build(doctor: Doctor, config: Settings, start: dict[str, Any]) -> Parts:
    with doctor.checking("environment"):
        config = resolve_hardware(config)
        check_batch(config)
        config = config.on_one_device().updated({"trainer.num_sanity_val_steps": 0})
        device = claim_device(config, World())
    doctor.run({"environment": preflight.environment}, device)
    with doctor.checking("data and model"):
        context = Context(device.type, origin=start.get("folder"), remembered=start.get("task"))
        parts = Parts.of(resolved_task(config, context))
        if start:
            parts.model.load_state_dict(start["state_dict"])
    return parts


def _on_bench(
    doctor: Doctor, parts: Parts, checks: Checks[Bench], first: Callable[[], None] = lambda: None
) -> None:
    """Let a real Trainer set everything up, and run `checks` in place of its first step."""
    at_first_batch, config = AtFirstBatch(partial(doctor.run, checks)), parts.task.config
    with TemporaryDirectory(prefix="onward-") as folder, doctor.checking("setup"):
        own = parts.task.callbacks(parts.data, parts.model)
        callbacks = [*own, *chosen_callbacks(config), at_first_batch]
        writer = DurableWriter()
        writer.infinite_by_design = {name for name, _ in parts.model.named_buffers()}
        trainer = build_trainer(config, World(), callbacks, writer, Path(folder))
        parts.data.trainer = trainer
        first()
        at_first_batch.fit(trainer, parts.model, parts.data)
