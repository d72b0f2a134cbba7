"""Every reliance on Lightning's private layout. pyproject.toml bounds the version for this file.

Lightning guesses from saved counters what a restart has to repeat, and guesses wrong in the middle
of an epoch. So it is never told that it restarts: its counters are set from the position, and it
runs an ordinary epoch that happens to begin at a later batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
)
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from torch.utils.data import DataLoader

LOG_ARGUMENTS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx"),
)


class OpenTrainer(Trainer):
    """Adds the hook that Lightning lacks: one around a whole call, in the process of each rank."""

    callbacks: list[Callback]
    fast_dev_run: int
    profiler: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._checkpoint_connector.__class__ = KeepsCkptPath

    def on_each_rank(
        self, ckpt_path: Any, weights_only: bool | None
    ) -> AbstractContextManager[Any]:
        """Gets `ckpt_path` as it was passed, and gives the file that Lightning is to load."""
        raise NotImplementedError

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        if any(getattr(one, "_early_exit", False) for one in self.callbacks):
            return super()._run(model, ckpt_path, weights_only)  # a Tuner's trial, which rewinds
        self.strategy.connect(model)
        self._callback_connector._attach_model_callbacks()  # early, so that ours can go around them
        with (
            _replaced(self._callback_connector, "_attach_model_callbacks", lambda: None),
            self.on_each_rank(ckpt_path, weights_only) as path,
        ):
            return super()._run(model, path, weights_only)


class KeepsCkptPath(_CheckpointConnector):
    def _parse_ckpt_path(self, _: Any, ckpt_path: Any, model_provided: bool, **__: Any) -> Any:  # type: ignore[override]
        return ckpt_path if ckpt_path or model_provided else "best"


@contextmanager
def _replaced(holder: object, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    vars(holder)[method] = stand_in
    try:
        yield
    finally:
        del vars(holder)[method]


def preparing_loaders(
    trainer: Trainer, wrap: Callable[[Any, Callable[[Any], Any]], Any]
) -> AbstractContextManager[None]:
    """`wrap` gets each loader, and the function by which Lightning would share it out."""
    stock = trainer._data_connector._prepare_dataloader

    def prepare(loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        if type(loader) is DataLoader:  # from these, Lightning fails to rebuild a positional size
            vars(loader).pop("__pl_saved_args", None)
        return wrap(loader, partial(stock, shuffle=shuffle, mode=mode))

    return _replaced(trainer._data_connector, "_prepare_dataloader", prepare)


def signal_forked_ranks(strategy: Strategy) -> Callable[[int], None] | None:
    """None unless Lightning forks or spawns all ranks, and this process only waits for them."""
    launcher = strategy.launcher
    return launcher.kill if isinstance(launcher, _MultiProcessingLauncher) else None


def cluster_of(trainer: Trainer) -> Any:
    """Also with one device, whose strategy does not have it."""
    return trainer._accelerator_connector.cluster_environment


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """What DistributedDataParallel is given. Changing it has effect."""
    return strategy._ddp_kwargs


class EpochLoop(_TrainingEpochLoop):
    batches_to_skip = 0
    before_fetch: Callable[[int], None]

    def advance(self, data_fetcher: Any) -> None:
        self.before_fetch(self.batch_progress.current.ready)
        super().advance(data_fetcher)

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.load_state_dict(_tally(self.batches_to_skip))
        self.batches_to_skip = 0

    def _broadcast_sigterm_tensor(self) -> None:
        """Skip it: it syncs the GPU on every batch, and SafePoints handles signals."""


class FitLoop(_FitLoop):
    before_reload: Callable[[int], None]

    def setup_data(self) -> None:
        """Reload in the epochs in which an unbroken run does, wherever this launch began."""
        every, epoch = reload_interval(self.trainer), self.trainer.current_epoch
        if every and self._should_reload_train_dl:
            with as_if_in_epoch(self.trainer, epoch - epoch % every):
                self.before_reload(self.trainer.current_epoch)
                super().setup_data()
        else:
            super().setup_data()


class StepValue(_ResultMetric):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Every `self.log` calls this, and the stock one takes as long as a small layer."""
        is_there = self.is_tensor and not self.meta.on_epoch and args == (self.value.device,)
        return self if is_there else super().to(*args, **kwargs)


class StepValues(_ResultCollection):
    def __setitem__(self, key: str, value: _ResultMetric) -> None:
        value.__class__ = StepValue
        super().__setitem__(key, value)


def take_over_loop(
    trainer: Trainer,
    before_reload: Callable[[int], None] = lambda epoch: None,
    before_fetch: Callable[[int], None] = lambda batch_idx: None,
) -> None:
    """Make the epoch loop seekable."""
    trainer.fit_loop.__class__ = FitLoop
    vars(trainer.fit_loop)["before_reload"] = before_reload
    trainer.fit_loop.epoch_loop.__class__ = EpochLoop
    vars(trainer.fit_loop.epoch_loop)["before_fetch"] = before_fetch
    trainer.fit_loop.epoch_loop._results.__class__ = StepValues


