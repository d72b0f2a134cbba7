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
from onward.engine.diagnose import data_rungs, incident, machine_rungs, model_rungs, step_rungs
from onward.engine.diagnose.bench import AtFirstBatch, Bench
from onward.engine.diagnose.findings import Finding
from onward.engine.diagnose.ladder import Ladder, Rungs, error, ok
from onward.engine.diagnose.trace import FIXES
from onward.engine.hardware.team import Team
from onward.engine.run import RUNS
from onward.tasks import class_rungs

RULES = watchers.RULES | {"doctor.samples": whole(1), "doctor.steps": whole(10)}


def examine(ladder: Ladder, settings: Settings, start: dict[str, Any]) -> None:
    """`start` is empty, or has the `task`, `state_dict` and run `folder` to begin from."""
    parts = _build(ladder, settings, start)
    folder, kept = Path(settings["run_dir"] or RUNS), watchers.checkpoints_kept(settings)
    ladder.climb({"disk space": lambda at: machine_rungs.disk_space(at, parts.model, kept)}, folder)
    reading = data_rungs.Reading(parts.data, settings["doctor.samples"])

    def read_data() -> None:
        ladder.climb(data_rungs.RUNGS, reading)
        if "_target_" not in settings["data"]:
            ladder.climb(_picture_rungs(), parts.data)

    _on_bench(ladder, settings, parts, _bench_rungs(settings, parts, reading), read_data)


def replay(ladder: Ladder, settings: Settings, kept: dict[str, Any]) -> None:
    def run_again(bench: Bench) -> list[Finding]:
        if verdict := incident.replay(bench.module, kept):
            return [
                error(f"Step {kept['step']} is not finite. {verdict.cause}", FIXES[verdict.stage])
            ]
        return [ok(f"Step {kept['step']} now has a finite loss and finite gradients.")]

    _on_bench(ladder, settings, _build(ladder, settings, kept), {"replay": run_again})


def _bench_rungs(settings: Settings, parts: Parts, reading: data_rungs.Reading) -> Rungs[Bench]:
    names, steps = parts.description.get("classes", []), settings["doctor.steps"]
    rungs: dict[str, Any] = {
        "shapes": step_rungs.shapes,
        "value ranges": step_rungs.value_ranges,
        "target range": partial(class_rungs.target_range, reading=reading, classes=names),
        "loss": _first_loss,
        "gradients": step_rungs.gradients,
        "parameters": step_rungs.parameters,
        "eval mode": model_rungs.eval_mode,
        "overfit": partial(model_rungs.overfit, steps=steps, is_right=class_rungs.all_right),
        "checkpoint": model_rungs.checkpoint,
    }
    if not parts.model.automatic_optimization:
        skipped = [ok("Not checked: the module runs its optimizers itself.")]
        rungs |= dict.fromkeys(("loss", "gradients", "parameters", "overfit"), lambda _: skipped)
    return rungs


def _first_loss(bench: Bench) -> Iterator[Finding]:
    yield from step_rungs.finite_loss(bench)
    yield from class_rungs.loss_near_chance(bench)


def _picture_rungs() -> Rungs[Any]:
    from onward.tasks.images.data.audit import audit
    from onward.tasks.images.diagnose.pictures import transformed_pictures

    return {"transform": transformed_pictures, "audit": audit}


def _build(ladder: Ladder, settings: Settings, start: dict[str, Any]) -> Parts:
    with ladder.rung("settings"):
        check_engine_settings(settings)
        check(settings, RULES)
        check_trainer_keys(settings)
    with ladder.rung("environment"):
        _settle_on_one_device(settings)
        device = hardware.claim_device(settings, Team())
    ladder.climb({"environment": machine_rungs.environment}, device)
    with ladder.rung("data and model"):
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
    ladder: Ladder,
    settings: Settings,
    parts: Parts,
    rungs: Rungs[Bench],
    first: Callable[[], None] = lambda: None,
) -> None:
    """Let a real Trainer set everything up, and climb `rungs` in place of its first step."""
    at_first_batch = AtFirstBatch(partial(ladder.climb, rungs))
    with TemporaryDirectory(prefix="onward-") as folder, ladder.rung("setup"):
        callbacks = [*parts.callbacks, *chosen_callbacks(settings), at_first_batch]
        writer = DurableWriter()
        writer.infinite_by_design = {name for name, _ in parts.model.named_buffers()}
        trainer = build_trainer(settings, Team(), callbacks, writer=writer, folder=Path(folder))
        parts.data.trainer = trainer
        first()
        at_first_batch.fit(trainer, parts.model, parts.data)
