"""What src/train.py is given on each rank, and the way there."""

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.strategies import Strategy

from onward.config.build import build, locate
from onward.config.request import PROGRAM
from onward.config.schema import AUTO
from onward.config.stored import cannot_continue
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import renamed
from onward.engine.checkpoint.store import Store
from onward.engine.console import silenced
from onward.engine.diagnose import step_checks
from onward.engine.diagnose.guard import NonFiniteGuard
from onward.engine.diagnose.incident import Investigator
from onward.engine.diagnose.preflight import Preflight
from onward.engine.errors import UserError
from onward.engine.hardware.devices import versions
from onward.engine.hardware.graph_replay import GraphReplay
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.memory import release_memory
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.resume.differences import StockDifferences, is_onwards
from onward.engine.resume.exact import ExactResume
from onward.engine.resume.seeding import RandomState
from onward.engine.resume.signals import Stopped, stop_request
from onward.engine.resume.stock_callbacks import with_escorts
from onward.engine.secrets import masked_description
from onward.launch import outcome
from onward.launch import trainer as building
from onward.launch.budgeting import ending
from onward.launch.hardware import check_batch, environment, resolve_hardware
from onward.launch.parts import Parts, builds_late
from onward.launch.planning import RunPlan
from onward.launch.tasks import scoring_parts
from onward.launch.trials import advising_on_memory, task_after_trials
from onward.task import Task

CHEAP_CHECKS = {"value ranges": step_checks.value_ranges, "parameters": step_checks.optimized}
STEPS_BETWEEN_SYNCS = 50
ALL_RANKS = "averages_over_ranks"


