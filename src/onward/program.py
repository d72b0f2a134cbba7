"""What surrounds the function in src/train.py: its ranks, and the start and the end of its run."""

import logging
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger

from onward import folds, outcome
from onward.building import ModelAndData, builds_late, model_of, overriding, scoring_parts
from onward.config.build import build
from onward.config.hardware import check_batch, environment, resolve_hardware
from onward.config.request import PROGRAM, PROGRAMS, Program, Request
from onward.config.resume_point import intent_of, mirror_at
from onward.config.run_plan import RunPlan
from onward.config.schema import AUTO
from onward.config.settings import DataSettings, ModelSettings, Settings, TrainerSettings
from onward.config.stored import cannot_continue, course_changes
from onward.config.trainer import catch_up_trackers, chosen_callbacks, trainer_arguments
from onward.engine.budget import Budget
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import Checkpoint, training_weights
from onward.engine.checkpoint.mirror import Claimant, MirrorTaken, Uploader, forget_claim
from onward.engine.checkpoint.renaming import renamed
from onward.engine.checkpoint.store import Store
from onward.engine.console import silenced
from onward.engine.diagnose import step_checks
from onward.engine.diagnose.preflight import Preflight
from onward.engine.errors import UserError
from onward.engine.hardware.cuda_graphs import GraphReplay
from onward.engine.hardware.devices import versions
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.memory import DeviceReport, release_memory
from onward.engine.hardware.world import World
from onward.engine.loggers.csv import MetricsCsv
from onward.engine.open_run import OpenRun
from onward.engine.progress import Progress, Vitals
from onward.engine.recipe.ends import EndStep, ValidateLast
from onward.engine.recipe.schedule import PlateauWatch
from onward.engine.resume.seeding import RandomState
from onward.engine.secrets import masked_description
from onward.task import Task
from onward.trials import advising_on_memory, task_after_trials

log = logging.getLogger(__name__)
CHEAP_CHECKS = {"value ranges": step_checks.value_ranges, "parameters": step_checks.optimized}
LEAST_CLOSING = 2.0  # seconds of a budget that are kept for the test and the report
_current: "Launch | None" = None


def instantiate(node: Any, **arguments: Any) -> Any:
    """Build what a part of the settings describes, inside a function under `@onward.main`.

    `cfg.data` and `cfg.model` give the data module and the module. `cfg.trainer` gives the
    Trainer's arguments. Any other node with a `_target_` gives that object, and a group of such
    nodes gives a list. Only these last two take `arguments`, for their constructors.
    """
    if _current is None:
        raise UserError(
            "onward.instantiate works only in a function under @onward.main.",
            "Elsewhere, call the class itself.",
        )
    return _current.instantiate(node, arguments)


