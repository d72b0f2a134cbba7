"""When to save, and what goes with the weights."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.format import FORMAT_VERSION, KEY, MANY_METRICS, rank_steps
from onward.engine.checkpoint.monitor import choose_monitor, direction
from onward.engine.checkpoint.store import Retention, Store
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.errors import UserError, argument, require_logged
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.open_run import OpenRun
from onward.engine.resume.lightning_internals import logged_names
from onward.engine.resume.signals import Stopped, stop_request
from onward.engine.run import Run
from onward.engine.text import some

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cadence:
    """When to save, apart from after a best score and at the end."""

    every_n_steps: int | None = None
    every_n_epochs: int | None = None
    every_n_minutes: float | None = None

    def is_due(self, steps: range, epochs_just_done: int, seconds_unsaved: float) -> bool:
        """`steps` are the unsaved ones. With several optimizers, a batch takes more than one."""
        if (every := self.every_n_steps) and steps.stop // every > steps.start // every:
            return True
        if (every := self.every_n_epochs) and epochs_just_done and epochs_just_done % every == 0:
            return True
        return bool(self.every_n_minutes and seconds_unsaved >= 60 * self.every_n_minutes)


class Checkpointer(ModelCheckpoint):
    """Writes one file a step; `last` and `best` are further names for those files.

    It acts only while it is `saving`. Afterwards it still tells the paths and the best score.
    """

    monitor: str

    def __init__(
        self,
        folder: Path,
        cadence: Cadence,
        retention: Retention,
        monitor: str | None,
        mode: str | None,
    ) -> None:
        if monitor and not (mode := mode or direction(monitor)):
            raise UserError(
                f"The name {monitor} does not tell whether lower or higher is better.",
                f"Add {argument('mode', 'min')} or {argument('mode', 'max')}.",
            )
        self.store = Store(Run(folder).checkpoints)
        super().__init__(self.store.folder, monitor=monitor or "", mode=mode or "min")
        self.cadence, self.retention = cadence, retention
        self.validations: dict[int, dict[str, float]] = {}
        self._given_mode, self._requires_monitor = mode, bool(monitor)
        self._is_saving = self._lacks_monitor = self._has_new_score = False
        self._saved_step, self._saved_at = 0, time.monotonic()

    @contextmanager
    def saving(self, opened: OpenRun, writer: DurableWriter) -> Iterator[None]:
        self.run, self.description, self.writer = opened.run, opened.description, writer
        self._is_saving, self._finished, self.validations = True, False, {}
        # A monitor that nobody asked for need not be logged.
        if "checkpoint.monitor" in self.description["settings"].get("resolved", ()):
            self._requires_monitor = False
        if opened.checkpoint:
            self._take_over(opened.checkpoint.ours)
            self._publish(opened.checkpoint.step)
        try:
            yield
        finally:
            writer.teardown()  # so that a run that fails reports what is saved
            self._is_saving = False
            del self.writer  # and with it a copy of the weights

    # The stock class saves in these hooks, where a step's work is not yet complete.
    setup = Callback.setup
    on_train_batch_end = Callback.on_train_batch_end
    on_exception = Callback.on_exception
    # Its state holds absolute paths. Ours goes under the checkpoint's `onward` key.
    state_dict = Callback.state_dict
    load_state_dict = Callback.load_state_dict

    def is_due(self, trainer: Trainer, batch_idx: int) -> bool:
        self.writer.raise_if_failed()
        step, seconds = trainer.global_step, time.monotonic() - self._saved_at
        epochs = trainer.current_epoch if batch_idx == 0 else 0
        if self.cadence.is_due(range(self._saved_step, step), epochs, seconds):
            return True
        return self._has_new_score and step in self.validations and step in self._best_steps(step)

    def save(self, trainer: Trainer) -> None:
        step = trainer.global_step
        best, metrics = self._publish(step)
        summary = {"global_step": step, "saved_step": step, "best_step": best, "metrics": metrics}
        then = partial(self._after_write, self._ranking(), summary)
        trainer.save_checkpoint(
            self.store.path(step), weights_only=False, storage_options={"then": then}
        )
        self._saved_step, self._saved_at, self._has_new_score = step, time.monotonic(), False

    def users_best(self, trainer: Trainer) -> str:
        """The best file of a ModelCheckpoint whose monitor this could not follow, if any."""
        saver: Any = trainer.checkpoint_callback
        is_other = getattr(saver, "monitor", None) not in (None, self.monitor)
        return saver.best_model_path if is_other and not self._requires_monitor else ""

    def wait(self) -> None:
        self.writer.wait()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_saving:
            return
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if self.monitor and (trainer.enable_validation or not self.monitor.startswith("val")):
            self._say_rule()
        elif not trainer.enable_validation:
            log.info("The best checkpoint will be the last, as there is no validation.")
        self.writer.infinite_by_design = {
            name
            for name, buffer in pl_module.named_buffers()
            if not (is_lazy(buffer) or buffer.isfinite().all())
        }

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_saving:
            return
        logged = {*trainer.callback_metrics, *logged_names(trainer)}
        if not (self.monitor or trainer.sanity_checking):
            self._choose_monitor(trainer, logged)
        if self.monitor.startswith("val") or not trainer.sanity_checking:
            self._require_monitor(logged)
        if not trainer.sanity_checking:
            self._record(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Without validation, a training metric may choose the best."""
        if self._is_saving and not trainer.enable_validation:
            if self._requires_monitor and not self.monitor.startswith("val"):
                self._require_monitor(set(trainer.callback_metrics))
            if self.monitor in trainer.callback_metrics:
                self._record(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_saving:
            self._finished = True
            self.save(trainer)
            self.wait()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not (self._is_saving and KEY in checkpoint):
            return
        csv = next(logger for logger in trainer.loggers if isinstance(logger, MetricsCsv))
        checkpoint[KEY].update(
            self.description,
            format_version=FORMAT_VERSION,
            monitor=self.monitor,
            mode=self.mode,
            keep_best=self.retention.keep_best,
            metrics=self.validations.get(trainer.global_step, {}),
            validations=self.validations,
            metric_rows=csv.synced_rows(),
            finished=self._finished,
        )

    def _take_over(self, saved: dict[str, Any]) -> None:
        self.validations = dict(saved["validations"])
        if not self.monitor and saved["monitor"]:
            self.monitor, self.mode = saved["monitor"], self._given_mode or saved["mode"]
        tasks = (ours.get("task", {}) for ours in (saved, self.description))
        was, now = ((task.get("fingerprint"), task.get("counts", {}).get("val")) for task in tasks)
        if self.validations and was != now:
            self.validations = {}
            log.info("Earlier scores are of other data, so the best checkpoint is chosen anew.")

    def _publish(self, step: int) -> tuple[int | None, dict[str, float]]:
        """Set what programs read from a ModelCheckpoint. Returns the best step and its scores."""
        best = next(iter(self._best_steps(step)), None)
        metrics = {} if best is None else self.validations[best]
        self.last_model_path, self.best_model_path = str(self.store.last), str(self.store.best)
        self.best_model_score = torch.tensor(metrics[self.monitor]) if metrics else None
        return best, metrics

    def _record(self, trainer: Trainer) -> None:
        self._has_new_score = True
        self.validations = {step: self._brief(m) for step, m in self.validations.items()}
        self.validations[trainer.global_step] = {
            name: float(value)
            for name, value in sorted(trainer.callback_metrics.items())
            if (name.startswith("val") or name == self.monitor) and math.isfinite(value)
        }

    def _choose_monitor(self, trainer: Trainer, logged: set[str]) -> None:
        """What the user's ModelCheckpoint watches, or else the validation loss."""
        savers: list[Any] = trainer.checkpoint_callbacks
        if own := next((s for s in savers if getattr(s, "monitor", None) in logged), None):
            self.monitor, self.mode = own.monitor, self._given_mode or own.mode
        elif monitor := choose_monitor(logged_names(trainer)):
            self.monitor, self.mode = monitor, self._given_mode or direction(monitor) or "min"
        if self.monitor:
            self._say_rule()

    def _say_rule(self) -> None:
        extreme = "lowest" if self.mode == "min" else "highest"
        rule = f"the one with the {extreme} {self.monitor} (mode {self.mode})"
        log.info("The best checkpoint will be %s.", rule)

    def _require_monitor(self, logged: set[str]) -> None:
        """A stock Trainer needs none, so a run that was given none goes on without."""
        if self._requires_monitor:
            require_logged(argument("monitor"), self.monitor, logged)
        elif self.monitor not in logged and not self._lacks_monitor:
            self._lacks_monitor = True
            log.warning(
                "No logged metric is plainly the validation loss, so the best checkpoint is simply "
                "the last. To choose by one, set %s. Logged: %s.",
                argument("monitor"),
                some(sorted(logged), 20) or "nothing",
            )

    def _brief(self, metrics: dict[str, float]) -> dict[str, float]:
        """Of an earlier validation. Its own checkpoint has the scores of each class."""
        if len(metrics) <= MANY_METRICS:
            return metrics
        return {k: v for k, v in metrics.items() if k.count("/") <= 1 or k == self.monitor}

    def _ranking(self) -> list[int]:
        return rank_steps(self.validations, self.monitor, self.mode)

    def _best_steps(self, step: int) -> list[int]:
        return self.retention.best([*self.store.steps(), self._saved_step, step], self._ranking())

    def _after_write(self, ranking: list[int], summary: dict[str, Any]) -> None:
        """Runs on the writer's thread, once the new file is safe."""
        self.store.settle(ranking, self.retention)
        self.run.update(**summary)


class SafePoints(Callback):
    """Saves and stops just before the first batch of an optimizer step, or after a validation.

    By then validation, schedulers and EMA have all finished with the step before.
    """

    def __init__(self, checkpointer: Checkpointer, world: World, deadline: float) -> None:
        self.checkpointer, self.world, self.deadline = checkpointer, world, deadline
        self._has_trained = self._has_validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The weights that have this score are saved before the next step changes them."""
        self._has_validated = not trainer.sanity_checking

    def reached(self, trainer: Trainer, batch_idx: int) -> None:
        """Between two batches."""
        starts_step = self._has_trained and batch_idx % trainer.accumulate_grad_batches == 0
        is_safe, self._has_trained, self._has_validated = (
            starts_step or self._has_validated,
            True,
            False,
        )
        if not is_safe:
            return
        # Ranks get signals at different moments and read different clocks, so they must agree.
        signal_number, time_is_up, is_due = self.world.all_max(
            stop_request.signal_number,
            time.time() >= self.deadline,
            self.world.is_rank_zero and self.checkpointer.is_due(trainer, batch_idx),
        )
        if signal_number or time_is_up or is_due:
            self.checkpointer.save(trainer)
        if signal_number or time_is_up:
            self.checkpointer.wait()
            self.world.barrier()  # a launcher ends every rank as soon as one has left
            raise Stopped(signal_number)
