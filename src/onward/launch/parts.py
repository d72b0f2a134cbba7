"""A task's data module and model, outside training: loading a checkpoint, and scoring it."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import renamed
from onward.engine.hardware.world import World
from onward.engine.resume import lightning_internals
from onward.engine.resume.seeding import RandomState
from onward.launch import trainer as building
from onward.task import Task

STEP_HOOKS = {"val": "validation_step", "test": "test_step"}


def builds_late(model: LightningModule) -> bool:
    """Whether its layers may still change before a Trainer loads weights into it."""
    hooks = ("setup", "configure_model", "on_load_checkpoint")
    is_open = not model.strict_loading or any(map(is_lazy, model.parameters()))
    return is_open or any(is_overridden(hook, model) for hook in hooks)


def model_of(task: Task[Any], data: LightningDataModule | None = None) -> LightningModule:
    factories = building.optimizer_factory(task.config), building.scheduler_factory(task.config)
    return task.build_model(data, *factories)


@dataclass
class Parts:
    """A task with its data and model built, as src/train.py builds them."""

    task: Task[Any]
    data: LightningDataModule
    model: LightningModule
    random_state: RandomState | None = None
    """As `setup("fit")` found it. Later stages get the same, so an unseeded split repeats."""

    @classmethod
    def of(cls, task: Task[Any]) -> "Parts":
        data = task.build_data()
        return cls(task, data, model_of(task, data))

    @property
    def description(self) -> dict[str, Any]:
        return self.task.describe(self.data, self.model)

    def set_up(self, world: World = World()) -> None:  # noqa: B008
        """Run the hooks that came before training, once: most `setup`s only know that stage."""
        if self.data.trainer is not None:
            return
        config = self.task.config
        trainer = building.build_trainer(
            config if world.size > 1 else config.on_one_device(), world
        )
        trainer.strategy.connect(self.model)
        self.data.trainer = self.model.trainer = trainer
        trainer.datamodule = self.data  # type: ignore[attr-defined]
        self.random_state = self.random_state or RandomState.now()
        self.random_state.restore()
        for part in (self.data, self.model) if world.local_rank == 0 else ():
            part.prepare_data()
        world.barrier()
        for part in (self.data, self.model):
            part.setup("fit")
        self.model.configure_model()

    def load(self, checkpoint: Checkpoint, world: World = World()) -> None:  # noqa: B008
        """The weights, and the data module's state."""
        self.set_up(world)
        if state := checkpoint.contents.get(type(self.data).__qualname__):
            self.data.load_state_dict(copy.deepcopy(state))
        self.model.on_load_checkpoint(checkpoint.contents)
        checkpoint = renamed(checkpoint, self.model)
        if self.model.strict_loading:
            checkpoint.require_fit(self.model.state_dict())
        self.model.load_state_dict(checkpoint.contents["state_dict"], self.model.strict_loading)

    def trainer_at(
        self, world: World, checkpoint: Checkpoint, callbacks: Sequence[Callback] = ()
    ) -> Trainer:
        """For `validate`, `test` or `predict`, with the checkpoint's weights, epoch and step."""
        self.load(checkpoint, world)
        trainer = building.build_trainer(
            self.task.config,
            world,
            callbacks,
            folder=checkpoint.run_folder,
            when_built=partial(self.load, checkpoint),  # as `setup` may make the layers anew
        )
        position = checkpoint.ours["position"]
        epoch = max(0, position["epoch"] - (position["samples"] == 0))  # that of its validation
        lightning_internals.set_counters(trainer, epoch, checkpoint.step, checkpoint.step)
        if self.random_state:
            self.random_state.restore()
        return trainer

    def score(
        self,
        world: World,
        checkpoint: Checkpoint,
        splits: Sequence[str],
        after: Trainer | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> dict[str, float]:
        """Splits that the task does not have are passed over. The model keeps the weights.

        The model can reach the loggers of `after`, its fit, but the scores are not sent there.
        """
        scores: dict[str, float] = {}
        if not (splits := list(filter(self._has, splits))):
            self.load(checkpoint, world)
        for split in splits:
            trainer = self.trainer_at(world, checkpoint, callbacks)
            if after:
                lightning_internals.lend_loggers(trainer, after.loggers)
            for results in self._evaluate(trainer, split):
                scores |= results
            scores |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        return dict(sorted(scores.items()))

    def _evaluate(self, trainer: Trainer, split: str) -> list[Any]:
        if split == "test":
            return trainer.test(self.model, datamodule=self.data, verbose=False)
        with ExitStack() as undo:  # a fit validates with no `setup` but its own
            for part in (self.data, self.model):
                vars(part)["setup"] = lambda stage: None
                undo.callback(vars(part).pop, "setup")
            return trainer.validate(self.model, datamodule=self.data, verbose=False)

    def _has(self, split: str) -> bool:
        return (
            is_overridden(STEP_HOOKS[split], self.model)
            and is_overridden(f"{split}_dataloader", self.data)
            and self.description.get("counts", {}).get(split) != 0
        )