class Launch:
    """One rank's view of a new run, a resume or a fork."""

    def __init__(self, plan: RunPlan, world: World, task: Task[Any]) -> None:
        self._plan, self.world, self.task = plan, world, task
        self.config, self.run = plan.config, plan.run
        self.optimizer = building.optimizer_factory(self.config)
        self.scheduler = building.scheduler_factory(self.config)
        self.is_complete = plan.way_to_train_on() is not None
        self.changes = task.changes_since(plan.before) if plan.before else {}
        """The settings that make this launch differ from an unbroken run."""
        self.allows_other_data = self.config.allow_data_change or any(
            key.startswith("data.") for key in self.changes
        )
        saved = plan.checkpoint.ours if plan.checkpoint else {}
        self._as_first_released = len(saved.get("ranks", ())) > 1 and ALL_RANKS not in saved
        self._random_state: RandomState | None = None
        self.deadline = plan.request.started + self.config.trainer.max_seconds

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one to resume from, until `running` hands it to the Trainer."""
        return self._plan.checkpoint

    def require_fit(self, model: LightningModule) -> None:
        """Refuse to resume with a model that cannot take the checkpoint's weights."""
        if (stored := self.checkpoint) is None:
            return
        weights, has_other_versions = model.state_dict(), stored.ours["versions"] != versions()
        if builds_late(model) and not has_other_versions:
            return  # the strategy checks, once the model is whole
        checkpoint = self._plan.checkpoint = renamed(stored, model)
        if (misfits := checkpoint.misfits(weights)) and not builds_late(model):
            code = "the model code" + " or a library's version" * has_other_versions
            raise cannot_continue(f"{'; '.join(self.changes.values()) or code} ({misfits[0]})")
        is_reordered = has_other_versions and list(stored.contents["state_dict"]) != list(weights)
        if checkpoint is not stored or is_reordered:
            # After a change, the optimizer's moments are matched by name and not by place.
            self.changes["weights"] = "the names or the order of the model's weights"

    def describe(self, data: LightningDataModule, model: LightningModule) -> dict[str, Any]:
        """What goes into every checkpoint beside the state."""
        is_marked = self.world.size > 1 and not self._as_first_released
        return ({ALL_RANKS: True} if is_marked else {}) | {
            "settings": self._plan.stored_settings(),
            "seed": self.config.seed,
            "task": masked_description(self.task.describe(data, model)),
            "versions": versions(),
            "environment": environment(self.config),
        }

    def trainer_arguments(self) -> dict[str, Any]:
        arguments = building.trainer_arguments(self.config, self.world, self.run.folder)
        if "checkpoint.monitor" not in self.config.resolved:
            # One validation batch up front shows whether a typed monitor is ever logged.
            arguments["num_sanity_val_steps"] = self.config.trainer.num_sanity_val_steps or 1
        has_bar = any(isinstance(callback, ProgressBar) for callback in self._callbacks)
        return arguments | {"enable_progress_bar": has_bar}

    def strategy(self, resume: ExactResume, writer: CheckpointIO) -> Strategy:
        """It wraps the loaders, so that they start where `resume` says."""
        seeking = {"start": resume.position, "stream_state": resume.stream_state}
        strategy = building.build_strategy(self.config, self.world, writer, **seeking)
        strategy.batch_size = self.config.data.batch_size
        strategy.as_first_released = self._as_first_released
        return strategy

    def callbacks(self) -> list[Callback]:
        """Those that the settings ask for, and for a user's module, one that says what differs."""
        is_own = not is_onwards(locate(self.config.model.target, "model._target_"))
        replay = [GraphReplay()] if self.config.cuda_graph else []
        differences = [StockDifferences()] if is_own else []
        return [*self._callbacks, *replay, *ending(self._plan, self.world), *differences]

    @cached_property
    def _callbacks(self) -> list[Callback]:
        return with_escorts(building.chosen_callbacks(self.config), self.run, self.config.id)

    def guards(self, data: LightningDataModule, model: LightningModule) -> list[Callback]:
        """The doctor's cheap checks and the non-finite guard, unless `guard.*` turns them off."""
        config, guard = self.config, self.config.guard
        guards: list[Callback] = []
        if guard.preflight:
            guards.append(Preflight(CHEAP_CHECKS, config.checkpoint.least_kept))
        if guard.enabled:
            investigator = Investigator(
                self.world,
                config.seed,
                self.run.folder / "non-finite",
                {key: self.describe(data, model)[key] for key in ("settings", "task")},
                lambda path: self._plan.request.command("doctor", f"replay={path}"),
            )
            usual = 1 if config.trainer.accelerator == "cpu" else STEPS_BETWEEN_SYNCS
            every = usual if guard.every_n_steps == AUTO else guard.every_n_steps
            guards.append(NonFiniteGuard(every, self.world, investigator))
        return guards

    def loggers(self) -> list[Logger]:
        """Those under `logger`, then metrics.csv, each set to carry on from the checkpoint."""
        saved = self.checkpoint.ours if self.checkpoint else {}
        csv = MetricsCsv(self.run.metrics_file, rows=saved.get("metric_rows", 0))
        offer = {
            "folder": self.run.folder,
            "run_id": self.config.id,
            "first_step": saved.get("logger_step", 0),
            "settings": self._plan.stored_settings(),
        }
        nodes = (self.config.logger or {}).items()
        return [*(build(node, f"logger.{name}", offer) for name, node in nodes if node), csv]

    def begin(self, data: LightningDataModule, model: LightningModule) -> None:
        """Every setting has been accepted by now, so they become the run's own."""
        self._random_state = RandomState.now()
        if self.world.is_rank_zero:
            description = self.task.describe(data, model)
            outcome.announce_start(self._plan, description, list(self.changes.values()))

    @contextmanager
    def running(self) -> Iterator[Path | None]:
        """Yields `ckpt_path`. Meanwhile a stop signal waits for the next safe point."""
        path = self.checkpoint.path if self.checkpoint else None
        self._plan.checkpoint = None  # its memory is freed once the Trainer has the contents
        with stop_request.deferred():
            yield path
        if signal_number := self.world.all_max(stop_request.signal_number)[0]:
            raise Stopped(signal_number)  # it came after the last safe point

    def finish(self, trainer: Trainer, data: LightningDataModule, model: LightningModule) -> None:
        """Score the test split once, with the best checkpoint, and close the run."""
        store, best, step = Store(self.run.checkpoints), None, 0
        if self.world.is_rank_zero and (newest := store.newest()):
            best, step = store.repair(newest), newest.step
        if (path := self.world.broadcast(best.path if best else None)) is None:
            raise UserError(
                "Training ended without a checkpoint.",
                "Keep trainer.fit and the Checkpointer in train.py.",
            )
        best, parts = best or read_checkpoint(path), Parts(self.task, data, model)
        parts.random_state = self._random_state
        if self.config.trainer.is_sharded:  # FSDP cannot be undone, so the model is built anew
            release_memory()
            with silenced():
                parts = scoring_parts(self.config, best)
        scores = parts.score(self.world, best, ["test"] if self.config.test else [], after=trainer)
        if self.world.is_rank_zero:
            for logger in trainer.loggers if scores else []:
                logger.log_metrics(scores, step=step)
                logger.finalize("success")
            outcome.announce_finish(self._plan, parts, step, best, scores)


def lead(plan: RunPlan) -> None:
    """The first rank: resolve the hardware, then start or meet the other ranks."""
    if plan.is_closed():
        follow()  # under torchrun, the others are waiting for word
        outcome.say_nothing_to_do(plan)
        building.catch_up_trackers(plan.config, plan.run)
        return
    with outcome.recording(plan):
        plan.config = resolve_hardware(plan.config, plan.before)
        check_batch(plan.config)
        run_together(_work, plan, plan.config.trainer.local_size)


def follow() -> None:
    """Any other rank of torchrun or srun: it gets its plan from the first."""
    run_together(_work, None)


def _work(world: World, plan: RunPlan | None) -> None:
    if plan is None:
        return
    with outcome.explained(plan, world), advising_on_memory(plan):
        program = runpy.run_path(str(plan.request.program or PROGRAM))
        task = task_after_trials(world, plan)
        plan.config = task.config
        if not world.broadcast(plan.is_closed()):  # its length may have been open until now
            program["train"](Launch(plan, world, task))
        elif world.is_rank_zero:
            outcome.say_nothing_to_do(plan)
