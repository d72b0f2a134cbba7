"""Running one batch again, to see where its first non-finite value arises."""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn

from onward.engine.diagnose.bench import floats_in, layer_names, training_loss


class Stage(IntEnum):
    BATCH, FORWARD, BACKWARD, UPDATE = range(4)


FIXES = {
    Stage.BATCH: "Repair or remove those samples, or the transform that spoils them.",
    Stage.FORWARD: "If the loss was rising, lower optimizer.lr or set trainer.gradient_clip_val=1. "
    "If not, look there for a log, a root or a division, and try trainer.precision=32-true.",
    Stage.BACKWARD: "Keep that operation's input away from where its slope is infinite, with a "
    "clamp or a small epsilon. debug=anomaly puts the line into run.log.",
    Stage.UPDATE: "Lower optimizer.lr or set trainer.gradient_clip_val=1, and check the "
    "optimizer's other settings.",
}


@dataclass(frozen=True)
class Origin:
    stage: Stage
    sentence: str
    rows: tuple[int, ...] = ()
    """The samples of the batch that are affected there, if only some are."""


def trace(module: LightningModule, batch: Any, batch_idx: int = 0) -> Origin | None:
    """None if the loss and the gradients are finite. Changes gradients, buffers and metrics."""
    tracer = Tracer(module, batch)
    with ExitStack() as hooks:
        for layer in tracer.names:
            hooks.enter_context(layer.register_forward_pre_hook(tracer.enter))
            hooks.enter_context(layer.register_forward_hook(tracer.leave))
        loss = training_loss(module, batch, batch_idx)
    tracer.see(loss, "the loss")
    has_graph = loss is not None and loss.requires_grad and module.automatic_optimization
    if loss is not None and has_graph:
        loss.backward()  # whatever the loss is: under FSDP the other ranks wait for it
    # An infinity before a finite loss is a mask, unless it makes a gradient non-finite.
    if loss is not None and loss.isfinite().all() and not tracer.backward:
        return None
    if in_batch := tracer.in_batch:
        first_layer = f" {tracer.forward.sentence}" if tracer.forward else ""
        return Origin(Stage.BATCH, in_batch.sentence + first_layer, in_batch.rows)
    if loss is not None and loss.isfinite().all():
        return tracer.backward
    return tracer.forward


class Tracer:
    def __init__(self, module: nn.Module, batch: Any) -> None:
        self.names = layer_names(module)
        self.inside = ["training_step"]
        self.forward: Origin | None = None
        self.backward: Origin | None = None
        self._nodes: set[Any] = set()
        self._size = next((len(t) for _, t in floats_in(batch) if t.ndim), 0)
        self.in_batch = self._find(batch, Stage.BATCH, "The batch itself holds non-finite values.")

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        self.see(inputs, f"the input of {self.names[layer]}, made in {self.inside[-1]}")
        self.inside.append(self.names[layer])

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        is_loss = isinstance(output, Tensor) and not output.ndim and len(self.inside) == 2
        self.see(output, "the loss" if is_loss else f"the output of {self.names[layer]}")
        self.inside.pop()

    def see(self, value: Any, place: str) -> None:
        if self.forward is None and not (self.in_batch and place.startswith("the input")):
            sentence = f"The first non-finite value of the forward pass is in {place}."
            self.forward = self._find(value, Stage.FORWARD, sentence)
        # Operations that no inner layer has claimed belong to the layer that we are in.
        nodes = [tensor.grad_fn for _, tensor in floats_in(value)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(partial(self._see_gradients, node.name(), self.inside[-1]))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _see_gradients(self, operation: str, layer: str, gradients: Any, _: Any) -> None:
        sentence = f"The first non-finite gradient comes from {operation}, in {layer}."
        self.backward = self.backward or self._find(gradients, Stage.BACKWARD, sentence)

    def _find(self, value: Any, stage: Stage, sentence: str) -> Origin | None:
        for _, tensor in floats_in(value):
            if not tensor.is_sparse and not tensor.isfinite().all():
                return Origin(stage, sentence, self._rows(tensor))
        return None

    def _rows(self, tensor: Tensor) -> tuple[int, ...]:
        if not tensor.ndim or len(tensor) != self._size:
            return ()
        sound = tensor.isfinite().reshape(len(tensor), -1).all(1).tolist()
        return tuple(row for row, fine in enumerate(sound) if not fine) if any(sound) else ()
