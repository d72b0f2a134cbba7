"""The last checks: eval mode, overfitting one batch, and a checkpoint's round trip."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from onward.engine.checkpoint.archive import read_archive
from onward.engine.checkpoint.format import training_weights
from onward.engine.console import track
from onward.engine.diagnose.bench import Bench, LossCall, LossSpy, floats_in, layer_names, run_step
from onward.engine.diagnose.doctor import Finding, error, ok, warning
from onward.engine.diagnose.step_checks import own_optimizer, update
from onward.engine.resume.optimizer_state import parameters_in
from onward.engine.resume.seeding import seed_all
from onward.engine.text import some
from onward.engine.torch_internals import is_view

SMALL_BATCH = 8
LEAST_STEPS = 5  # a model that starts out right must also stay right
FITTED = 0.1  # of the first loss
DIVERGED = 10  # times the first loss
TRIAL_RATE = 3e-3


def eval_mode(bench: Bench) -> Iterator[Finding]:
    batch = bench.fetch("val", SMALL_BATCH)
    if batch is None or not is_overridden("validation_step", bench.module):
        yield ok("There is no validation to check.")
        return
    with bench.undoing() as before:
        first, second = (_validate(bench, batch, seed) for seed in range(2))
        changed = bench.changed_since(before)
    if changed:
        yield error(
            f"Validating changes {some(changed)}, so the model learns from the validation data.",
            "Do not call train() or an optimizer there; update buffers only if self.training.",
        )
    for (layer, one), (_, other) in zip(first, second, strict=False):
        if one.requires_grad:
            yield error(
                f"Validating records gradients in {layer}.",
                "Remove enable_grad() or set_grad_enabled(True) from the validation path.",
            )
        if one.shape != other.shape or not one.allclose(other, 1e-3, 1e-5, equal_nan=True):
            yield error(
                f"The same batch gives two different results in eval mode, from {layer} on.",
                "Make randomness depend on the mode, as in dropout(x, training=self.training).",
            )
    yield ok("Validating twice gives the same result, with no gradients and no change.")


class Attempt(NamedTuple):
    losses: list[float]
    fitted: bool

    def __str__(self) -> str:
        first, last = self.losses[0], self.losses[-1]
        return f"the loss went from {first:.3g} to {last:.3g} in {len(self.losses)} steps"


def overfit(bench: Bench, steps: int, is_right: Callable[[LossCall], bool]) -> Iterator[Finding]:
    """With the run's own optimizer. If that fails, plain Adam shows which is at fault."""
    batch = bench.fetch("train", SMALL_BATCH)
    own = _fit(bench, own_optimizer(bench), batch, steps, is_right)
    if own.fitted:
        yield ok(f"One small batch is fitted: {own}.")
        return
    if math.isfinite(own.losses[-1]) and not bench.is_supervised and _has_moving_target(bench):
        yield ok(f"Not judged: each step moves the loss's own target, as with a queue; {own}.")
        return
    # A contrastive or variational loss has a floor, and may start out near it.
    fault = (
        error
        if bench.is_supervised or not own.losses[-1] < DIVERGED * abs(own.losses[0])
        else warning
    )
    trainable = [parameter for parameter in bench.module.parameters() if parameter.requires_grad]
    eps = 1e-4 if any(p.dtype == torch.float16 for p in trainable) else 1e-8  # which would be 0
    trial = _fit(bench, torch.optim.Adam(trainable, TRIAL_RATE, eps=eps), batch, steps, is_right)
    cause = f"One small batch is not fitted: {own}. With Adam at {TRIAL_RATE:g}, {trial}."
    if not own.losses[-1] <= own.losses[0] and trial.losses[-1] < trial.losses[0]:
        yield fault(cause, "Lower optimizer.lr, tenfold at a time.")
    elif (trial.fitted or _fall(trial) > 0.8) and _fall(own) > 0.25:
        yield ok(f"One small batch is being fitted, if slowly: {own}.")
    elif trial.fitted:
        yield (warning if _fall(own) > 0.01 else fault)(cause, "Try another optimizer.lr.")
    else:
        yield (warning if max(_fall(own), _fall(trial)) > 0.5 else fault)(
            cause,
            "Check that the output depends on the input, that each target belongs to its sample, "
            "and that no last activation keeps the output from reaching the targets."
            + " If this loss cannot reach zero, nothing may be wrong."
            * (not bench.is_supervised),
        )


