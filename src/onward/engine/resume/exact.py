"""The callback that saves and restores what Lightning's checkpoint leaves out."""

import copy
import inspect
import logging
from collections.abc import Callable, Sized
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.callbacks import Timer

from onward.engine import console
from onward.engine.checkpoint.encoding import decode_objects, trainers_objects
from onward.engine.checkpoint.format import KEY, MANY_METRICS, Checkpoint, training_weights
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.errors import UserError, argument
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.resume import lightning_internals, optimizer_state
from onward.engine.resume.found_state import FoundState
from onward.engine.resume.loader import SeekableLoader, TrainingLoader
from onward.engine.resume.metric_state import capture, metrics_of, restore
from onward.engine.resume.position import Position
from onward.engine.resume.seeding import seed_all, seed_set_by_user
from onward.engine.resume.several import SeveralLoaders
from onward.engine.resume.stream import StreamLoader

log = logging.getLogger(__name__)


class HookSeeds(Callback):
    """Seeds the hooks around a validation, a test or a prediction.

    Outside a batch all ranks draw alike, as after `seed_everything`. They draw apart if the user's
    code has given each a seed of its own before the first epoch.
    """

    def __init__(self, seed: int, world: World) -> None:
        self.seed, self.world = seed, world
        self._is_starting, self._ranks_differ = True, False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed(f"start of {trainer.state.stage}", trainer.current_epoch, trainer.global_step)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed(f"end of {trainer.state.stage}", trainer.current_epoch, trainer.global_step)

    on_test_start = on_predict_start = on_validation_start
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def _seed(self, *keys: int | str) -> None:
        if self._is_starting:
            self._ranks_differ |= len(set(self.world.all_gather(seed_set_by_user()))) > 1
        seed_all(self.seed, *keys, *[self.world.rank] * self._ranks_differ)


