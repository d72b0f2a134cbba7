"""When to save, and what goes with the weights."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.format import FORMAT_VERSION, KEY, MANY_METRICS, rank_steps
from onward.engine.checkpoint.store import Retention, Store
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.errors import require_logged
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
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

    def is_due(self, step: int, epochs_just_done: int | None, seconds_unsaved: float) -> bool:
        counts = ((step, self.every_n_steps), (epochs_just_done or None, self.every_n_epochs))
        if any(every and done is not None and done % every == 0 for done, every in counts):
            return True
        return bool(self.every_n_minutes and seconds_unsaved >= 60 * self.every_n_minutes)


class Checkpointer(ModelCheckpoint):
    """Writes one file a step; `last` and `best` are further names for those files."""

    monitor: str

    def __init__(
        self,
        run: Run,
        writer: DurableWriter,
        cadence: Cadence,
        retention: Retention,
        monitor: str,
        mode: str,
        description: dict[str, Any],
    ) -> None:
        super().__init__(run.checkpoints, monitor=monitor, mode=mode)
        self.run, self.store, self.writer = run, Store(run.checkpoints), writer
        self.cadence, self.retention = cadence, retention
        self.description = description
        self.validations: dict[int, dict[str, float]] = {}
        self._saved_step, self._saved_at, self._finished = 0, time.monotonic(), False
        self._lacks_monitor = False

    # The stock class saves in these hooks, where a step's work is not yet complete.
    setup = Callback.setup
    on_train_batch_end = Callback.on_train_batch_end
    on_train_epoch_end = Callback.on_train_epoch_end
    on_exception = Callback.on_exception
    # Its state holds absolute paths. Ours goes under the checkpoint's `onward` key.
    state_dict = Callback.state_dict
    load_state_dict = Callback.load_state_dict

    def is_due(self, trainer: Trainer, batch_idx: int) -> bool:
        self.writer.raise_if_failed()
        step, unsaved = trainer.global_step, time.monotonic() - self._saved_at
        if self.cadence.is_due(step, trainer.current_epoch if batch_idx == 0 else None, unsaved):
            return True
        return step in self.validations and step in self._best_steps(step)

    def save(self, trainer: Trainer) -> None:
        step = trainer.global_step
        best = next(iter(self._best_steps(step)), None)
        metrics = {} if best is None else self.validations[best]
        summary = {"global_step": step, "saved_step": step, "best_step": best, "metrics": metrics}
        then = partial(self._after_write, self._ranking(), summary)
        trainer.save_checkpoint(
            self.store.path(step), weights_only=False, storage_options={"then": then}
        )
        self._saved_step, self._saved_at = step, time.monotonic()
        self.last_model_path, self.best_model_path = str(self.store.last), str(self.store.best)
        self.best_model_score = torch.tensor(metrics[self.monitor]) if metrics else None

    def wait(self) -> None:
        self.writer.wait()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        extreme = "lowest" if self.mode == "min" else "highest"
        rule = f"the one with the {extreme} {self.monitor} (mode {self.mode})"
        last = "the last, as there is no validation"
        log.info("The best checkpoint will be %s.", rule if trainer.enable_validation else last)
        self.writer.infinite_by_design = {
            name
            for name, buffer in pl_module.named_buffers()
            if not (is_lazy(buffer) or buffer.isfinite().all())
        }

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics
        if self.monitor.startswith("val") or not trainer.sanity_checking:
            self._require_monitor([*logged, *logged_names(trainer)])
        if not trainer.sanity_checking:
            self.validations = {step: self._brief(m) for step, m in self.validations.items()}
            self.validations[trainer.global_step] = {
                name: float(value)
                for name, value in sorted(logged.items())
                if (name.startswith("val") or name == self.monitor) and math.isfinite(value)
            }

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finished = True
        self.save(trainer)
        self.wait()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        csv = next(logger for logger in trainer.loggers if isinstance(logger, MetricsCsv))
        checkpoint.setdefault(KEY, {}).update(
            self.description,
            format_version=FORMAT_VERSION,
            monitor=self.monitor,
            mode=self.mode,
            metrics=self.validations.get(trainer.global_step, {}),
            validations=self.validations,
            metric_rows=csv.synced_rows(),
            finished=self._finished,
        )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.validations = dict(checkpoint[KEY]["validations"])
        tasks = (ours.get("task", {}) for ours in (checkpoint[KEY], self.description))
        was, now = ((task.get("fingerprint"), task.get("counts", {}).get("val")) for task in tasks)
        if self.validations and was != now:
            self.validations = {}
            log.info("Earlier scores are of other data, so the best checkpoint is chosen anew.")

    def _require_monitor(self, logged: list[str]) -> None:
        """A stock Trainer needs none, so a run that was given none goes on without."""
        if "checkpoint.monitor" not in self.description.get("settings", {}).get("resolved", ()):
            require_logged("checkpoint.monitor", self.monitor, set(logged))
        elif self.monitor not in logged and not self._lacks_monitor:
            self._lacks_monitor = True
            log.warning(
                "No logged metric is plainly the validation loss, so the best checkpoint is simply "
                "the last. To choose by one, set checkpoint.monitor. Logged: %s.",
                some(sorted(set(logged)), 20) or "nothing",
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
    """Saves and stops just before the first batch of an optimizer step.

    By then validation, schedulers and EMA have all finished with the step before, and no gradient
    is half accumulated. This is a callback of its own because Lightning runs checkpoint callbacks
    last, after other callbacks have begun on the next batch.
    """

    def __init__(self, checkpointer: Checkpointer, team: World, deadline: float = math.inf) -> None:
        self.checkpointer, self.team, self.deadline = checkpointer, team, deadline
        self._step = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 and not trainer.sanity_checking:
            self._step = -1  # the starting weights have a score, so they are worth saving

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        # Ranks get signals at different moments and read different clocks, so they must agree.
        signal_number, time_is_up, is_due = self.team.all_max(
            stop_request.signal_number,
            time.time() >= self.deadline,
            self.team.is_rank_zero and self.checkpointer.is_due(trainer, batch_idx),
        )
        if signal_number or time_is_up or is_due:
            self.checkpointer.save(trainer)
        if signal_number or time_is_up:
            self.checkpointer.wait()
            self.team.barrier()  # a launcher ends every rank as soon as one has left
            raise Stopped(signal_number)
