"""The checks of one training step: its batch, its loss, its gradients and its update."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.diagnose.bench import Bench, floats_in
from onward.engine.diagnose.data_checks import describe_tensor
from onward.engine.diagnose.doctor import Finding, error, ok, warning
from onward.engine.diagnose.incident import Stage, fix_for, trace
from onward.engine.hardware.precision import gradient_norm
from onward.engine.resume.optimizer_state import parameters_in
from onward.engine.text import some

LARGE_INPUT = 30  # as a root mean square; standardised inputs have about 1
LARGE_GRADIENT = 1e4
SPARE_SHARE = 0.01  # backbones carry a few unused weights, such as a mask token
ELEMENTWISE = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


def value_ranges(bench: Bench) -> Iterator[Finding]:
    """Only reads the batch. Its largest tensor is taken to be the input."""
    inputs = max((tensor for _, tensor in floats_in(bench.batch)), key=torch.numel, default=None)
    if inputs is None or inputs.is_sparse:
        return
    values = inputs.detach().float()
    span = f"Inputs range from {values.min():.3g} to {values.max():.3g}"
    if values.square().mean().sqrt() > LARGE_INPUT:
        yield warning(
            f"{span}, which is too large for most models to train well on.",
            "Scale them to a mean near 0 and a spread near 1, unless the model does so itself.",
        )
    else:
        yield ok(f"{span}.")


def shapes(bench: Bench) -> Iterator[Finding]:
    call = bench.loss_call  # a wrong shape, dtype or device raises here
    if call and call.function in ELEMENTWISE and call.output.shape != call.target.shape:
        yield error(
            f"{call.function} compares outputs of shape {list(call.output.shape)} with targets of "
            f"shape {list(call.target.shape)}, so broadcasting pairs them wrongly.",
            "Give both the same shape, with squeeze or unsqueeze.",
        )
    given = ", ".join(describe_tensor(tensor) for _, tensor in tensors_in(bench.batch))
    made = f" and puts out {describe_tensor(call.output)}" if call else ""
    yield ok(f"On {bench.module.device}, the model takes {given}{made}.")


def finite_loss(bench: Bench) -> Iterator[Finding]:
    loss = bench.loss()
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = describe_tensor(loss) if isinstance(loss, Tensor) else repr(loss)
        yield error(f"training_step returned {got}.", "Return the loss as a tensor of one number.")
    elif not loss.isfinite():
        yield _non_finite(bench, "loss")
    else:
        yield ok(f"The first loss is {loss.item():.4g}.")


def gradients(bench: Bench) -> Iterator[Finding]:
    _backward(bench)
    trainable = {name: p for name, p in bench.module.named_parameters() if p.requires_grad}
    found = [p.grad.to_dense() for p in trainable.values() if p.grad is not None]
    trained = {name: p for name, p in trainable.items() if p.grad is not None}
    missing = [n for n, p in trainable.items() if p.grad is None and not _follows(n, p, p, trained)]
    norm = float(gradient_norm(found))
    total = sum(map(torch.numel, trainable.values()))
    share = sum(trainable[name].numel() for name in missing) / total
    if not all(gradient.isfinite().all() for gradient in found):
        yield _non_finite(bench, "gradient")
    if share > SPARE_SHARE:
        yield (error if share >= 0.5 else warning)(
            f"No gradient reaches {some(missing)}: {share:.0%} of the trainable weights.",
            "Look for detach() or no_grad() after them; freeze or remove them if they are unused.",
        )
    if norm == 0:
        yield error(
            "Every gradient is zero.",
            "Look for round, sign or a saturated activation, and for weights that start at zero.",
        )
    if norm > LARGE_GRADIENT:
        yield warning(
            f"The gradient's norm is {norm:.3g}, so training may diverge.",
            "Scale the inputs, the targets and the loss, or set trainer.gradient_clip_val=1.",
        )
    yield ok(f"{len(found)} of {len(trainable)} trainable tensors get one; its norm is {norm:.3g}.")


def optimized(bench: Bench) -> Iterator[Finding]:
    """Only reads the optimizers."""
    held = set(parameters_in(*bench.trainer.optimizers))
    trainable = {p: name for name, p in bench.module.named_parameters() if p.requires_grad}
    if not any(parameter.requires_grad for parameter in held):
        yield error(
            "No optimizer holds a trainable parameter.",
            "Check configure_optimizers, and what sets requires_grad to False.",
        )
    if left_out := [name for parameter, name in trainable.items() if parameter not in held]:
        yield warning(
            f"No optimizer holds {some(left_out)}, so they will not train.",
            "Give them to the optimizer in configure_optimizers, or freeze them.",
        )


def parameters(bench: Bench) -> Iterator[Finding]:
    yield from optimized(bench)
    with bench.undoing() as before:
        update(bench, own_optimizer(bench))
        moved, after = set(bench.changed_since(before)), bench.copy_of_state()
    named = dict(bench.module.named_parameters())
    frozen = [name for name, p in named.items() if not p.requires_grad]
    pushed = [name for name, p in named.items() if p.grad is not None and p.grad.to_dense().any()]
    trained = {name: before[name] for name, p in named.items() if p.requires_grad}
    still = [name for name in pushed if name not in moved]
    copies = {name for name in frozen if _follows(name, before[name], after[name], trained)}
    if thawed := [name for name in frozen if name in moved - copies]:
        yield error(
            f"These are frozen, and a step changed them all the same: {some(thawed)}.",
            "Look for code that writes to them, or that shares their memory.",
        )
    if 2 * len(still) >= len(pushed):  # a few updates may be too small for float32
        yield error(
            f"A step left {some(still)} unchanged, although they have gradients.",
            "Half-precision weights round small updates away: use a mixed trainer.precision, or "
            "raise optimizer.lr."
            if any(named[name].itemsize < 4 for name in still)
            else "Raise optimizer.lr, and check that configure_optimizers passes on these "
            "parameters.",
        )
    # A momentum encoder keeps statistics of its own. Fresh norm layers are all alike, though.
    has_copy = any(named[name].ndim > 1 for name in copies)
    layers = {name.rpartition(".")[0] for name in frozen if not (has_copy and name in copies)}
    if drifting := sorted(layer for layer in layers if f"{layer}.running_mean" in moved):
        yield warning(
            f"These layers are frozen, but their running statistics change: {some(drifting)}.",
            "Keep them in eval() mode, also after train() is called.",
        )
    yield ok(f"A step moves {len(pushed) - len(still)} tensors; {len(frozen)} frozen ones stay.")


def own_optimizer(bench: Bench) -> Optimizer:
    """The run's optimizer at its peak rate, because warm-up steps are too small to see."""
    optimizer = bench.trainer.optimizers[0]
    for group in optimizer.param_groups:
        group["lr"] = group.get("max_lr", group.get("initial_lr", group["lr"]))
    return optimizer


