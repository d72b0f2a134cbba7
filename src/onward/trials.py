"""The `auto`s that only running the model can settle. That model is then thrown away."""

import logging
import math
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.data import sized_len

from onward.building import ModelAndData, resolved_task
from onward.config.build import locate
from onward.config.hardware import claim_device, with_shared_cores
from onward.config.run_plan import RunPlan
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.trainer import build_trainer
from onward.engine.budget import Budget, as_words
from onward.engine.checkpoint.format import training_weights
from onward.engine.checkpoint.monitor import choose_monitor, direction
from onward.engine.checkpoint.renaming import renamed
from onward.engine.console import silenced
from onward.engine.errors import OnwardError, UserError, require_logged
from onward.engine.hardware.memory import is_out_of_memory, release_memory, short_of_memory
from onward.engine.hardware.world import World
from onward.engine.recipe.lr_finder import RATES, LrFinder, choose_rate, plot
from onward.engine.resume.lightning_internals import logged_names, set_max_epochs
from onward.engine.resume.metric_state import metrics_of
from onward.engine.resume.seeding import RandomState
from onward.task import Context, Task

log = logging.getLogger(__name__)
ACCUMULATION = "trainer.accumulate_grad_batches"
OTHER_WAYS = (
    "Try smaller inputs, a smaller model, model.activation_checkpointing=true if the model has "
    "it, or trainer.strategy=fsdp on several devices."
)
# Copies of the weights that a run holds and a MemoryProbe does not: DDP's buckets and EMA's
# average, and on the CPU a checkpoint's snapshot of the weights and of Adam's two moments.
SPARE_COPIES = {"cuda": 2, "mps": 2, "cpu": 5}
TOO_FEW_FOR_BATCHNORM = "more than 1 value per channel"
ANY_TRIAL: dict[str, Any] = {
    "trainer.min_epochs": None,
    "trainer.min_steps": None,
    "trainer.profiler": None,
    "trainer.fast_dev_run": False,
    "trainer.enable_model_summary": False,
    "trainer.num_sanity_val_steps": 0,
    "trainer.val_check_interval": 1.0,
    "trainer.check_val_every_n_epoch": 1,
}
MOST_EPOCHS = 300


def task_after_trials(world: World, plan: RunPlan) -> Task[Any]:
    """It is seeded and built afresh after them, as if the values found had been typed."""
    plan.config = world.broadcast(with_shared_cores(plan.config, plan.before, world))
    _refuse_mistyped_monitor(world, plan)
    task = _agreed_task(world, plan, plan.config)
    if chosen := world.broadcast(_chosen_settings(plan, task) if world.is_rank_zero else {}):
        del task
        release_memory()
        plan.config = plan.config.resolve(chosen)
        with silenced():
            task = _agreed_task(world, plan, plan.config)
    config = task.config
    is_open = (plan.config.checkpoint.monitor, config.checkpoint.monitor) == (AUTO, Task.monitor)
    seeks_monitor = is_open and _validates(config)
    if not (seeks_monitor or AUTO in (config.trainer.accumulate_grad_batches, config.optimizer.lr)):
        return task
    del task
    if seeks_monitor:
        config = _with_found_monitor(world, plan, config)
    if config.trainer.accumulate_grad_batches == AUTO:
        config = config.resolve({ACCUMULATION: _find_accumulation(world, plan, config)})
    if config.optimizer.lr == AUTO:
        plan.config = config  # for the advice, if memory runs out
        config = config.resolve({"optimizer.lr": _find_rate(world, plan, config)})
    release_memory()
    with silenced():
        return _agreed_task(world, plan, config)


