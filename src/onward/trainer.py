"""`onward.Trainer`: Lightning's Trainer, whose runs resume to the same bits."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import Checkpoint as Saver
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.types import EVAL_DATALOADERS, TRAIN_DATALOADERS

from onward.engine import console
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.checkpointer import Cadence, Checkpointer, SafePoints
from onward.engine.checkpoint.store import ALIASES, Retention, open_checkpoint
from onward.engine.checkpoint.writer import DurableWriter, writing_durably
from onward.engine.diagnose.guard import NonFiniteGuard
from onward.engine.diagnose.incident import Investigator
from onward.engine.drill.callback import Drill, drill_arguments
from onward.engine.drill.course import Order
from onward.engine.errors import OnwardError
from onward.engine.hardware import slurm
from onward.engine.hardware.devices import device_name
from onward.engine.hardware.launch import joining, stopping_with_ranks
from onward.engine.hardware.strategies import make_resumable
from onward.engine.hardware.world import World
from onward.engine.lightning_alias import refuse_other_package
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.open_run import OpenRun, RunOwner, open_run
from onward.engine.other_warnings import without_advice_on_the_engine
from onward.engine.resume import lightning_internals
from onward.engine.resume.exact import ExactResume, HookSeeds
from onward.engine.resume.metric_state import CountOnce
from onward.engine.resume.seeding import keeping_random_state, seed_set_by_user
from onward.engine.resume.signals import Stopped, stop_request
from onward.engine.resume.stock_callbacks import with_resume_helpers
from onward.engine.resume.wrapping import wrapping_loaders

STEPS_BETWEEN_SYNCS = 50


class Trainer(lightning_internals.OpenTrainer):
    """Takes Lightning's arguments too. The run lies in `default_root_dir`.

    `fit(model, ckpt_path="last")` starts that run, or continues it after any kind of stop.

    Args:
        seed: Decides the order of the data and every random number in training. By default it is
            the seed that the script has set, or else 0.
        save_every_n_steps: Also save at these optimizer steps.
        save_every_n_epochs: Save after this many epochs. A new best score and the end of the run
            are always saved.
        save_every_n_minutes: Also save once this much time has passed since the last save.
        monitor: The logged metric that chooses the best checkpoint. By default it is what your
            ModelCheckpoint watches, or else the validation loss.
        mode: Whether the lowest or the highest `monitor` is best. By default its name decides.
        keep_last: How many of the newest checkpoints stay: 2 or more, or -1 for all.
        keep_best: How many of the best checkpoints stay, or -1 for all.
        mirror: A folder or an fsspec URL that the run is copied to, and is continued from.
        sharded_checkpoints: Under FSDP, each rank writes its own part of a checkpoint.
        split_batches: Take a loader's batch as that of a whole optimizer step, and divide it among
            the processes and `accumulate_grad_batches`. "unless_divided" does not divide it twice
            where your code has divided its `batch_size` by `world_size`.
        check_finite_every_n_steps: How often to look for a non-finite loss, gradient or weight.
            By default at every step on a CPU, and at every 50th on a GPU. 0 turns it off.
        allow_data_change: Continue a run whose training data has changed.
        owner: The command that has opened the run. `onward.instantiate(cfg.trainer)` sets it.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        save_every_n_steps: int | None = None,
        save_every_n_epochs: int | None = 1,
        save_every_n_minutes: float | None = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        keep_last: int = 2,
        keep_best: int = 2,
        mirror: str | None = None,
        sharded_checkpoints: bool = False,
        split_batches: bool | Literal["unless_divided"] = False,
        check_finite_every_n_steps: int | None = None,
        allow_data_change: bool = False,
        owner: RunOwner | None = None,
        strategy: str | Strategy = "auto",
        callbacks: list[Callback] | Callback | None = None,
        enable_checkpointing: bool | None = None,
        use_distributed_sampler: bool = True,
        **kwargs: Any,
    ) -> None:
        callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
        has_saver = any(isinstance(callback, Saver) for callback in callbacks)
        self._drill, self._owner = Order.given(), owner
        if self._drill and not console.owns_process:
            mirror = None
            kwargs.update(drill_arguments(self._drill))
        super().__init__(
            strategy="ddp" if strategy == "fsdp" else strategy,  # ours is FSDP2, on DDP's launcher
            callbacks=callbacks,
            enable_checkpointing=enable_checkpointing if has_saver else False,
            use_distributed_sampler=use_distributed_sampler,
            **kwargs,
        )
        make_resumable(self.strategy, strategy == "fsdp", sharded_checkpoints)
        if type(self.profiler) is PassThroughProfiler:
            self.profiler = NoProfiler()
        self.use_distributed_sampler, self.split_batches = use_distributed_sampler, split_batches
        self.mirror, self.allow_data_change = mirror, allow_data_change
        self.check_finite_every_n_steps = check_finite_every_n_steps
        self.seed = seed or 0
        self.ranks_draw_apart = False
        """Whether the script has given its ranks different seeds, or none."""
        self.scorings_done = 0
        """Calls of `validate` and `test`. As in Lightning, each has other random numbers."""
        self._has_seed, self._has_finished = seed is not None, False
        self._checkpointer = Checkpointer(
            Path(self.default_root_dir),
            Cadence(save_every_n_steps, save_every_n_epochs, save_every_n_minutes),
            Retention(keep_last, keep_best),
            monitor,
            mode,
        )
        if enable_checkpointing is not False and not (self.fast_dev_run or self.barebones):
            self.callbacks.append(self._checkpointer)

    @property
    def world(self) -> World:
        return self.strategy.world  # type: ignore[attr-defined]

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: TRAIN_DATALOADERS | LightningDataModule | None = None,
        val_dataloaders: EVAL_DATALOADERS | None = None,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | os.PathLike | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. A stop signal saves the run, and then raises `SystemExit(128 + signal)`.

        Args:
            model: The module to train.
            train_dataloaders: The training loaders, unless a module provides them.
            val_dataloaders: The validation loaders, unless a module provides them.
            datamodule: A data module that provides the loaders.
            ckpt_path: "last" starts or continues the run. A file or a run folder is the start of a
                new run, and may come from a stock Trainer. None starts a run in a folder with none.
            weights_only: False lets a stock checkpoint run pickled code.
        """
        if self._drill and not console.owns_process:
            ckpt_path = "last"
        data = train_dataloaders, val_dataloaders, datamodule
        refuse_other_package(model, *data, *self.callbacks)
        if self._owner:
            own = train_dataloaders if isinstance(train_dataloaders, LightningDataModule) else None
            if not (ckpt_path := self._owner.begin(self, model, own or datamodule, ckpt_path)):
                return
        try:
            with stopping_with_ranks(self.strategy):
                super().fit(model, *data, cast(Path, ckpt_path), weights_only)
        except Stopped as stop:
            if self.is_global_zero:
                slurm.requeue_if_asked(lightning_internals.cluster_of(self), stop.signal_number)
            if stop.signal_number == signal.SIGINT and hasattr(sys, "ps1"):
                raise KeyboardInterrupt from None  # as a notebook expects
            raise

    def test(
        self,
        model: LightningModule | None = None,
        dataloaders: EVAL_DATALOADERS | LightningDataModule | None = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[Mapping[str, float]]:
        """As Lightning's. In a command, the scores of `ckpt_path="best"` become the run's own."""
        if self._owner and ckpt_path == "best":
            scores = self._owner.test(model, datamodule if dataloaders is None else dataloaders)
            if scores is not None:
                return [scores]
        return super().test(model, dataloaders, ckpt_path, verbose, datamodule, weights_only)

    @contextmanager
    def on_each_rank(self, ckpt_path: Any, weights_only: bool | None) -> Iterator[Any]:
        """Put the engine around one fit, validation, test or prediction, and take it off again."""
        if isinstance(self.strategy, DDPStrategy):
            self.strategy.set_world_ranks()  # a forked rank still takes itself for the first
        with (
            console.speaking(self.is_global_zero),
            without_advice_on_the_engine(),
            joining(self.strategy),
            lightning_internals.leaving_signals_alone(self),
            writing_durably(self.strategy) as writer,
        ):
            self.ranks_draw_apart = len(set(self.world.all_gather(torch.initial_seed()))) > 1
            if not self._has_seed:
                self.seed = self.world.broadcast(seed_set_by_user() or 0)
            if not self.training:
                call = self._scoring(ckpt_path, writer)
            elif self.fast_dev_run or not (ckpt_path or self._checkpointer in self.callbacks):
                call = self._running(ExactResume(self.seed, self.world))  # it leaves nothing behind
            else:
                call = self._fitting(ckpt_path, weights_only, writer)
            with call as path:
                yield path

    @contextmanager
    def _fitting(
        self, ckpt_path: Any, weights_only: bool | None, writer: DurableWriter
    ) -> Iterator[str | None]:
        # A second fit goes on with the weights that the model has now, as it does in Lightning.
        keeps_weights, self._has_finished = self._has_finished and not ckpt_path, False
        with stop_request.listening(), self._opening(ckpt_path, weights_only) as opened:
            saved = opened.checkpoint.ours if opened.checkpoint else {}
            if not self._has_seed and saved.get("seed") is not None:
                self.seed = saved["seed"]
            opened.description["seed"] = self.seed
            csv = MetricsCsv(opened.run.metrics_file, saved.get("metric_rows", 0))
            self.loggers = [*(one for one in self.loggers if not isinstance(one, MetricsCsv)), csv]
            if self._checkpointer not in self.callbacks:
                self.callbacks.append(self._checkpointer)

            writer.verified = None if keeps_weights else opened.checkpoint
            changes = opened.settings_changed, opened.allow_data_change
            resume = ExactResume(self.seed, self.world, writer.verified, *changes)
            safe_points = SafePoints(self._checkpointer, self.world, opened.deadline)
            resume.at_safe_points.append(safe_points.reached)
            callbacks = with_resume_helpers(self.callbacks, opened)
            if self._drill:
                callbacks.insert(0, drill := Drill(self._drill, self.callbacks))
                resume.at_safe_points.append(drill.between_batches)
            with (
                self._checkpointer.saving(opened, writer),
                self._running(resume, [safe_points, *callbacks, *self._guard(opened)]),
            ):
                opened.checkpoint = None  # its memory is freed once it has been loaded
                yield str(writer.verified.path) if writer.verified else None
            self._has_finished = True
            (late_signal,) = self.world.all_max(stop_request.signal_number)
        if late_signal:  # it came after the last safe point
            raise Stopped(late_signal)

    @contextmanager
    def _opening(self, ckpt_path: Any, weights_only: bool | None) -> Iterator[OpenRun]:
        """The first rank locks the run and finds its checkpoint, and tells the others."""
        if isinstance(ckpt_path, OpenRun):  # its owner has done so, and closes it too
            yield ckpt_path
            return
        if not ckpt_path and (self.global_step or slurm.is_restart()):
            ckpt_path = "last"
        environment = {
            "device": device_name(self.strategy.root_device.type),
            "processes": self.world_size,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
        }
        folder, path = Path(self.default_root_dir), ckpt_path and str(ckpt_path)
        opening = open_run(folder, path, self.mirror, environment, weights_only)
        with ExitStack() as held:
            opened = self._from_first_rank(partial(held.enter_context, opening))
            opened.allow_data_change = self.allow_data_change
            yield opened

    @contextmanager
    def _scoring(self, ckpt_path: Any, writer: DurableWriter) -> Iterator[Any]:
        if ckpt_path == "best":
            ckpt_path = self._checkpointer.users_best(self) or ckpt_path
        if ckpt_path in ALIASES or (ckpt_path and Path(ckpt_path).is_dir()):
            find = partial(open_checkpoint, str(ckpt_path), self.default_root_dir)
            ckpt_path = self._from_first_rank(lambda: find().path)
            writer.verified, ckpt_path = read_checkpoint(ckpt_path), str(ckpt_path)
        if self.predicting:
            with wrapping_loaders(self):
                yield ckpt_path
            return
        with self._running(HookSeeds(self.seed, self.world)):
            yield ckpt_path
        self.scorings_done += 1

    @contextmanager
    def _running(self, first: HookSeeds, callbacks: Sequence[Callback] = ()) -> Iterator[None]:
        """`first` seeds and restores before any other callback. Those that save come last."""
        users, others = self.callbacks, [*(callbacks or self.callbacks), CountOnce()]
        self.callbacks = [first, *sorted(others, key=lambda one: isinstance(one, Saver))]
        try:
            with (
                keeping_random_state(self.seed, self.strategy.root_device),
                wrapping_loaders(self, first if isinstance(first, ExactResume) else None),
            ):
                yield
        finally:
            self.callbacks = users

    def _guard(self, opened: OpenRun) -> list[Callback]:
        if (every := self.check_finite_every_n_steps) is None:
            every = 1 if self.strategy.root_device.type == "cpu" else STEPS_BETWEEN_SYNCS
        kept = {key: opened.description[key] for key in ("settings", "task")}
        folder = opened.run.folder / "non-finite"
        investigator = Investigator(self.world, self.seed, folder, kept, opened.replay_command)
        return [NonFiniteGuard(every, self.world, investigator)] if every else []

    def _from_first_rank(self, find: Callable[[], Any]) -> Any:
        """What only the first rank may look up. If that fails, every rank raises the error."""
        found = None
        try:
            found = find() if self.is_global_zero else None
        except OnwardError as error:
            self.world.broadcast(error)
            raise
        if isinstance(told := self.world.broadcast(found), OnwardError):
            raise told
        return found if self.is_global_zero else told


class NoProfiler(PassThroughProfiler):
    """The stock one makes a generator for every hook of every callback, at every step."""

    def profile(self, action_name: str) -> Any:
        return nullcontext(action_name)