def update(bench: Bench, optimizer: Optimizer, batch: object = None) -> float:
    """One optimizer step. Returns the loss before it."""
    losses, trainer = [], bench.trainer

    def closure() -> float:
        losses.append(_backward(bench, batch))
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            trainer.precision_plugin.clip_grad_by_value(optimizer, trainer.gradient_clip_val)
        elif trainer.gradient_clip_val:
            trainer.precision_plugin.clip_grad_by_norm(optimizer, trainer.gradient_clip_val)
        return losses[-1]

    optimizer.step(closure)
    return losses[0]


def _follows(name: str, before: Tensor, after: Tensor, trained: Mapping[str, Tensor]) -> bool:
    """Whether it is a momentum copy: equal to a trained tensor, or on its way to one."""

    def leads(leader: Tensor) -> bool:
        between = after.clamp(before.minimum(leader), before.maximum(leader))
        return after.allclose(between) and (after.allclose(leader) or not after.equal(before))

    alike = (p for other, p in trained.items() if other.split(".")[-1] == name.split(".")[-1])
    return any(leads(leader.to(after)) for leader in alike if leader.shape == after.shape)


def _backward(bench: Bench, batch: object = None) -> float:
    bench.module.zero_grad()
    for optimizer in bench.trainer.optimizers:  # which may hold parameters that the module lacks
        optimizer.zero_grad()
    loss = bench.loss(batch)
    assert loss is not None
    loss.backward()
    return loss.item()


def _non_finite(bench: Bench, what: str) -> Finding:
    origin = trace(bench.module, bench.batch)
    cause = f"The first {what} is not finite. {origin.sentence if origin else ''}"
    return error(cause.strip(), fix_for(origin.stage if origin else Stage.FORWARD))