def checkpoint(bench: Bench) -> Iterator[Finding]:
    module, trainer = bench.module, bench.trainer
    if not set(parameters_in(*trainer.optimizers)) <= set(module.parameters()):
        yield error(
            "The optimizer trains parameters that are not the module's, so they are never saved.",
            "Keep layers in an nn.ModuleList or nn.ModuleDict, not in a plain list or dict.",
        )
    before = _unsaved(module)
    if module.automatic_optimization:
        update(bench, own_optimizer(bench))
    now = _unsaved(module)
    if lost := [name for name in before if name in now and not before[name].equal(now[name])]:
        yield warning(
            f"Training changes {some(lost)}, which no checkpoint holds.",
            "If later steps depend on it, make it a buffer with register_buffer.",
        )
    path = Path(trainer.default_root_dir) / "trial.ckpt"
    trainer.save_checkpoint(path, weights_only=False)
    contents, weights = read_archive(path), bench.copy_of_state()
    for parameter in module.parameters():
        parameter.detach().fill_(math.nan)
    module.on_load_checkpoint(contents)
    module.load_state_dict(training_weights(contents))
    trainer.strategy.load_optimizer_state_dict(contents)
    if different := bench.changed_since(weights):
        yield error(
            f"After saving and loading, these are not what they were: {some(different)}.",
            "Check state_dict, load_state_dict, on_save_checkpoint and on_load_checkpoint.",
        )
    yield ok(f"A checkpoint of {path.stat().st_size / 1e6:.2f} MB loads back to the same weights.")


def _validate(bench: Bench, batch: Any, seed: int) -> list[tuple[str, Tensor]]:
    """A sample of what each layer puts out, in the order in which they run."""
    module, outputs = bench.module, []
    names, modes = layer_names(module), [(layer, layer.training) for layer in module.modules()]

    def note(name: str, output: Any) -> None:
        for _, tensor in floats_in(output):
            part = tensor.detach().flatten()[:: 1 + tensor.numel() // 1000].float().clone()
            is_recorded = tensor.grad_fn is not None and not is_view(tensor)
            outputs.append((name, part.requires_grad_(is_recorded)))

    module.on_validation_model_eval()
    seed_all("validate", seed)
    with ExitStack() as hooks, torch.no_grad(), LossSpy() as spy:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda m, _, out: note(names[m], out)))
        note("validation_step", [run_step(module, "validation_step", batch), spy.call])
    for layer, training in modes:
        layer.training = training
    return outputs


def _fit(
    bench: Bench, optimizer: Optimizer, batch: Any, steps: int, is_right: Callable[[LossCall], bool]
) -> Attempt:
    attempt = Attempt([], fitted=False)
    with bench.undoing():
        for step in track(range(1, steps + 1), "Overfitting one batch", unit="steps"):
            with LossSpy() as spy:
                attempt.losses.append(update(bench, optimizer, batch))
            if not math.isfinite(attempt.losses[-1]):
                break
            right = spy.call is not None and is_right(spy.call)
            if step >= LEAST_STEPS and (right or _fall(attempt) >= 1 - FITTED):
                return Attempt(attempt.losses, fitted=True)
    return attempt


def _has_moving_target(bench: Bench) -> bool:
    """Whether the loss on one batch changes although no optimizer steps."""
    with bench.undoing():
        first, *_, last = (float(bench.loss().detach()) for _ in range(LEAST_STEPS))  # type: ignore[union-attr]
    return not math.isclose(first, last, rel_tol=1e-4)


def _fall(attempt: Attempt) -> float:
    """The share of the first loss that is gone."""
    first, last = attempt.losses[0], attempt.losses[-1]
    return (first - last) / abs(first) if first else 1.0


def _unsaved(module: nn.Module) -> dict[str, Tensor]:
    """Tensors that are plain attributes. A metric's state is saved separately."""
    return {
        f"{prefix}.{name}".lstrip("."): value.detach().clone()
        for prefix, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Tensor) and value.grad_fn is None and not isinstance(layer, Metric)
    }