class ExactResume(HookSeeds):
    """Must be the first callback: it seeds and restores before the others run.

    A resume runs the start-of-training and start-of-epoch hooks again, so that whatever they derive
    (frozen layers, eval modes) is there. Then it loads the saved state over them, so that whatever
    they count or reset is not counted or reset twice. What they log is not logged twice either.
    """

    def __init__(
        self,
        seed: int,
        world: World,
        checkpoint: Checkpoint | None = None,
        settings_changed: bool = False,
        allow_data_change: bool = False,
    ) -> None:
        super().__init__(seed, world)
        self.settings_changed, self.allow_data_change = settings_changed, allow_data_change
        self.at_safe_points: list[Callable[[Trainer, int], None]] = []
        self.position = Position(**checkpoint.ours["position"]) if checkpoint else Position()
        self._to_restore = checkpoint.contents if checkpoint else None
        self._optimizers: list[dict[str, Any]] = []
        self._next_batch, self._opened_epoch = 0, -1
        self._extras = checkpoint.ours.get("training", {}) if checkpoint else {}
        self._validation_counters = self._extras.get("validation_counters", {})
        self._seeds = dict(self._extras.get("seeds", {}))
        self._muted, self._has_started = ExitStack(), False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise UserError(
                "A training_step that takes dataloader_iter hides the run's position.",
                "Let it take the batch. It can split that, or keep it for a later step.",
            )
        before_fetch = partial(self._before_fetch, trainer)
        lightning_internals.take_over_loop(trainer, self._before_reload, before_fetch)
        found = self._to_restore[KEY].get("found", []) if self._to_restore else []
        self._found = FoundState(trainer, found, self.settings_changed)
        self._seed("setup")
        if saved := self._to_restore:
            saved.pop("loops", None)
            hooks_own = map_tensors(saved, lambda _, tensor: tensor)  # they may pop from it
            self._for_hooks = hooks_own if console.owns_process else decode_objects(hooks_own, {})
            counters = saved["global_step"], saved[KEY]["logger_step"], saved[KEY].get("batches")
            lightning_internals.set_counters(trainer, self.position.epoch, *counters)
            # A run that has stopped early stays finished.
            has_stopped = saved[KEY]["finished"] and saved[KEY]["should_stop"]
            trainer.should_stop = has_stopped and not self.settings_changed
            self._mute_loggers(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizers = optimizer_state.describe(trainer)
        self._groups = optimizer_state.ParameterGroups(trainer)
        self._found.watch()
        if self._to_restore:  # a scheduler's helper may refer to an optimizer
            decode_objects(self._to_restore["lr_schedulers"], trainers_objects(trainer))
        if self._to_restore and self.settings_changed:
            added = self._extras.get("groups")
            optimizer_state.adapt(
                self._to_restore, trainer, self._to_restore[KEY]["optimizers"], added
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader = training_loader(trainer)
        saved = self._to_restore[KEY] if self._to_restore else None
        is_reloaded = saved and saved["finished"] and lightning_internals.reload_interval(trainer)
        if saved and not is_reloaded:
            self._use_saved_seeds("train", lightning_internals.training_loaders(trainer))
        self._seeds.pop("train", None)
        if not lightning_internals.reload_interval(trainer):
            parts = enumerate(lightning_internals.training_loaders(trainer))
            named = {"train_dataloader" + f"[{n}]" * (n > 0): one for n, one in parts}
            self._found.watch({k: v.source for k, v in named.items() if type(v) is TrainingLoader})
        self._has_started = True
        _count_batches(trainer)
        if saved:
            if not is_reloaded:
                self._refuse_other_data(saved, loader)
            if done := saved.get("batches_done"):  # a stock checkpoint counts no samples
                self.position = Position(self.position.epoch, loader.samples_before(done))
                for part in lightning_internals.training_loaders(trainer):
                    part.start = self.position
            done = min(loader.batches_done_at_start(), trainer.num_training_batches - 1)
            lightning_internals.skip_batches(trainer, int(done))
        self._seed("start")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._found.mark("epoch")
        if (saved := self._to_restore) and (
            saved[KEY]["finished"] or "before_epoch" in self._extras
        ):
            self._restore(trainer, pl_module)  # it was saved before this epoch's hooks, not after
        if not self._to_restore:
            self.position, self._next_batch = Position(trainer.current_epoch), 0
        self._reads_ahead = any(
            isinstance(one, StreamLoader) for one in lightning_internals.training_loaders(trainer)
        )
        _count_batches(trainer)
        self._groups.begin_epoch(self._extras)
        self._opened_epoch, self._is_epoch_start = trainer.current_epoch, True
        self._seed("epoch", trainer.current_epoch)
        self._is_starting = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._reads_ahead:  # a stream's state at an epoch's start is known only once it is read
            self._between_batches(trainer, batch_idx)
        seed_all(self.seed, "batch", trainer.current_epoch, batch_idx, trainer.global_rank)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._move_to(trainer, batch_idx + 1)
        if trainer.is_last_batch:
            self.position = Position(trainer.current_epoch + 1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        if "val" in self._seeds and not lightning_internals.reload_interval(trainer):
            self._use_saved_seeds("val", lightning_internals.val_loaders(trainer))
        self._seeds.pop("val", None)
        if not trainer.sanity_checking:
            # A reload starts the count again, and the first one here may stand for that.
            if self.position.samples or not lightning_internals.reload_interval(trainer):
                lightning_internals.validation_counters(trainer).update(self._validation_counters)
            self._validation_counters = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed("epoch end", trainer.current_epoch)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """If nothing was left to train, the code after `fit` still finds what training left."""
        self._restore(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._muted.close()

    def let_go(self, trainer: Trainer) -> None:
        """However the fit has ended."""
        self._muted.close()
        lightning_internals.give_back_loop(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._has_started:  # a hook saves before there is any place to resume from
            return
        loader, logger_step = training_loader(trainer), lightning_internals.logger_step(trainer)
        stream = loader.place_before(self._next_batch) if isinstance(loader, StreamLoader) else None
        averages = lightning_internals.saved_averages(trainer)
        own = {"metrics": capture(metrics_of(pl_module)), "stream": stream, "averages": averages}
        checkpoint["epoch"] = self.position.epoch
        batches = lightning_internals.batches_trained(trainer)
        counters = self.position.epoch, trainer.global_step, logger_step, batches
        fit_loop = lightning_internals.loop_state(*counters)
        is_between_epochs = self.position.epoch > self._opened_epoch or trainer.fit_loop.done
        is_within_step = (
            self.position.samples and self._next_batch % trainer.accumulate_grad_batches
        )
        has_gradients = bool(is_within_step) or not pl_module.automatic_optimization
        checkpoint["loops"] = {name: {} for name in checkpoint["loops"]} | {"fit_loop": fit_loop}
        checkpoint.setdefault(KEY, {}).update(
            position=asdict(self.position),
            samples_per_epoch=_length(loader),
            subsets=_subsets(trainer),
            logger_step=logger_step,
            batches=batches,
            optimizers=self._optimizers,
            ranks=self.world.all_gather(move_data_to_device(own, "cpu")),
            found=self._found.saved(has_gradients, is_between_epochs),
            latest_metrics=_latest_metrics(trainer),
            should_stop=trainer.should_stop and not _is_out_of_time(trainer),
        )
        extras: dict[str, Any] = self._groups.saved(is_between_epochs)
        if self.position.epoch > self._opened_epoch:
            extras["before_epoch"] = True
        if self._validation_counters or lightning_internals.logs_validation_steps(trainer):
            counted = lightning_internals.validation_counters(trainer)
            extras["validation_counters"] = dict(self._validation_counters or counted)
        loaders = {
            "train": lightning_internals.training_loaders(trainer),
            "val": lightning_internals.val_loaders(trainer),
        }
        for split, parts in loaders.items():
            seeds = self._seeds.get(split) or [part.user_seeds for part in _seekable(parts)]
            if any(map(any, seeds)):
                extras.setdefault("seeds", {})[split] = seeds
        if extras:
            checkpoint[KEY]["training"] = extras

    def stream_place(self) -> Any:
        """This rank's saved place in an iterable data set, if that is being resumed."""
        ranks = self._to_restore[KEY]["ranks"] if self._to_restore else []
        return ranks[self.world.rank]["stream"] if len(ranks) == self.world.size else None

    def _use_saved_seeds(self, split: str, loaders: list[Any]) -> None:
        """The user's code may take them from the clock. With none, the order had none in it."""
        saved = iter(self._seeds.get(split, ()))
        for loader in _seekable(loaders):
            loader.use_seeds(next(saved, [[], loader.user_seeds[1]]))

    def _mute_loggers(self, trainer: Trainer) -> None:
        """TensorBoard and its like forget the checkpoint's own step, where an epoch may start."""
        for logger in trainer.loggers:
            if self.position.samples or isinstance(logger, MetricsCsv):
                vars(logger)["log_metrics"] = lambda *_, **__: None
                self._muted.callback(vars(logger).pop, "log_metrics")

    def _before_reload(self, epoch: int) -> None:
        self._found.mark("reload")
        self._seed("reload", epoch)

    def _before_fetch(self, trainer: Trainer, batch_idx: int) -> None:
        """Fetching and the batch transfer hooks may change state, so a save comes before them."""
        if not self._reads_ahead:
            self._between_batches(trainer, batch_idx)

    def _between_batches(self, trainer: Trainer, batch_idx: int) -> None:
        if self._is_epoch_start:
            self._is_epoch_start = False
            if isinstance(loader := training_loader(trainer), TrainingLoader):
                loader.draw_epoch()  # from the sampler as it is now, before later changes come back
            self._found.after_opening_hooks()
        self._restore(trainer, trainer.lightning_module)
        self._next_batch = batch_idx
        for action in self.at_safe_points:
            action(trainer, batch_idx)

    def _move_to(self, trainer: Trainer, batch_idx: int) -> None:
        self._next_batch = batch_idx
        samples = training_loader(trainer).samples_before(batch_idx)
        self.position = Position(trainer.current_epoch, samples)

    def _restore(self, trainer: Trainer, module: LightningModule) -> None:
        saved, self._to_restore = self._to_restore, None
        if saved is None:
            return
        self._muted.close()
        ranks = saved[KEY]["ranks"]
        own = ranks[self.world.rank] if self.world.rank < len(ranks) else {}
        self._groups.restore(self._extras.get("groups"))
        self._extras = {}
        weights, schedulers = {"state_dict": training_weights(saved)}, trainer.lr_scheduler_configs
        trainer.strategy.load_model_state_dict(weights, strict=False)
        trainer.strategy.load_optimizer_state_dict(saved)
        for config, state in zip(schedulers, saved["lr_schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for_hooks, self._for_hooks = self._for_hooks, {}
        module.on_load_checkpoint(for_hooks)
        if (data := trainer.datamodule) and (state := saved.get(type(data).__qualname__)):  # type: ignore[attr-defined]
            data.load_state_dict(copy.deepcopy(state))
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(state))
            callback.on_load_checkpoint(trainer, module, for_hooks)  # its state may lie there
        self._found.restore()
        restore(metrics_of(module), own.get("metrics", {}))
        if self.position.epoch:
            lightning_internals.forget_logged(trainer, "on_train_start")
        # How they were logged depends on the number of ranks, and must not change within a launch.
        if not saved[KEY]["finished"] and len(ranks) == self.world.size:
            averages = own.get("averages", [])
            lightning_internals.restore_averages(trainer, averages, self.position.samples > 0)
        latest = saved[KEY]["latest_metrics"]
        trainer.callback_metrics.update({k: torch.as_tensor(v) for k, v in latest.items()})
        trainer.should_stop = saved[KEY]["should_stop"] and not self.settings_changed
        torch.cuda.empty_cache()

    def _refuse_other_data(self, saved: dict[str, Any], loader: Any) -> None:
        before, length = saved["samples_per_epoch"], _length(loader)
        if before is not None and before != length:
            change = f"{before} samples then, {length} now"
            fix = "Put the data back"
        elif (now := _subsets(loader.trainer)) and (saved.get("subsets") or now) != now:
            change = "its Subset holds other samples, so validation may score trained ones"
            fix = "Make the split repeat, as seed_everything(0) before random_split does"
        else:
            return
        if not self.allow_data_change:
            raise UserError(
                f"The training data changed since the run began: {change}.",
                f"{fix}, or add {argument('allow_data_change', True)} to go on with the new data.",
            )
        log.info("The training data has changed: %s.", change)


def training_loader(trainer: Trainer) -> TrainingLoader | StreamLoader | SeveralLoaders:
    loaders = lightning_internals.training_loaders(trainer)
    if not loaders:
        raise UserError(
            "There is nothing to train on.", "Define train_dataloader and training_step."
        )
    return loaders[0] if len(loaders) == 1 else SeveralLoaders(trainer)


def _seekable(loaders: list[Any]) -> list[SeekableLoader]:
    """Those that are alike on all ranks."""
    return [one for one in loaders if isinstance(one, SeekableLoader) and one.is_shared_out]


def _count_batches(trainer: Trainer) -> None:
    loader = training_loader(trainer)
    if isinstance(loader, TrainingLoader) and loader.recount():
        lightning_internals.resize_epoch(trainer, len(loader))


def _latest_metrics(trainer: Trainer) -> dict[str, Any]:
    """Each tensor is a file within a checkpoint, so many are stored as numbers."""
    metrics = dict(sorted(trainer.callback_metrics.items()))
    if len(metrics) <= MANY_METRICS:
        return metrics
    return {k: v.item() if v.dtype == torch.float32 else v for k, v in metrics.items()}


def _is_out_of_time(trainer: Any) -> bool:
    """Such a run goes on once it is given a longer `max_time`."""
    timers = (one.time_remaining() for one in trainer.callbacks if isinstance(one, Timer))
    return any(left is not None and left <= 0 for left in timers)


def _subsets(trainer: Trainer) -> list[int]:
    """Empty if the loaders are reloaded, as they may then choose other samples."""
    loaders = _seekable(lightning_internals.training_loaders(trainer))
    return [] if lightning_internals.reload_interval(trainer) else [one.subset for one in loaders]


def _length(loader: TrainingLoader | StreamLoader | SeveralLoaders) -> int | None:
    if isinstance(loader, SeveralLoaders):
        return sum(_length(part) or 0 for part in loader.parts)
    dataset = getattr(loader.source, "dataset", None)
    return len(dataset) if isinstance(dataset, Sized) else None
