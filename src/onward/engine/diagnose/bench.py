"""A module and its batch, stopped just before the first training step, for the checks."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onward.engine.diagnose.data_checks import first_loader
from onward.engine.diagnose.steps import training_loss
from onward.engine.resume.loader import is_seekable
from onward.engine.resume.seeding import seed_all

LOSSES = {
    getattr(functional, name)
    for name in ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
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

    def fetch(self, split: str, size: int) -> Any:
        """A small batch on the device, from all over a split. None without such a split."""
        data: LightningDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
        loader = first_loader(data, split)
        if is_seekable(loader) and loader.batch_size and (length := len(loader.dataset)):
            indices = random.Random(0).sample(range(length), min(size, length, loader.batch_size))
            batch = loader.collate_fn([loader.dataset[index] for index in indices])
        elif loader is None or (batch := next(iter(loader), None)) is None:
            return None
        for owner in (data, self.module):
            batch = owner.on_before_batch_transfer(batch, 0)
        return self.trainer.strategy.batch_to_device(batch)

    def state(self) -> dict[str, Tensor]:
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        return {name: tensor.detach() for name, tensor in tensors}

    def copy_of_state(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}

    def changed_since(self, before: dict[str, Tensor]) -> list[str]:
        return [name for name, now in self.state().items() if not now.cpu().equal(before[name])]

    @contextmanager
    def undoing(self) -> Iterator[dict[str, Tensor]]:
        """Put the weights back afterwards. Yields them as they were."""
        before = self.copy_of_state()
        try:
            yield before
        finally:
            for name, tensor in self.state().items():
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


class _Reached(BaseException):
    pass
