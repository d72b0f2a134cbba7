"""The checks of `onward doctor` in their order, and those for any cross-entropy loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from onward.building import ModelAndData, builds_late, resolved_task
from onward.config.hardware import check_batch, claim_device, resolve_hardware
from onward.config.settings import Settings
from onward.config.trainer import build_trainer, chosen_callbacks
from onward.engine.checkpoint.renaming import Renaming
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.diagnose import data_checks, incident, model_checks, preflight, step_checks
from onward.engine.diagnose.bench import AtFirstBatch, Bench, LossCall
from onward.engine.diagnose.data_checks import Reading
from onward.engine.diagnose.doctor import Checks, Doctor, Finding, error, ok, warning
from onward.engine.diagnose.incident import fix_for
from onward.engine.diagnose.known_errors import TARGET_FIX
from onward.engine.hardware.world import World
from onward.engine.run import RUNS
from onward.engine.text import some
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

    _on_bench(doctor, parts, start, _bench_checks(parts, reading, steps), read_data)


def replay(doctor: Doctor, config: Settings, kept: dict[str, Any]) -> None:
    def run_again(bench: Bench) -> list[Finding]:
        if verdict := incident.replay(bench.module, kept):
            cause = f"Step {kept['step']} is not finite. {verdict.cause}"
            return [error(cause, fix_for(verdict.stage))]
        return [ok(f"Step {kept['step']} now has a finite loss and finite gradients.")]

    _on_bench(doctor, _build(doctor, config, kept), kept, {"replay": run_again})


def _bench_checks(parts: ModelAndData, reading: data_checks.Reading, steps: int) -> Checks[Bench]:
    names = parts.description.get("classes", [])
    checks: dict[str, Any] = {
        "shapes": step_checks.shapes,
        "value ranges": step_checks.value_ranges,
        "target range": partial(target_range, reading=reading, classes=names),
        "loss": _first_loss,
        "gradients": step_checks.gradients,
        "parameters": step_checks.parameters,
        "eval mode": model_checks.eval_mode,
        "overfit": partial(model_checks.overfit, steps=steps, is_right=all_right),
        "checkpoint": model_checks.checkpoint,
    }
    if not parts.model.automatic_optimization:
        skipped = [ok("Not checked: the module runs its optimizers itself.")]
        checks |= dict.fromkeys(("loss", "gradients", "parameters", "overfit"), lambda _: skipped)
    return checks


def _first_loss(bench: Bench) -> Iterator[Finding]:
    yield from step_checks.finite_loss(bench)
    yield from loss_near_chance(bench)


def _build(doctor: Doctor, config: Settings, start: dict[str, Any]) -> ModelAndData:
    with doctor.checking("environment"):
        config = resolve_hardware(config)
        check_batch(config)
        config = config.on_one_device().updated({"trainer.num_sanity_val_steps": 0})
        device = claim_device(config, World())
    doctor.run({"environment": preflight.environment}, device)
    with doctor.checking("data and model"):
        context = Context(
            device.type, origin=start.get("folder"), checkpoint_metadata=start.get("task")
        )
        parts = ModelAndData.of(resolved_task(config, context))
        if not builds_late(parts.model):
            _load(parts, start)
    return parts


def _load(parts: ModelAndData, start: dict[str, Any]) -> None:
    if stored := start.get("state_dict"):
        weights = Renaming.between(stored, parts.model).weights(stored)
        parts.model.load_state_dict(weights, parts.model.strict_loading)


def _on_bench(
    doctor: Doctor,
    parts: ModelAndData,
    start: dict[str, Any],
    checks: Checks[Bench],
    first: Callable[[], None] = lambda: None,
) -> None:
    """Let a real Trainer set everything up, and run `checks` in place of its first step."""
    at_first_batch, config = AtFirstBatch(partial(doctor.run, checks)), parts.task.config
    with TemporaryDirectory(prefix="onward-") as folder, doctor.checking("setup"):
        own = parts.task.callbacks(parts.data, parts.model)
        callbacks = [*own, *chosen_callbacks(config), at_first_batch]
        writer, late = (
            DurableWriter(),
            partial(_load, parts, start if builds_late(parts.model) else {}),
        )
        writer.infinite_by_design = {name for name, _ in parts.model.named_buffers()}
        trainer = build_trainer(config, World(), callbacks, writer, Path(folder), late)
        parts.data.trainer = trainer
        first()
        at_first_batch.fit(trainer, parts.model, parts.data)


def target_range(bench: Bench, reading: Reading, classes: list[str]) -> Iterator[Finding]:
    """Over every sample that was read, not only over the first batch."""
    if not (call := _classifying(bench.loss_call)):
        return
    outputs = call.output.shape[1]
    targets = dict.fromkeys(call.target.unique().tolist(), "the first batch")
    for place, tensor in tensors_in(bench.batch):
        if tensor.dtype == call.target.dtype and tensor.equal(call.target):
            targets |= reading.whole_numbers[place]
    if wrong := sorted(t for t in targets if not 0 <= t < outputs and t != call.ignored):
        yield error(
            f"The model has {outputs} outputs, so these targets are out of range: "
            f"{some([f'{target} ({targets[target]})' for target in wrong])}.",
            TARGET_FIX,
            [targets[target] for target in wrong],
        )
    if classes and outputs != len(classes):
        cause = f"The model has {outputs} outputs for {len(classes)} classes."
        yield (error if outputs < len(classes) else warning)(cause, TARGET_FIX)
    if len(targets) == 1 and bench.is_supervised:
        yield warning(f"Every target that was read is {min(targets)}.", "Check the labels.")
    yield ok(f"Targets run from {min(targets)} to {max(targets)}, for {outputs} outputs.")


def loss_near_chance(bench: Bench) -> Iterator[Finding]:
    """A lower loss is no fault: the weights may be trained, or the head fitted."""
    if not (call := _classifying(bench.loss_call)):
        return
    logits, count = call.output.float(), call.output.shape[1]
    if call.function == "cross_entropy" and _are_probabilities(logits):
        yield warning(
            "cross_entropy is given probabilities, so softmax is applied twice.",
            "Remove the model's last softmax.",
        )
    if call.function == "nll_loss" and not _are_probabilities(logits.exp()):
        yield error(
            "nll_loss is given something other than log-probabilities.",
            "Use cross_entropy, or end the model with log_softmax.",
        )
    ignored = -100 if call.ignored is None else call.ignored
    loss = cross_entropy(logits, call.target.long(), ignore_index=ignored).item()
    chance = math.log(count)
    facts = f"Its plain cross-entropy is {loss:.3g}; guessing gives ln({count}) = {chance:.3g}."
    if loss > 2 * chance + 1:
        yield warning(
            f"{facts} The model starts out sure of wrong answers.",
            "Normalise the inputs, and start the last layer from small weights.",
        )
    else:
        yield ok(facts + (" The model starts out trained." if loss < chance / 2 else ""))


def all_right(loss_call: LossCall) -> bool:
    """Label smoothing and mixing keep the loss up, but do not make the answers wrong."""
    call = _classifying(loss_call)
    if call is None or len(call.target.unique()) < 2:
        return False
    return bool(((call.output.argmax(1) == call.target) | (call.target == call.ignored)).all())


def _classifying(call: LossCall | None) -> LossCall | None:
    if call is None or call.function not in ("cross_entropy", "nll_loss"):
        return None
    return call if call.output.ndim > 1 and not call.target.is_floating_point() else None


def _are_probabilities(values: Tensor) -> bool:
    sums = values.sum(1)
    return bool((values >= 0).all()) and sums.allclose(torch.ones_like(sums), atol=0.02)
