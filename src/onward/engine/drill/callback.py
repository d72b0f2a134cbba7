"""The callback that shortens a drill's runs, notes each step, and has them killed."""

import json
import math
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor
from torch.optim import Optimizer

from onward.engine.attributes import is_restored_elsewhere, is_users, reachable, users_objects
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.checkpointer import Checkpointer
from onward.engine.checkpoint.compare import digest_of, digests
from onward.engine.checkpoint.encoding import CONTENT, KEPT, UNSAVED, Encoder
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.drill.course import (
    ATTRIBUTE,
    BATCH,
    BUFFER,
    CHECKPOINT,
    END,
    GRADIENT,
    LOSS,
    STATE,
    WEIGHT,
    WORK,
    Course,
    Order,
    Save,
)
from onward.engine.files import write_text
from onward.engine.resume.lightning_internals import training_loaders
from onward.engine.resume.signals import kill_self
from onward.engine.torch_internals import named_tensors

SECONDS_TO_BE_KILLED = 10
EPOCHS_IF_UNKNOWN = 3
ENGINE = "onward.engine."
MOST_BYTES = 2**22


class NoTracker(DummyLogger):
    """Takes the place of the user's loggers, and any call to them."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = str(folder)

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir


def drill_arguments(order: Order) -> dict[str, Any]:
    """For a script's Trainer, which must leave the real run's folder and trackers alone."""
    return {"default_root_dir": order.folder, "logger": NoTracker(order.folder), "max_time": None}


class Drill(Callback):
    """Epochs get shorter, but not fewer: schedules and callbacks count on `max_epochs`.

    The process ends in here, as nothing that a program does with its trained model may happen.
    """

    def __init__(self, order: Order, callbacks: Iterable[Callback]) -> None:
        kinds = (kind for kind in map(type, callbacks) if not kind.__module__.startswith(ENGINE))
        self.order, self.course = order, Course(callbacks=[kind.__name__ for kind in kinds])
        self._work: dict[str, str] = {}
        self._is_doomed = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        savers: list[Any] = trainer.checkpoint_callbacks
        self._checkpointer = next(saver for saver in savers if isinstance(saver, Checkpointer))
        folder, save = self.order.folder, trainer.save_checkpoint
        for number, saver in enumerate(savers):
            if not Path(getattr(saver, "dirpath", folder) or "").is_relative_to(folder):
                saver.dirpath = str(folder / f"checkpoints-{number}")

        def save_inside(filepath: str | Path, *arguments: Any, **options: Any) -> None:
            if not (path := Path(filepath)).is_relative_to(folder):
                path = folder / "checkpoints-other" / path.name
            save(path, *arguments, **options)

        vars(trainer)["save_checkpoint"] = save_inside
        self._shorten(trainer)

    def _shorten(self, trainer: Any) -> None:
        self._own_limit, self._accumulation = (
            trainer.limit_train_batches,
            trainer.accumulate_grad_batches,
        )
        self._max_epochs = _limit(trainer.max_epochs)  # before a callback adds one, as SWA does
        known = self._max_epochs if self._max_epochs < math.inf else EPOCHS_IF_UNKNOWN
        steps = max(2, math.ceil(self.order.steps / min(self.order.epochs, known)))
        is_longer = (
            isinstance(self._own_limit, float) or steps * self._accumulation < self._own_limit
        )
        if is_longer and self.order.cuts_epochs:
            trainer.limit_train_batches = steps * self._accumulation
        if isinstance(trainer.val_check_interval, int):
            trainer.val_check_interval = min(trainer.val_check_interval, 2 * self._accumulation)
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and min(
            trainer.check_val_every_n_epoch, 2
        )
        trainer.limit_val_batches = trainer.limit_val_batches and 2
        trainer.log_every_n_steps = 1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._began = trainer.global_step, time.monotonic()
        self._whole_epoch, self._is_first = self._steps_of_a_whole_epoch(trainer), True
        if (short := trainer.num_training_batches // self._accumulation) < self._whole_epoch:
            self.course.cut_epochs_to = int(short)
        self.course.processes, self.course.validates = trainer.world_size, trainer.enable_validation

    def between_batches(self, trainer: Trainer, batch_idx: int) -> None:
        step, course, is_new = trainer.global_step, self.course, trainer.global_step != self._step
        if is_new or self._is_first:
            self._note_state(trainer)
        if is_new:
            self._count_step(trainer)
            if trainer.strategy.broadcast(self._ends_here(trainer)):  # clocks differ
                course.cut_at = step
                self._checkpointer.save(trainer)
                self._end(trainer)
            course.saves.append(Save(step, trainer.current_epoch, batch_idx == 0))
            if step in (self.order.kills or ()):
                self._is_doomed = True
                self._checkpointer.save(trainer)
                self._checkpointer.wait()
        course.epochs, self._is_first = trainer.current_epoch + 1, False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._note_work({BATCH: batch_state(batch)})

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._note_work({LOSS: loss})

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        named = pl_module.named_parameters()
        self._note_work({GRADIENT + name: p.grad for name, p in named if id(p) in held})

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._is_doomed:
            self._await_kill(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._step:
            self._note_state(trainer)
            self._count_step(trainer)
        self.course.stopped_early = trainer.should_stop
        self._checkpointer.on_train_end(trainer, pl_module)
        self._end(trainer)

    def _note_work(self, pieces: dict[str, Any]) -> None:
        for name, digest in digests(pieces, self.order.folder).items():
            self._work[name] = self._work.get(name, "") + digest  # of each batch of the step

    def _note_state(self, trainer: Trainer) -> None:
        """After a resume this replaces the state that was saved with the state that came back."""
        if self._work:
            self._write(trainer, WORK, self._work)
        state, self._work = other_state(trainer) | saved_state(trainer), {}
        self._write(trainer, STATE, digests(state, self.order.folder))

    def _write(self, trainer: Trainer, phase: int, fingerprint: dict[str, str]) -> None:
        self.order.fingerprints.mkdir(exist_ok=True)
        name = f"{trainer.global_step}-{phase}-{trainer.global_rank}.json"
        (self.order.fingerprints / name).write_text(json.dumps(fingerprint))

    def _end(self, trainer: Trainer) -> None:
        self._checkpointer.wait()
        if trainer.is_global_zero:
            last = read_checkpoint(self._checkpointer.store.path(trainer.global_step)).contents
            pieces = digests(last, self.order.folder).items()
            self._write(trainer, END, {CHECKPOINT + name: digest for name, digest in pieces})
        self.course.is_over, self.course.monitor = True, self._checkpointer.monitor
        self._await_kill(trainer)

    def _await_kill(self, trainer: Trainer) -> None:
        """The drill kills the launcher first, which would else restart the ranks or go on."""
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            write_text(self.order.course_file, self.course.model_dump_json())
        time.sleep(SECONDS_TO_BE_KILLED)
        kill_self()  # a rank on another node is out of its reach

    def _count_step(self, trainer: Trainer) -> None:
        """Also measures the configured run: `max_steps` counts each optimizer's steps."""
        course, self._step = self.course, trainer.global_step
        course.steps += 1
        most = _limit(trainer.max_steps) * course.steps / trainer.global_step
        epochs = most / self._whole_epoch if self._whole_epoch < math.inf else math.inf
        course.run_epochs = _whole(min(self._max_epochs, epochs))
        course.run_steps = _whole(min(self._max_epochs * self._whole_epoch, most))

    def _ends_here(self, trainer: Trainer) -> bool:
        if (order := self.order).kills is not None:
            return trainer.global_step >= _limit(order.cut_at)
        epochs = min(order.epochs, _limit(self.course.run_epochs))
        # A run that is wanted up to max_epochs ends by itself, after any epoch that was added.
        is_through = epochs <= trainer.current_epoch and epochs < self._max_epochs
        is_late = order.seconds is not None and time.monotonic() - self._began >= order.seconds
        return self.course.steps >= order.steps and (is_through or is_late)

    def _steps_of_a_whole_epoch(self, trainer: Trainer) -> float:
        if trainer.num_training_batches < trainer.limit_train_batches:  # the data ends first
            return max(1, trainer.num_training_batches // self._accumulation)
        try:
            batches: float = max(map(len, training_loaders(trainer)))
        except TypeError:  # a stream
            batches = math.inf
        limit = self._own_limit
        batches = batches * limit if isinstance(limit, float) else min(batches, limit)
        return max(1, batches // self._accumulation) if batches < math.inf else batches


def _limit(count: int | None) -> float:
    """Lightning writes no limit as None or -1."""
    return count if count and count > 0 else math.inf


def _whole(count: float) -> int | None:
    return math.ceil(count) if count < math.inf else None


def saved_state(trainer: Any) -> dict[str, Any]:
    """What is in the `state_dict`s, with each cause before its effects."""
    weights = dict(trainer.lightning_module.named_parameters(remove_duplicate=False))
    state, data = trainer.lightning_module.state_dict(), trainer.datamodule
    buffers = state if trainer.is_global_zero else {}  # every step copies those to the other ranks
    return {
        "datamodule": data.state_dict() if data else {},
        "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},
        **{BUFFER + name: value for name, value in buffers.items() if name not in weights},
        "precision": trainer.precision_plugin.state_dict(),
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        **{WEIGHT + name: value for name, value in state.items() if name in weights},
    }


def other_state(trainer: Any) -> dict[str, str]:
    """The attributes of the user's objects, and the variables of the user's Python modules."""
    files = {name: code for name, code in list(sys.modules.items()) if is_users(name)}
    files.pop("__mp_main__", None)  # another name of the script
    roots = {name: SimpleNamespace(**vars(files[name])) for name in sorted(files)}
    found = list(reachable(users_objects(trainer) | roots, is_restored_elsewhere(trainer)))
    module, state = trainer.lightning_module, {}
    saved = module.state_dict().keys()
    weights = (tensor for name, tensor in named_tensors(module) if name in saved)
    encoder = Encoder({path: value for path, value, _ in found}, weights)
    for path, value, in_data in found:
        for name, part in encoder.parts_of(value).items():
            where = path if name == CONTENT else f"{path}.{name}"
            stored = encoder.part(part, where, name == CONTENT, MOST_BYTES, in_data)
            if ".grad." not in f"{where}." and stored not in (None, KEPT, UNSAVED):
                state[ATTRIBUTE + where] = _with_digests(stored)
    return state


def batch_state(batch: Any) -> str:
    return _with_digests(Encoder({}).part(batch, "batch", False, math.inf, False))


def _with_digests(stored: Any) -> str:
    return repr(map_tensors(stored, lambda _, tensor: digest_of(tensor)))
