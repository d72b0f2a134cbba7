"""What src/train.py is given on each rank, and the way there."""

import runpy
from functools import cached_property
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from onward.config.build import build
from onward.config.request import PROGRAM
from onward.config.schema import AUTO
from onward.config.stored import cannot_continue
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import renamed
from onward.engine.checkpoint.store import Store
from onward.engine.console import silenced
from onward.engine.diagnose import step_checks
from onward.engine.diagnose.preflight import Preflight
from onward.engine.errors import UserError
from onward.engine.hardware.devices import versions
from onward.engine.hardware.graph_replay import GraphReplay
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.memory import DeviceReport, release_memory
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.open_run import OpenRun
from onward.engine.progress import Progress, Vitals
from onward.engine.recipe.ends import ValidateLast
from onward.engine.recipe.schedule import PlateauWatch
from onward.engine.resume.seeding import RandomState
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
        self._random_state: RandomState | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one to resume from, until `begin` hands it to the Trainer."""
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

    def trainer_arguments(self) -> dict[str, Any]:
        """From `trainer.*`, `checkpoint.*` and `guard.*`."""
        config, saving, guard = self.config, self.config.checkpoint, self.config.guard
        arguments = building.trainer_arguments(config, self.world, self.run.folder)
        if "checkpoint.monitor" not in config.resolved:
            # One validation batch up front shows whether a typed monitor is ever logged.
            arguments["num_sanity_val_steps"] = config.trainer.num_sanity_val_steps or 1
        checks = None if guard.every_n_steps == AUTO else guard.every_n_steps
        return arguments | {
            "save_every_n_steps": saving.every_n_steps,
            "save_every_n_epochs": saving.every_n_epochs,
            "save_every_n_minutes": saving.every_n_minutes,
            "monitor": saving.monitor,
            "mode": saving.mode,
            "keep_last": saving.keep_last,
            "keep_best": saving.keep_best,
            "sharded_checkpoints": saving.sharded,
            "check_finite_every_n_steps": checks if guard.enabled else 0,
            "enable_progress_bar": any(isinstance(one, ProgressBar) for one in self._chosen),
        }

    def callbacks(self) -> list[Callback]:
        """Those under `callbacks`, and those that other settings stand for."""
        config, saving = self.config, self.config.checkpoint
        return [
            *self._chosen,
            *[GraphReplay()] * config.cuda_graph,
            *ending(self._plan, self.world),
            ValidateLast(),
            *[Preflight(CHEAP_CHECKS, saving.least_kept)] * config.guard.preflight,
            PlateauWatch(),
            Vitals(),
            Progress(saving.monitor, show_bar=bool(config.trainer.enable_progress_bar)),
            DeviceReport(self.world),
        ]

    @cached_property
    def _chosen(self) -> list[Callback]:
        return building.chosen_callbacks(self.config)

    def loggers(self) -> list[Logger]:
        """Those under `logger`, each set to carry on from the checkpoint."""
        saved = self.checkpoint.ours if self.checkpoint else {}
        offer = {
            "folder": self.run.folder,
            "run_id": self.config.id,
            "first_step": saved.get("logger_step", 0),
            "settings": self._plan.stored_settings(),
        }
        nodes = (self.config.logger or {}).items()
        loggers = [build(node, f"logger.{name}", offer) for name, node in nodes if node]
        if self.is_complete:  # so there will be no fit to add it
            loggers.append(MetricsCsv(self.run.metrics_file, saved["metric_rows"]))
        return loggers

    def begin(self, data: LightningDataModule, model: LightningModule) -> OpenRun:
        """Every setting has been accepted by now, so they become the run's own."""
        plan, task = self._plan, self.task.describe(data, model)
        self._random_state = RandomState.now()
        if self.world.is_rank_zero:
            outcome.announce_start(plan, task, list(self.changes.values()))
        description = {
            "settings": plan.stored_settings(),
            "task": masked_description(task),
            "versions": versions(),
            "environment": environment(self.config),
        }
        checkpoint, plan.checkpoint = plan.checkpoint, None  # the Trainer frees its memory
        has_other_data = any(key.startswith("data.") for key in self.changes)
        return OpenRun(
            self.run,
            checkpoint,
            description,
            settings_changed=bool(self.changes),
            allow_data_change=self.config.allow_data_change or has_other_data,
            deadline=plan.request.started + self.config.trainer.max_seconds,
            replay_command=lambda path: plan.request.command("doctor", f"replay={path}"),
        )

    def finish(self, trainer: Trainer, data: LightningDataModule, model: LightningModule) -> None:
        """Score the test split once, with the best checkpoint, and close the run."""
        store, best, step = Store(self.run.checkpoints), None, 0
        if self.world.is_rank_zero and (newest := store.newest()):
            best, step = store.repair(newest), newest.step
        if (path := self.world.broadcast(best.path if best else None)) is None:
            raise UserError(
                "Training ended without a checkpoint.",
                "Keep trainer.fit(..., ckpt_path=run) in train.py.",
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
