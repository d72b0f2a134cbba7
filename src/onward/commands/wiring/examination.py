"""The ladder of `onward doctor`, from the bottom to the top."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onward.commands.config.settings import AUTO, Settings
from onward.commands.config.validation import check, check_engine_settings, whole
from onward.commands.wiring import hardware, watchers
from onward.commands.wiring.engine import chosen_callbacks
from onward.commands.wiring.parts import Context, Parts
from onward.commands.wiring.task import build_parts
from onward.commands.wiring.trainer import build_trainer, check_trainer_keys
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.diagnose import data_checks, incident, model_checks, preflight, step_checks
from onward.engine.diagnose.bench import AtFirstBatch, Bench
from onward.engine.diagnose.doctor import Checks, Doctor, Finding, error, ok
from onward.engine.diagnose.trace import FIXES
from onward.engine.hardware.world import World
from onward.engine.run import RUNS
from onward.launch import class_checks

RULES = watchers.RULES | {"doctor.samples": whole(1), "doctor.steps": whole(10)}


def examine(ladder: Doctor, settings: Settings, start: dict[str, Any]) -> None:
    """`start` is empty, or has the `task`, `state_dict` and run `folder` to begin from."""
    parts = _build(ladder, settings, start)
    folder, kept = Path(settings["run_dir"] or RUNS), watchers.checkpoints_kept(settings)
    ladder.run({"disk space": lambda at: preflight.disk_space(at, parts.model, kept)}, folder)
    reading = data_checks.Reading(parts.data, settings["doctor.samples"])

    def read_data() -> None:
        ladder.run(data_checks.RUNGS, reading)
        if "_target_" not in settings["data"]:
            ladder.run(_picture_rungs(), parts.data)

    _on_bench(ladder, settings, parts, _bench_rungs(settings, parts, reading), read_data)


def replay(ladder: Doctor, settings: Settings, kept: dict[str, Any]) -> None:
    def run_again(bench: Bench) -> list[Finding]:
        if verdict := incident.replay(bench.module, kept):
            return [
                error(f"Step {kept['step']} is not finite. {verdict.cause}", FIXES[verdict.stage])
            ]
        return [ok(f"Step {kept['step']} now has a finite loss and finite gradients.")]

    _on_bench(ladder, settings, _build(ladder, settings, kept), {"replay": run_again})


def _bench_rungs(settings: Settings, parts: Parts, reading: data_checks.Reading) -> Checks[Bench]:
    names, steps = parts.description.get("classes", []), settings["doctor.steps"]
    rungs: dict[str, Any] = {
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
        rungs |= dict.fromkeys(("loss", "gradients", "parameters", "overfit"), lambda _: skipped)
    return rungs


def _first_loss(bench: Bench) -> Iterator[Finding]:
    yield from step_checks.finite_loss(bench)
    yield from class_checks.loss_near_chance(bench)


def _picture_rungs() -> Checks[Any]:
    from onward.tasks.images.checks import audit, transformed_pictures

    return {"transform": transformed_pictures, "audit": audit}


def _build(ladder: Doctor, settings: Settings, start: dict[str, Any]) -> Parts:
    with ladder.checking("settings"):
        check_engine_settings(settings)
        check(settings, RULES)
        check_trainer_keys(settings)
    with ladder.checking("environment"):
        _settle_on_one_device(settings)
        device = hardware.claim_device(settings, World())
    ladder.run({"environment": preflight.environment}, device)
    with ladder.checking("data and model"):
        context = Context(device.type, origin=start.get("folder"), remembered=start.get("task"))
        parts = build_parts(settings, context)
        if start:
            parts.model.load_state_dict(start["state_dict"])
    return parts


def _settle_on_one_device(settings: Settings) -> None:
    """One process stands for all. It gets the micro-batch that each of them would get."""
    hardware.resolve_hardware(settings)
    hardware.check_batch(settings)
    devices, parts = settings["trainer.devices"], settings["trainer.accumulate_grad_batches"]
    settings["trainer"].update(
        accumulate_grad_batches=hardware.world_size(settings) * (1 if parts == AUTO else parts),
        devices=devices[:1] if isinstance(devices, list) else 1,
        num_nodes=1,
        strategy="auto",
        num_sanity_val_steps=0,
    )


def _on_bench(
    ladder: Doctor,
    settings: Settings,
    parts: Parts,
    rungs: Checks[Bench],
    first: Callable[[], None] = lambda: None,
) -> None:
    """Let a real Trainer set everything up, and climb `rungs` in place of its first step."""
    at_first_batch = AtFirstBatch(partial(ladder.run, rungs))
    with TemporaryDirectory(prefix="onward-") as folder, ladder.checking("setup"):
        callbacks = [*parts.callbacks, *chosen_callbacks(settings), at_first_batch]
        writer = DurableWriter()
        writer.infinite_by_design = {name for name, _ in parts.model.named_buffers()}
        trainer = build_trainer(settings, World(), callbacks, writer=writer, folder=Path(folder))
        parts.data.trainer = trainer
        first()
        at_first_batch.fit(trainer, parts.model, parts.data)
