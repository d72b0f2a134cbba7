"""Every reliance on Lightning's private layout. pyproject.toml bounds the version for this file.

Lightning guesses from saved counters what a restart has to repeat, and guesses wrong in the middle
of an epoch. So it is never told that it restarts: its counters are set from the position, and it
runs an ordinary epoch that happens to begin at a later batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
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


class EpochLoop(_TrainingEpochLoop):
    batches_to_skip = 0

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


def take_over_loop(trainer: Trainer, before_reload: Callable[[int], None] = lambda _: None) -> None:
    """Make the epoch loop seekable, and keep Lightning's SIGTERM handler from replacing ours."""
    trainer.fit_loop.__class__ = FitLoop
    vars(trainer.fit_loop)["before_reload"] = before_reload
    trainer.fit_loop.epoch_loop.__class__ = EpochLoop
    trainer.fit_loop.epoch_loop._results.__class__ = StepValues
    leave_signals_alone(trainer)


def leave_signals_alone(trainer: Trainer) -> None:
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def loop_state(epoch: int, global_step: int, logger_step: int, accumulation: int) -> dict[str, Any]:
    """The fit loop's counters, as `checkpoint["loops"]["fit_loop"]` holds them."""
    steps = _progress(global_step)
    return {
        "epoch_progress": _progress(epoch, current=epoch),
        "epoch_loop.state_dict": {"_batches_that_stepped": logger_step},
        "epoch_loop.batch_progress": _progress(logger_step * accumulation)
        | {"is_last_batch": False},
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


def set_counters(trainer: Trainer, epoch: int, global_step: int, logger_step: int) -> None:
    state = loop_state(epoch, global_step, logger_step, trainer.accumulate_grad_batches)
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
    return trainer.num_training_batches / trainer.accumulate_grad_batches


def start_at(trainer: Trainer, epoch: int) -> None:
    """Make a fresh fit begin as if `epoch` epochs had been trained."""
    steps = epoch * math.ceil(steps_per_epoch(trainer))
    set_counters(trainer, epoch, steps, steps)


def set_max_epochs(trainer: Trainer, count: int) -> None:
    trainer.fit_loop.max_epochs = count


def skip_batches(trainer: Trainer, count: int) -> None:
    """Begin the coming epoch at this `batch_idx`. The loader does its own seeking."""
    assert isinstance(trainer.fit_loop.epoch_loop, EpochLoop)
    trainer.fit_loop.epoch_loop.batches_to_skip = count


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_due_for_logging(trainer: Trainer) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (logger_step(trainer) + 1) % every == 0


def validate_on_whole_steps(trainer: Trainer) -> None:
    """Weights must not change between a validation and the save that follows it."""
    if isinstance(trainer.val_check_batch, int) and trainer.val_check_interval != 1.0:
        trainer.val_check_batch += -trainer.val_check_batch % trainer.accumulate_grad_batches


def resize_epoch(trainer: Trainer, batches: int) -> None:
    """Before an epoch that has another number of batches than the last."""
    fit: Any = trainer.fit_loop
    fit.max_batches = _parse_num_batches(
        RunningStage.TRAINING, batches, trainer.limit_train_batches
    )
    fit._combined_loader.limits = [fit.max_batches]
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(fit.max_batches * trainer.val_check_interval))
        validate_on_whole_steps(trainer)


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
