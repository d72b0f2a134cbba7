"""Every reliance on Lightning's private layout. pyproject.toml bounds the version for this file.

Lightning guesses from saved counters what a restart has to repeat, and guesses wrong in the middle
of an epoch. So it is never told that it restarts: its counters are set from the position, and it
runs an ordinary epoch that happens to begin at a later batch.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from torch.utils.data import DataLoader


class EpochLoop(_TrainingEpochLoop):
    batches_to_skip = 0

    def reset(self) -> None:
        super().reset()
        self.batch_progress.current.load_state_dict(_tally(self.batches_to_skip))
        self.batches_to_skip = 0

    def _broadcast_sigterm_tensor(self) -> None:
        """Skip it: it syncs the GPU on every batch, and SafePoints handles signals."""


def take_over_loop(trainer: Trainer) -> None:
    """Make the epoch loop seekable, and keep Lightning's SIGTERM handler from replacing ours."""
    trainer.fit_loop.epoch_loop.__class__ = EpochLoop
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


def set_counters(trainer: Trainer, epoch: int, global_step: int, logger_step: int) -> None:
    state = loop_state(epoch, global_step, logger_step, trainer.accumulate_grad_batches)
    fit, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit._load_from_state_dict(state, "")
    epochs._load_from_state_dict(state, "epoch_loop.")
    for name in ("automatic_optimization", "manual_optimization"):
        getattr(epochs, name)._load_from_state_dict(state, f"epoch_loop.{name}.")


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


def validate_after_this_batch(trainer: Trainer) -> None:
    trainer.check_val_every_n_epoch = trainer.val_check_batch = 1


def logged_averages(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """The current loop's running averages for `self.log(name, tensor, on_epoch=True)`."""
    for result in (trainer._results or {}).values():
        if result.is_tensor and result.meta.on_epoch:
            yield result.meta.name, result


def average_over_ranks(trainer: Trainer) -> None:
    """As if every such average had been logged with `sync_dist=True`."""
    for _, average in logged_averages(trainer):
        if not average.has_reset:
            sync = average.meta.sync
            asked, sync.should = sync.should, True
            average.compute()  # kept until the next update
            sync.should = asked


def lend_loggers(trainer: Trainer, loggers: Sequence[Logger]) -> None:
    """The module finds them as `self.loggers`, and what it gives `self.log` does not go there."""
    trainer.loggers = list(loggers) or trainer.loggers
    trainer._logger_connector.log_metrics = lambda *_, **__: None  # type: ignore[method-assign]


def stop_workers(loader: DataLoader) -> None:
    _shutdown_workers_and_reset_iterator(loader)


def _tally(count: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), count)


def _progress(total: int, current: int = 0) -> dict[str, Any]:
    return {"total": _tally(total), "current": _tally(current)}
