"""From settings to a task with its data module and model, and scoring a checkpoint with those."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.parameter import is_lazy

from onward.config.checking import task_class
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.trainer import build_trainer, default_rate, optimizer_factory, scheduler_factory
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.monitor import direction
from onward.engine.checkpoint.renaming import renamed
from onward.engine.errors import UserError
from onward.engine.hardware.world import World
from onward.engine.resume import lightning_internals
from onward.engine.resume.seeding import RandomState, seed_all
from onward.task import Context, Task, origin_of

DEFAULT_EPOCHS, DEFAULT_WARMUP = 10, 0.05
STEP_HOOKS = {"val": "validation_step", "test": "test_step"}


def builds_late(model: LightningModule) -> bool:
    """Whether its layers may still change before a Trainer loads weights into it."""
    hooks = ("setup", "configure_model", "on_load_checkpoint")
    is_open = not model.strict_loading or any(map(is_lazy, model.parameters()))
    return is_open or any(is_overridden(hook, model) for hook in hooks)


def overriding(callbacks: Iterable[Callback], prefix: str) -> list[Callback]:
    """Those that have a hook whose name starts with `prefix`."""
    hooks = [name for name in vars(Callback) if name.startswith(prefix)]
    return [one for one in callbacks if any(is_overridden(hook, one, Callback) for hook in hooks)]


def model_of(task: Task[Any], data: LightningDataModule | None = None) -> LightningModule:
    factories = optimizer_factory(task.config), scheduler_factory(task.config)
    return task.build_model(data, *factories)


@dataclass
class ModelAndData:
    """A task with its data and model built, as src/train.py builds them."""

    task: Task[Any]
    data: LightningDataModule
    model: LightningModule
    random_state: RandomState | None = None
    """As `setup("fit")` found it. Later stages get the same, so an unseeded split repeats."""

    @classmethod
    def of(cls, task: Task[Any]) -> "ModelAndData":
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
        trainer = build_trainer(config if world.size > 1 else config.on_one_device(), world)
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
        self.task.restore(self.model, checkpoint.learnt)

    def trainer_at(
        self, world: World, checkpoint: Checkpoint, callbacks: Sequence[Callback] = ()
    ) -> Trainer:
        """For `validate`, `test` or `predict`, with the checkpoint's weights, epoch and step."""
        self.load(checkpoint, world)
        trainer = build_trainer(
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


def resolved_task(config: Settings, context: Context) -> Task[Any]:
    """Seeded for building, and with no `auto` left but those that only training can settle."""
    seed_all(config.seed, "build")
    if config.trainer.max_steps > 0:
        config = config.resolve({"trainer.max_epochs": -1})
    task = task_class(config.to_tree())(config, context)
    config = _with_users_monitor(task.resolve()).resolve(
        {"trainer.max_epochs": DEFAULT_EPOCHS, "checkpoint.monitor": task.monitor}
    )
    config = config.resolve({"scheduler.warmup": DEFAULT_WARMUP})
    watchers = ["checkpoint", *(f"callbacks.{name}" for name in config.callbacks or ())]
    if not task.unread(task.config).keys() >= {"optimizer", "scheduler"}:
        watchers.append("scheduler")
        if config.optimizer.lr is None:  # `auto` is the rate finder's
            config = config.resolve({"optimizer.lr": default_rate(config)})
    for key in watchers:
        config = _with_monitor(config, key)
    task.config = config
    return task


def _with_users_monitor(config: Settings) -> Settings:
    """A stock ModelCheckpoint that watches a validation metric already says what best means."""
    for node in (config.callbacks or {}).values() if config.checkpoint.monitor == AUTO else ():
        is_saver = isinstance(node, dict) and node.get("_target_", "").endswith(".ModelCheckpoint")
        if is_saver and str(node.get("monitor")).startswith("val"):
            if config.checkpoint.mode == AUTO:
                config = config.updated({"checkpoint.mode": node.get("mode", "min")})
            return config.resolve({"checkpoint.monitor": node["monitor"]})
    return config


def _with_monitor(config: Settings, key: str) -> Settings:
    """Resolve `monitor: auto` and `mode: auto` under `key`."""
    config = config.resolve({f"{key}.monitor": config.checkpoint.monitor})
    tree = config.to_tree()
    if f"{key}.monitor" not in tree:
        return config
    monitor, saving = tree[f"{key}.monitor"], config.checkpoint
    is_inherited = key != "checkpoint" and monitor == saving.monitor
    if (mode := saving.mode if is_inherited else direction(str(monitor))) is None:
        if tree.get(f"{key}.mode") == AUTO:
            raise UserError(
                f"The name {monitor} does not tell whether lower or higher is better.",
                f"Add {key}.mode=min or {key}.mode=max.",
            )
        return config
    if f"{key}.mode" in tree:
        config = config.reopen(f"{key}.mode")  # a resume may have changed the monitor
    return config.resolve({f"{key}.mode": mode})


def scoring_parts(config: Settings, checkpoint: Checkpoint) -> ModelAndData:
    return ModelAndData.of(resolved_task(config, _scoring_context(config, checkpoint)))


def bare_task(config: Settings, checkpoint: Checkpoint) -> Task[Any]:
    """One that has read nothing yet, so that its data need not suit the checkpoint."""
    return task_class(config.to_tree())(config, _scoring_context(config, checkpoint))


def _scoring_context(config: Settings, checkpoint: Checkpoint) -> Context:
    device, origin = config.trainer.accelerator, origin_of(checkpoint)
    return Context(device, training=False, origin=origin, checkpoint_metadata=checkpoint.task)