class Launch:
    """The training context of one rank: a new run, a resume or a fork."""

    def __init__(self, plan: RunPlan, world: World, task: Task[Any]) -> None:
        self.plan, self.world, self.task, self.run = plan, world, task, plan.run
        self._data: Any = None
        self._model: Any = None
        self._fitted: ModelAndData | None = None
        self._test_scores: dict[str, float] | None = None

    @property
    def config(self) -> Settings:
        return self.plan.config

    def instantiate(self, node: Any, arguments: dict[str, Any]) -> Any:
        if arguments and isinstance(node, DataSettings | ModelSettings | TrainerSettings):
            raise UserError(
                f"onward.instantiate cannot be given {', '.join(arguments)} for this node: the run "
                "would not store it, and other commands would build something else.",
                "Set it in the configs, or type it as a key.",
            )
        if isinstance(node, DataSettings):
            self._data = self.task.build_data()
            return self._data
        if isinstance(node, ModelSettings):
            self._model = model_of(self.task, self._data or self.instantiate(self.config.data, {}))
            return self._model
        if isinstance(node, TrainerSettings):
            return self._trainer_arguments()
        if node is not None and not isinstance(node, Mapping):
            node = node.to_dict()
        if node and "_target_" in node:
            return build(node, "the node", **arguments)
        if node and node == self.config.callbacks:
            return list(self._chosen)
        if node and node == self.config.logger:
            return self._loggers()
        return [build(part, name, **arguments) for name, part in (node or {}).items() if part]

    def begin(
        self, trainer: Any, model: LightningModule, data: Any, ckpt_path: Any
    ) -> OpenRun | None:
        """As the fit starts. None if the run was stopped after its last step."""
        if self._fitted or ckpt_path != self.config.ckpt_path:
            raise UserError(
                "A program under @onward.main fits once, with ckpt_path=cfg.ckpt_path.",
                "Choose the checkpoint in the command. For a second stage, start another run with "
                "model.weights=RUN.",
            )
        if data is not self._data or self._model not in model.modules():
            raise UserError(
                "`fit` is given a model or data that did not come from onward.instantiate, so "
                "`eval` and `export` would rebuild something else.",
                "Name your classes as model._target_ and data._target_ in the configs.",
            )
        plan = self.plan
        is_complete, changes = plan.extend_run_hint() is not None, self._changes(model)
        trainer.callbacks = [
            *self.task.callbacks(data, model),
            *trainer.callbacks,
            *self._helpers(),
        ]
        task = self.task.describe(data, model)
        self._trainer, self._fitted = (
            trainer,
            ModelAndData(self.task, data, model, RandomState.now()),
        )
        if self.world.is_rank_zero:  # every setting has been accepted by now
            outcome.announce_start(plan, task, list(changes.values()))
        checkpoint, plan.checkpoint = plan.checkpoint, None  # the Trainer frees its memory
        if checkpoint and is_complete:
            rows = checkpoint.ours["metric_rows"]
            trainer.loggers = [*trainer.loggers, MetricsCsv(self.run.metrics_file, rows)]
            # The code after `fit` finds the weights that training left.
            self._fitted.load(checkpoint, self.world)
            model.load_state_dict(training_weights(checkpoint.contents), strict=False)
            return None
        description = {
            "settings": plan.stored_settings(),
            "task": masked_description(task),
            "versions": versions(),
            "environment": environment(self.config),
        }
        has_other_data = any(key.startswith("data.") for key in changes)
        return OpenRun(
            self.run,
            checkpoint,
            description,
            settings_changed=bool(changes),
            allow_data_change=self.config.allow_data_change or has_other_data,
            deadline=plan.request.started + self.config.trainer.max_seconds,
            replay_command=lambda path: plan.request.command("doctor", f"replay={path}"),
        )

    def test(self, model: LightningModule | None, data: Any) -> dict[str, float] | None:
        """With the best checkpoint, and alike after any resume. None if these were not fitted."""
        fitted = self._fitted
        if not fitted or model not in (None, fitted.model) or data not in (None, fitted.data):
            return None
        parts, best, _ = self._best
        callbacks = overriding(self._trainer.callbacks, "on_test_")
        self._test_scores = parts.score(self.world, best, ["test"], self._trainer, callbacks)
        return self._test_scores

    def finish(self) -> None:
        """Once the program has returned: record the scores, and write the report."""
        (parts, best, step), scores = self._best, self._test_scores or {}
        if self._test_scores is None:
            parts.load(best, self.world)
        if self.world.is_rank_zero:
            for logger in self._trainer.loggers if scores else []:
                logger.log_metrics(scores, step=step)
                logger.finalize("success")
            outcome.announce_finish(self.plan, parts, step, best, scores)

    @cached_property
    def _best(self) -> tuple[ModelAndData, Checkpoint, int]:
        """What scores the best checkpoint, that checkpoint, and the run's last step."""
        store, best, step, parts = Store(self.run.checkpoints), None, 0, self._fitted
        if self.world.is_rank_zero and (newest := store.newest()):
            best, step = store.repair(newest), newest.step
        if (path := self.world.broadcast(best.path if best else None)) is None or parts is None:
            raise UserError(
                "The program ended without training its run.",
                "Give its onward.Trainer `**onward.instantiate(cfg.trainer)`, and call `fit`.",
            )
        best = best or read_checkpoint(path)
        if self.config.trainer.is_sharded:  # FSDP cannot be undone, so the model is built anew
            release_memory()
            with silenced():
                parts = scoring_parts(self.config, best)
        return parts, best, step

    def _changes(self, model: LightningModule) -> dict[str, str]:
        """How a resume differs from an unbroken run. A model that does not fit is refused."""
        if (stored := self.plan.checkpoint) is None or (before := self.plan.before) is None:
            return {}
        changes = course_changes(before.to_tree(), self.config.to_tree(), self.task.Config)
        weights, has_other_versions = model.state_dict(), stored.ours["versions"] != versions()
        if builds_late(model) and not has_other_versions:
            return changes  # the strategy checks, once the model is whole
        checkpoint = self.plan.checkpoint = renamed(stored, model)
        if (misfits := checkpoint.misfits(weights)) and not builds_late(model):
            code = "the model code" + " or a library's version" * has_other_versions
            raise cannot_continue(f"{'; '.join(changes.values()) or code} ({misfits[0]})")
        is_reordered = has_other_versions and list(stored.contents["state_dict"]) != list(weights)
        if checkpoint is not stored or is_reordered:
            # After a change, the optimizer's moments are matched by name and not by place.
            changes["weights"] = "the names or the order of the model's weights"
        return changes

    def _trainer_arguments(self) -> dict[str, Any]:
        """From `trainer.*`, `checkpoint.*` and `guard.*`."""
        config, saving, guard = self.config, self.config.checkpoint, self.config.guard
        arguments = trainer_arguments(config, self.world, self.run.folder)
        if "checkpoint.monitor" not in config.resolved:
            # One validation batch up front shows whether a typed monitor is ever logged.
            arguments["num_sanity_val_steps"] = config.trainer.num_sanity_val_steps or 1
        checks = None if guard.every_n_steps == AUTO else guard.every_n_steps
        return arguments | {
            "owner": self,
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

    @cached_property
    def _chosen(self) -> list[Callback]:
        return chosen_callbacks(self.config)

    def _helpers(self) -> list[Callback]:
        """The callbacks that other settings stand for."""
        config, saving = self.config, self.config.checkpoint
        return [
            *[GraphReplay()] * config.cuda_graph,
            *_ending(self.plan, self.world),
            ValidateLast(),
            *[Preflight(CHEAP_CHECKS, saving.least_kept)] * config.guard.preflight,
            PlateauWatch(),
            Vitals(),
            Progress(saving.monitor, show_bar=bool(config.trainer.enable_progress_bar)),
            DeviceReport(self.world),
        ]

    def _loggers(self) -> list[Logger]:
        """Each is set to carry on from the checkpoint."""
        saved = self.plan.checkpoint.ours if self.plan.checkpoint else {}
        offer = {
            "folder": self.run.folder,
            "run_id": self.config.id,
            "first_step": saved.get("logger_step", 0),
            "settings": self.plan.stored_settings(),
        }
        nodes = (self.config.logger or {}).items()
        return [build(node, f"logger.{name}", offer) for name, node in nodes if node]


def lead(plan: RunPlan) -> None:
    """The first rank: resolve the hardware, then start or meet the other ranks."""
    if plan.is_closed():
        follow()  # under torchrun, the others are waiting for word
        outcome.say_nothing_to_do(plan)
        catch_up_trackers(plan.config, plan.run)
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
        program = _program(plan.request)
        _train_folds(world, plan, program)
        _train(world, plan, program)


def _train_folds(world: World, plan: RunPlan, program: Program) -> None:
    """Only a cross-validation has any. The first rank opens each, and passes over finished ones."""
    each = world.broadcast(folds.folds_of(plan) if world.is_rank_zero else [])
    for number, settings in enumerate(each):
        with folds.opened(plan, number, settings) if world.is_rank_zero else nullcontext() as own:
            if fold := world.broadcast(own if own and not own.is_closed() else None):
                log.info("\nFold %d, of 0 to %d:", number, len(each) - 1)
                _train(world, own or fold, program)  # a broadcast may give the first rank a copy
    if each:
        log.info("\nThe final model, on all folds:")


def _train(world: World, plan: RunPlan, program: Program) -> None:
    global _current
    task = task_after_trials(world, plan)
    plan.config = task.config
    if not world.broadcast(plan.is_closed()):  # its length may have been open until now
        _current = launch = Launch(plan, world, task)
        try:
            program.function(plan.config)
        finally:
            _current = None
        launch.finish()
    elif world.is_rank_zero:
        outcome.say_nothing_to_do(plan)


def _program(request: Request) -> Program:
    """Its file is run once: by Python if it is the script, and otherwise here."""
    if (file := (request.program or PROGRAM).resolve()) not in PROGRAMS:
        runpy.run_path(str(file))
    if (program := PROGRAMS.get(file)) is None:
        raise UserError(f"{file} has no function under @onward.main.", f"Start from {PROGRAM}.")
    if program.configs and program.configs not in [f.resolve() for f in request.config_folders]:
        raise UserError(
            f"{file} takes its configs from {program.configs}, and this command does not.",
            f"Add --config-dir {program.configs}, or run the file with Python.",
        )
    if program.config_name != "train" and not request.config_name:
        raise UserError(
            f"{file} names the config {program.config_name}, and this command does not.",
            f"Add --config-name {program.config_name}, or run the file with Python.",
        )
    return program


@contextmanager
def mirroring(plan: RunPlan) -> Iterator[None]:
    """A mirror that is not this run's is refused if it was typed now, and else let go."""
    uploader = None
    try:
        if url := plan.config.checkpoint.mirror:
            uploader = _claimed(url, plan)
    except MirrorTaken as taken:
        if "checkpoint.mirror" in plan.request.paths or plan.checkpoint is None:
            raise
        fix = "Give it a URL of its own to have one."
        log.warning("%s This run goes on without a mirror. %s", taken.cause, fix)
        plan.config = plan.config.updated({"checkpoint.mirror": None})
        forget_claim(plan.run)  # from here on, its history may part from the mirror's
    with uploader.running() if uploader else nullcontext():
        yield


def _claimed(url: str, plan: RunPlan) -> Uploader:
    mirror, run, run_id = mirror_at(url), plan.run, str(plan.config.id)
    intent = intent_of(run.read_settings() if plan.checkpoint else None, plan.request)
    uploader = Uploader(mirror, run, run_id, Claimant(mirror, run, run_id, intent))
    with mirror.reaching(run):
        uploader.claim()
    return uploader


def _ending(plan: RunPlan, world: World) -> list[Callback]:
    """A launch that resumes has the whole budget again, so that a kill does not shorten the run."""
    config = plan.config
    if not (config.budget or config.end_step):
        return []
    closing = Budget(plan.run, config.budget_seconds, plan.request.started).record.closing
    deadline = plan.request.started + config.budget_seconds - max(closing, LEAST_CLOSING)
    return [EndStep(world, config.end_step, deadline, partial(_record_end, plan, world))]


def _record_end(plan: RunPlan, world: World, step: int) -> None:
    plan.config = plan.config.updated({"end_step": step})
    if not world.is_rank_zero:
        return
    plan.run.write_settings(plan.stored_settings())
    search = plan.run.summary.get("search") or {}
    words = [word for word in search.get("chosen") or [] if not word.startswith("end_step=")]
    plan.run.update(search=search | {"chosen": [*words, f"end_step={step}"]})
    plan.run.note(step, "stop", "The budget ran out")
    log.warning(
        "The budget runs out, so training ends before its schedule does: end_step=%d.", step
    )
