"""Running a module's steps outside the Trainer's loop, in the state of its first step."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.resume.lightning_internals import training_loaders
from onward.engine.resume.loader import has_own_iter, is_seekable
from onward.engine.resume.seeding import seed_all

LOSSES = {
    getattr(functional, name)
    for name in ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
} | {functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits}


def training_loss(module: LightningModule, batch: Any, batch_idx: int = 0) -> Tensor | None:
    with torch.enable_grad():
        output = run_step(module, "training_step", batch, batch_idx)
    return output.get("loss") if isinstance(output, dict) else output


def run_step(module: LightningModule, name: str, batch: Any, batch_idx: int = 0) -> Any:
    """Through the run's strategy, uncompiled so that hooks see every layer, and logging nothing."""
    arguments = (batch, batch_idx, 0)[: len(inspect.signature(getattr(module, name)).parameters)]
    vars(module)["log"] = lambda *_, **__: None
    try:
        with torch.compiler.set_stance("force_eager"):
            return getattr(module.trainer.strategy, name)(*arguments)
    finally:
        del vars(module)["log"]


def floats_in(value: Any) -> Iterator[tuple[str, Tensor]]:
    return ((where, t) for where, t in tensors_in(value) if t.is_floating_point() and t.numel())


def layer_names(module: nn.Module) -> dict[nn.Module, str]:
    return {
        layer: f"{name} ({type(layer).__name__})" if name else type(layer).__name__
        for name, layer in module.named_modules()
        if not isinstance(layer, torch.jit.ScriptModule | Metric)  # no hooks; no steady hash
    }


class LossCall(NamedTuple):
    function: str
    output: Tensor
    target: Tensor
    ignored: int | None


@dataclass
class Bench:
    trainer: Trainer
    module: LightningModule
    batch: Any

    def loss(self, batch: Any = None) -> Tensor | None:
        """The same dropout every time, so that only the weights can change it."""
        seed_all("bench")
        return training_loss(self.module, self.batch if batch is None else batch)

    @cached_property
    def loss_call(self) -> LossCall | None:
        """What the step gives to one of torch's loss functions, which is not run."""
        with LossSpy(stop=True) as spy, suppress(_Reached):
            self.loss()
        return spy.call

    @cached_property
    def is_supervised(self) -> bool:
        """Whether the loss compares with a part of the batch. Only then is its floor known."""
        if (call := self.loss_call) is None:
            return False
        target = call.target.flatten()
        return any(
            part.to_dense().flatten().to(target).equal(target) for _, part in tensors_in(self.batch)
        )

    def fetch(self, split: str, size: int) -> Any:
        """A small batch on the device, from all over a split. None without such a split."""
        data: LightningDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        if split == "train" and len(training_loaders(self.trainer)) > 1:
            return self.batch
        loader = first_loader(data, split)
        is_plain = is_seekable(loader) and not has_own_iter(loader)
        if is_plain and loader.batch_size and (length := len(loader.dataset)):
            indices = random.Random(0).sample(range(length), min(size, length, loader.batch_size))
            batch = loader.collate_fn([loader.dataset[index] for index in indices])
        elif loader is None or (batch := next(iter(loader), None)) is None:
            return None
        batch = self.trainer.precision_plugin.convert_input(batch)
        for owner in (data, self.module):
            batch = owner.on_before_batch_transfer(batch, 0)
        return self.trainer.strategy.batch_to_device(batch)

    def state(self) -> dict[str, Tensor]:
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        return {name: tensor.detach() for name, tensor in tensors}

    def copy_of_state(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}

    def changed_since(self, before: dict[str, Tensor]) -> list[str]:
        now = self.state()
        return [name for name, old in before.items() if not now[name].cpu().equal(old)]

    @contextmanager
    def undoing(self) -> Iterator[dict[str, Tensor]]:
        """Put the weights back afterwards. Yields them as they were."""
        before = self.copy_of_state()
        try:
            yield before
        finally:
            for name, tensor in self.state().items():
                if name in before and tensor.shape == before[name].shape:  # a queue may grow
                    tensor.copy_(before[name])
            for optimizer in self.trainer.optimizers:
                optimizer.state.clear()


class LossSpy(TorchFunctionMode):
    """Finds the outputs and the targets of any module, by watching for a loss function."""

    def __init__(self, stop: bool = False) -> None:
        super().__init__()
        self.stop = stop
        self.call: LossCall | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LOSSES and self.call is None:
            ignored = kwargs.get("ignore_index")
            self.call = LossCall(func.__name__, args[0].detach(), args[1], ignored)
            if self.stop:
                raise _Reached  # on a GPU, a target out of range would end the whole process
        return func(*args, **kwargs)


class AtFirstBatch(Callback):
    """Calls `examine` in place of training. It goes last, so that all other hooks have run."""

    def __init__(self, examine: Callable[[Bench], None]) -> None:
        self.examine = examine

    def fit(self, trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
        with suppress(_Reached):
            trainer.fit(module, datamodule=data)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.examine(Bench(trainer, pl_module, batch))
        raise _Reached


def first_loader(data: LightningDataModule, split: str) -> Any:
    if not is_overridden(f"{split}_dataloader", data):
        return None
    loaders = getattr(data, f"{split}_dataloader")()
    combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
    return next(iter(combined.flattened), None)


class _Reached(BaseException):
    pass