def give_back_loop(trainer: Trainer) -> None:
    take_over_loop(trainer)
    trainer.fit_loop.epoch_loop.batches_to_skip = 0  # type: ignore[attr-defined]


def leaving_signals_alone(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning's SIGTERM handler would replace ours."""
    return _replaced(trainer._signal_connector, "register_signal_handlers", lambda: None)


def loop_state(epoch: int, global_step: int, logger_step: int, batches: int) -> dict[str, Any]:
    """The fit loop's counters, as `checkpoint["loops"]["fit_loop"]` holds them."""
    steps = _progress(global_step)
    return {
        "epoch_progress": _progress(epoch, current=epoch),
        "epoch_loop.state_dict": {"_batches_that_stepped": logger_step},
        "epoch_loop.batch_progress": _progress(batches) | {"is_last_batch": False},
        "epoch_loop.manual_optimization.optim_step_progress": steps,
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": steps}
        },
    }


def stock_counters(checkpoint: dict[str, Any]) -> tuple[int, int, int]:
    """Of a stock checkpoint: the epoch, the batches done in it, and the logger's step."""
    if not (loop := checkpoint.get("loops", {}).get("fit_loop")):
        return checkpoint.get("epoch", 0), 0, checkpoint["global_step"]
    epochs, progress = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    batches, step = progress["current"], loop["epoch_loop.state_dict"]["_batches_that_stepped"]
    is_after_batch = 0 < batches["processed"] == batches["ready"]
    if is_after_batch and epochs["processed"] < epochs["started"]:
        step += step < checkpoint["global_step"]  # Lightning counts it after the batch's hooks
    if is_after_batch and progress["is_last_batch"]:
        return epochs["started"], 0, step
    return max(0, epochs["started"] - 1), batches["processed"], step


def set_counters(
    trainer: Trainer, epoch: int, global_step: int, logger_step: int, batches: int | None = None
) -> None:
    batches = logger_step * trainer.accumulate_grad_batches if batches is None else batches
    state = loop_state(epoch, global_step, logger_step, batches)
    fit, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit._load_from_state_dict(state, "")
    epochs._load_from_state_dict(state, "epoch_loop.")
    for name in ("automatic_optimization", "manual_optimization"):
        getattr(epochs, name)._load_from_state_dict(state, f"epoch_loop.{name}.")


@contextmanager
def as_if_in_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress = trainer.fit_loop.epoch_progress.current
    real = progress.state_dict()
    progress.load_state_dict(_tally(epoch))
    try:
        yield
    finally:
        progress.load_state_dict(real)


def reload_interval(trainer: Trainer) -> int:
    return trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]


def training_loaders(trainer: Trainer) -> list[Any]:
    """However `train_dataloader` nested or combined them."""
    combined = trainer.fit_loop._combined_loader
    return getattr(combined, "flattened", [])


def is_fetching(trainer: Trainer) -> bool:
    """Whether it is the fit loop that reads a training loader, and not the user's code."""
    hook = trainer.lightning_module._current_fx_name
    return trainer.training and hook in (None, "configure_optimizers")


def training_iterator(trainer: Trainer) -> object:
    """A new object whenever Lightning starts over with all the training loaders."""
    return getattr(trainer.fit_loop._combined_loader, "_iterator", None)


def val_loaders(trainer: Trainer) -> list[Any]:
    """Those of a fit. There are none until it first needs them."""
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return getattr(combined, "flattened", [])


def scoring_loaders(trainer: Trainer) -> list[Any]:
    """Those of the validation, test or prediction that is under way."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return getattr(combined, "flattened", [])


def steps_per_epoch(trainer: Trainer) -> float:
    """Also while the optimizers are being built. Infinite for a stream of unknown length."""
    trainer.fit_loop.setup_data()
    steps = trainer.num_training_batches / trainer.accumulate_grad_batches
    return steps if steps == math.inf else math.ceil(steps)


def start_at(trainer: Trainer, epoch: int) -> None:
    """Make a fresh fit begin as if `epoch` epochs had been trained."""
    steps = epoch * int(steps_per_epoch(trainer))
    set_counters(trainer, epoch, steps, steps)


def set_max_epochs(trainer: Trainer, count: int) -> None:
    trainer.fit_loop.max_epochs = count


def skip_batches(trainer: Trainer, count: int) -> None:
    """Begin the coming epoch at this `batch_idx`. The loader does its own seeking."""
    assert isinstance(trainer.fit_loop.epoch_loop, EpochLoop)
    trainer.fit_loop.epoch_loop.batches_to_skip = count


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def batches_trained(trainer: Trainer) -> int:
    """Over all epochs. With `check_val_every_n_epoch=None`, validation goes by this count."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def is_due_for_logging(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (logger_step(trainer) + 1) % every == 0


def resize_epoch(trainer: Trainer, batches: int) -> None:
    """Before an epoch that has another number of batches than the last."""
    fit: Any = trainer.fit_loop
    fit.max_batches = _parse_num_batches(
        RunningStage.TRAINING, batches, trainer.limit_train_batches
    )
    fit._combined_loader.limits = [fit.max_batches]
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
        trainer.val_check_batch = max(1, int(fit.max_batches * trainer.val_check_interval))


