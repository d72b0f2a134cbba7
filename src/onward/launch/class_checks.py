"""Checks for any module whose loss is a cross-entropy. They say nothing about other modules."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.diagnose.bench import Bench, LossCall
from onward.engine.diagnose.data_checks import Reading
from onward.engine.diagnose.doctor import Finding, error, ok, warning
from onward.engine.diagnose.known_errors import TARGET_FIX
from onward.engine.text import some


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
    if len(targets) == 1:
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