@contextmanager
def advising_on_memory(plan: RunPlan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        trainer = plan.config.trainer
        detail = str(error).partition("\n")[0] or type(error).__name__
        cause = f"The {trainer.accelerator} ran out of memory: {detail}"
        now = trainer.accumulate_grad_batches
        if not (more := [n for n in _accumulations(plan.config) if now != AUTO and n > now]):
            raise OnwardError(cause, OTHER_WAYS) from error
        count = next((count for count in more if count >= 2 * now), more[-1])
        words, advice = [f"{ACCUMULATION}={count}"], ""
        if not plan.config.divides_batch and now == trainer.world_size == 1:
            words.append("trainer.split_batches=unless_divided")
        elif not plan.config.divides_batch:
            words.append(f"data.batch_size={(plan.config.data.batch_size or 0) * now // count}")
            advice = "\nLeave data.batch_size out if your data module divides it itself."
        command = plan.command("train", "ckpt_path=last", *words)
        fix = f"Continue with the same batch, cut into {count} micro-batches:\n  {command}{advice}"
        raise OnwardError(cause, fix) from error


def _chosen_settings(plan: RunPlan, task: Task[Any]) -> dict[str, Any]:
    """On the first rank. They go to config.yaml at once, and are never chosen again."""
    budget = Budget(plan.run, plan.config.budget_seconds, plan.request.started)
    if plan.checkpoint or budget.record.chosen is not None:
        if plan.config.budget != (plan.run.read_settings() or {}).get("budget") and budget.is_set:
            log.warning("This run's settings are chosen already: budget= only limits this launch.")
        return {}
    state = RandomState.now()
    chosen = task.choose(plan.config, budget)
    state.restore()
    if not (budget.is_set or budget.record.trials):
        return chosen
    plan.run.write_settings(replace(plan, config=plan.config.resolve(chosen)).stored_settings())
    budget.record.chosen = as_words(chosen)
    budget.save()
    if chosen or budget.record.reason:
        what = shlex.join(budget.record.chosen) or "the first"
        log.info("Chose %s.", ": ".join(filter(None, (what, budget.record.reason))))
    return chosen


def _agreed_task(
    world: World, plan: RunPlan, config: Settings, is_memory_probe: bool = False
) -> Task[Any]:
    """The first rank resolves every `auto` and fills the caches; the others start from that."""
    context = Context(
        claim_device(config, world).type,
        origin=plan.run.folder,
        checkpoint_metadata=plan.checkpoint.task if plan.checkpoint else None,
        is_memory_probe=is_memory_probe,
    )
    if not world.is_rank_zero:
        return resolved_task(world.broadcast(config), replace(context, is_follower=True))
    task = resolved_task(config, replace(context, folder=plan.run.folder))
    world.broadcast(task.config)
    return task


def _validates(config: Settings) -> bool:
    step = getattr(locate(config.model.target, "model._target_"), "validation_step", None)
    return config.trainer.limit_val_batches != 0 and step is not LightningModule.validation_step


def _validation_metrics(world: World, plan: RunPlan, config: Settings) -> list[str]:
    """From a sanity check: one batch of each validation loader, before any training."""
    check = SanityCheck()
    sane = {"trainer.num_sanity_val_steps": 1, ACCUMULATION: config.trainer.micro_batches}
    with silenced(), suppress(SanityCheck.Over):
        parts = _throwaway(world, plan, config)
        _fit(parts.task.config, world, parts, check, sane)
    return world.broadcast(check.logged)


def _refuse_mistyped_monitor(world: World, plan: RunPlan) -> None:
    """Or the user would first be asked for the direction of a metric that does not exist."""
    monitor, mode = plan.config.checkpoint.monitor, plan.config.checkpoint.mode
    if mode == AUTO and monitor.startswith("val") and not direction(monitor):
        logged = _validation_metrics(world, plan, plan.config.updated({"checkpoint.mode": "min"}))
        require_logged("checkpoint.monitor", monitor, logged or [monitor])


def _with_found_monitor(world: World, plan: RunPlan, config: Settings) -> Settings:
    usual, logged = config.checkpoint.monitor, _validation_metrics(world, plan, config)
    if (monitor := usual if usual in logged else choose_monitor(logged)) is None:
        return config
    # Everything that watches `auto` follows it.
    for key in filter(lambda key: key.endswith((".monitor", ".mode")), config.resolved):
        config = config.reopen(key)
    return config.resolve({"checkpoint.monitor": monitor})


def _accumulations(config: Settings) -> list[int]:
    """Every way to cut a rank's share of the batch into equal micro-batches, fewest first."""
    batch, trainer = config.data.batch_size or 0, config.trainer
    share = batch // trainer.world_size if config.divides_batch else batch * trainer.micro_batches
    return [count for count in range(1, share + 1) if share % count == 0]


def _find_accumulation(world: World, plan: RunPlan, config: Settings) -> int:
    if not (counts := _accumulations(config)):
        raise UserError(
            f"{ACCUMULATION}=auto needs a data.batch_size that the processes can share equally.",
            f"Give data.batch_size a multiple of {world.size}, or {ACCUMULATION} a number.",
        )
    for count in counts:
        with silenced():
            fits = all(world.all_gather(_fits(world, plan, config.updated({ACCUMULATION: count}))))
        verdict = f"fit: {ACCUMULATION}={count}" if fits else "do not fit"
        log.info("Micro-batches of %d %s.", counts[-1] // count, verdict)
        if fits:
            return count
    raise UserError(
        "No micro-batch that the model accepts fits into memory, with the model on one device.",
        f"{OTHER_WAYS} With FSDP, give {ACCUMULATION} a number.",
    )


def _fits(world: World, plan: RunPlan, config: Settings) -> bool:
    """Each rank tries alone: one that ran out of memory would leave the others waiting."""
    parts, device = (
        _throwaway(world, plan, config, is_memory_probe=True),
        claim_device(config, world),
    )
    config = config.on_one_device(world.local_rank)
    if config.trainer.limit_val_batches != 0:
        config = config.updated({"trainer.limit_val_batches": 1})
    weights = sum(parameter.nbytes for parameter in parts.model.parameters())
    try:
        with short_of_memory(device, world.local_size, SPARE_COPIES[device.type] * weights):
            _fit(config, World(local_rank=world.local_rank), parts, MemoryProbe())
    except Exception as error:
        if not is_out_of_memory(error) and TOO_FEW_FOR_BATCHNORM not in str(error):
            raise
        return False
    return True


def _find_rate(world: World, plan: RunPlan, config: Settings) -> float:
    log.info("Looking for a learning rate, in up to %d steps on a copy.", len(RATES))
    config, finder = config.updated({"optimizer.lr": RATES[0]}), LrFinder(world)
    # The finder ends the fit itself, but a scheduler wants to know of some end.
    endless = {"trainer.max_epochs": -1, "trainer.max_steps": 10**9, "trainer.limit_val_batches": 0}
    with silenced():
        _fit(config.updated(endless), world, _throwaway(world, plan, config), finder)
    rate, chart = choose_rate(finder.losses), plan.run.folder / "lr_range.png"
    if world.is_rank_zero:
        plot(finder.losses, rate, chart)
    log.info("The range test chose optimizer.lr=%g; see %s.", rate, chart)
    return rate


def _throwaway(
    world: World, plan: RunPlan, config: Settings, is_memory_probe: bool = False
) -> ModelAndData:
    release_memory()
    parts = ModelAndData.of(_agreed_task(world, plan, config, is_memory_probe))
    checkpoint = plan.checkpoint and renamed(plan.checkpoint, parts.model)
    if checkpoint and not checkpoint.misfits(parts.model.state_dict()):
        parts.model.load_state_dict(training_weights(checkpoint.contents))
    return parts


def _fit(
    config: Settings,
    world: World,
    parts: ModelAndData,
    trial: Callback,
    also: Mapping[str, Any] = {},
) -> None:
    config = config.updated({**ANY_TRIAL, **also})
    callbacks = [*parts.task.callbacks(parts.data, parts.model), trial]
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        trainer = build_trainer(config, world, callbacks, folder=Path(folder))
        trainer.fit(parts.model, datamodule=parts.data)


class SanityCheck(Callback):
    """Notes what validation logs, and ends the fit before it trains."""

    class Over(BaseException):
        pass

    def __init__(self) -> None:
        self.logged: list[str] = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.logged = logged_names(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        raise self.Over


class MemoryProbe(Callback):
    """Cuts every epoch down to one optimizer step.

    That reaches every phase of the run, such as an unfreeze or a larger input size. It adds
    one epoch, because a layer's first step is taken before it has any optimizer state.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The second micro-batch runs with the first one's gradients in memory.
        trainer.limit_train_batches = min(2, trainer.accumulate_grad_batches)
        epochs = trainer.max_epochs or -1
        self._epochs = min(epochs, MOST_EPOCHS) if epochs > 0 else MOST_EPOCHS
        set_max_epochs(trainer, self._epochs + 1)  # before a scheduler asks for the length
        for metric in metrics_of(pl_module).values():
            metric.distributed_available_fn = lambda: False  # another rank may have run out

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.max_steps > 0:
            epochs = math.ceil(trainer.max_steps / _steps_of_a_whole_epoch(trainer))
            set_max_epochs(trainer, min(epochs, self._epochs) + 1)


def _steps_of_a_whole_epoch(trainer: Trainer) -> int:
    batches = sized_len(trainer.train_dataloader) or 1
    return math.ceil(batches / trainer.accumulate_grad_batches)