def validate_after_this_batch(trainer: Trainer) -> None:
    trainer.check_val_every_n_epoch = trainer.val_check_batch = 1


def stop_after_this_batch(trainer: Trainer) -> None:
    """And validate, whatever the least length that was asked for."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    validate_after_this_batch(trainer)


def validate_now(trainer: Trainer) -> None:
    """Within a fit, between two of its hooks."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def validation_counters(trainer: Trainer) -> dict[int, int]:
    """For each loader, the step under which `on_step=True` logs next. Changing it has effect."""
    return trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader


def logs_validation_steps(trainer: Trainer) -> bool:
    results = trainer.fit_loop.epoch_loop.val_loop._results
    return any(result.meta.on_step for result in results.values())


def logged_names(trainer: Trainer) -> list[str]:
    """The current loop's epoch scores, also in a sanity check of several loaders."""
    results: Any = trainer._results or {}
    named = (results._forked_name(r, False) for r in results.values() if r.meta.on_epoch)
    return sorted({name for pair in named for name in pair})


def is_logged_by_module(trainer: Trainer, name: str) -> bool:
    results = (trainer._results or {}).values()
    return any(r.meta.name == name and r.meta.fx != "on_before_optimizer_step" for r in results)


def saved_averages(trainer: Trainer) -> list[dict[str, Any]]:
    """This epoch's running averages for `self.log(name, tensor, on_epoch=True)` in training."""
    return [
        {
            "arguments": {name: getattr(meta, name) for name in LOG_ARGUMENTS}
            | {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
            | {"rank_zero_only": meta.sync.rank_zero_only},
            "state": dict(result.metric_state),
        }
        for _, result in sorted(trainer.fit_loop._results.items())
        if result.is_tensor and (meta := result.meta).on_epoch and not result.has_reset
    ]


def restore_averages(trainer: Trainer, saved: list[dict[str, Any]], is_mid_epoch: bool) -> None:
    results, device = trainer.fit_loop._results, trainer.strategy.root_device
    for average in saved:
        given, state = average["arguments"], average["state"]
        # Without syncing, as another rank may not have logged it.
        value, key = state["value"].to(device), f"{given['fx']}.{given['name']}"
        results.pop(key, None)
        results.log(value=value, batch_size=1, **given | {"sync_dist": False})
        sync = results[key].meta.sync
        sync.fn, sync.should = trainer.strategy.reduce, given["sync_dist"]
        vars(results[key]).update({name: part.to(device) for name, part in state.items()})
        results[key]._forward_cache = None
    if is_mid_epoch:  # or the next `self.log` would take this for the epoch's first batch
        trainer._logger_connector._first_loop_iter = False


def forget_logged(trainer: Trainer, hook: str) -> None:
    trainer.fit_loop._results.reset(metrics=False, fx=hook)


def logged_averages(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """The current loop's running averages for `self.log(name, tensor, on_epoch=True)`."""
    for result in (trainer._results or {}).values():
        if result.is_tensor and result.meta.on_epoch:
            yield result.meta.name, result


def average_over_ranks(trainer: Trainer) -> None:
    """As if every such average had been logged with `sync_dist=True`. All ranks must call it.

    They are matched by name, so one that only some ranks logged holds nobody up.
    """
    results = {
        key: result
        for key, result in (trainer._results or {}).items()
        if result.is_tensor and result.meta.on_epoch
        if not (result.has_reset or result.meta.sync.rank_zero_only)
    }
    own = {key: [part.cpu() for part in r.metric_state.values()] for key, r in results.items()}
    ranks = [own] * trainer.world_size
    torch.distributed.all_gather_object(ranks, own)
    for key, result in results.items():
        values, *counts = map(torch.stack, zip(*(r[key] for r in ranks if key in r), strict=True))
        pooled = values.sum() / counts[0].sum() if counts else result.meta.reduce_fx(values)
        result._computed = torch.as_tensor(pooled).to(result.value.device)


def at_epoch_ends(trainer: Trainer, action: Callable[[], None]) -> None:
    """Before Lightning reads epoch averages: after the steps, and after the epoch-end hooks."""
    connector = trainer._logger_connector
    for name in ("epoch_end_reached", "on_epoch_end"):

        def hooked(name: str = name) -> None:
            action()
            getattr(type(connector), name)(connector)

        setattr(connector, name, hooked)


def lend_loggers(trainer: Trainer, loggers: Sequence[Logger]) -> None:
    """The module finds them as `self.loggers`, and what it gives `self.log` does not go there."""
    trainer.loggers = list(loggers)
    trainer._logger_connector.log_metrics = lambda *_, **__: None  # type: ignore[method-assign]


def stop_workers(loader: DataLoader) -> None:
    _shutdown_workers_and_reset_iterator(loader)


def _tally(count: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), count)


def _progress(total: int, current: int = 0) -> dict[str, Any]:
    return {"total": _tally(total), "current": _tally(current)}
