"""The two `auto`s that only training can settle. Both train a model that is then thrown away."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Callback

from onward.commands.config.settings import AUTO, Settings
from onward.commands.launch.plan import Plan
from onward.commands.wiring.hardware import claim_device, world_size
from onward.commands.wiring.memory import ACCUMULATION, OTHER_WAYS, accumulations
from onward.commands.wiring.parts import Parts
from onward.commands.wiring.trainer import build_trainer
from onward.engine.checkpoint.format import training_weights
from onward.engine.errors import UserError
from onward.engine.hardware.memory import is_out_of_memory, release_memory, short_of_memory
from onward.engine.hardware.world import World
from onward.engine.recipe.lr_finder import RATES, LrFinder, choose_rate, plot
from onward.engine.recipe.trial import Rehearsal

log = logging.getLogger(__name__)
Builder = Callable[[World, Plan], Parts]

# Copies of the weights that a run holds and a rehearsal does not: DDP's buckets and EMA's
# average, and on the CPU a checkpoint's snapshot of the weights and of Adam's two moments.
SPARE_COPIES = {"cuda": 2, "mps": 2, "cpu": 5}
TOO_FEW_FOR_BATCHNORM = "more than 1 value per channel"
ANY_TRIAL: dict[str, Any] = {
    "min_epochs": None,
    "min_steps": None,
    "profiler": None,
    "fast_dev_run": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "val_check_interval": 1.0,
    "check_val_every_n_epoch": 1,
}


def parts_after_trials(team: World, plan: Plan, build: Builder) -> Parts:
    """`build` seeds and builds afresh, so the result is as if the values found had been typed."""
    parts = build(team, plan)
    if AUTO not in (plan.settings[ACCUMULATION], plan.settings.get("optimizer.lr")):
        return parts
    del parts
    if plan.settings[ACCUMULATION] == AUTO:
        plan.settings.resolve(ACCUMULATION, _find_accumulation(team, plan, build))
    if plan.settings.get("optimizer.lr") == AUTO:
        plan.settings.resolve("optimizer.lr", _find_rate(team, plan, build))
    release_memory()
    with silenced():
        return build(team, plan)


@contextmanager
def silenced() -> Iterator[None]:
    """For work that is done twice, and has said its piece."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _find_accumulation(team: World, plan: Plan, build: Builder) -> int:
    if not (counts := accumulations(plan.settings)):
        raise UserError(
            f"{ACCUMULATION}=auto needs a data.batch_size that the processes can share equally.",
            f"Give data.batch_size a multiple of {team.size}, or {ACCUMULATION} a number.",
        )
    for count in counts:
        with silenced():
            fits = all(team.all_gather(_fits(team, plan, build, count)))
        verdict = f"fit: {ACCUMULATION}={count}" if fits else "do not fit"
        log.info("Micro-batches of %d %s.", counts[-1] // count, verdict)
        if fits:
            return count
    raise UserError(
        "No micro-batch that the model accepts fits into memory, with the model on one device.",
        f"{OTHER_WAYS} With FSDP, give {ACCUMULATION} a number.",
    )


def _fits(team: World, plan: Plan, build: Builder, accumulation: int) -> bool:
    """Each rank tries alone: one that ran out of memory would leave the others waiting."""
    settings = plan.settings.copy()
    if "finetune.fit_head" in settings:
        settings["finetune.fit_head"] = False  # a pass over the data that changes no size
    parts, device = _throwaway(team, plan, build, settings), claim_device(settings, team)
    shares = accumulation * world_size(settings)
    settings["trainer"].update(accumulate_grad_batches=shares, num_nodes=1)
    if settings.get("trainer.limit_val_batches") != 0:
        settings["trainer.limit_val_batches"] = 1
    weights = sum(parameter.nbytes for parameter in parts.model.parameters())
    try:
        with short_of_memory(device, team.local_size, SPARE_COPIES[device.type] * weights):
            _fit(settings, World(local_rank=team.local_rank), parts, Rehearsal())
    except Exception as error:
        if not is_out_of_memory(error) and TOO_FEW_FOR_BATCHNORM not in str(error):
            raise
        return False
    return True


def _find_rate(team: World, plan: Plan, build: Builder) -> float:
    log.info("Looking for a learning rate, in up to %d steps on a copy.", len(RATES))
    settings, test = plan.settings.copy(), LrFinder(team)
    settings["optimizer.lr"] = RATES[0]
    with silenced():
        parts = _throwaway(team, plan, build, settings)
        # The test ends itself, but a scheduler wants to know of some end.
        settings["trainer"].update(max_epochs=-1, max_steps=10**9, limit_val_batches=0)
        _fit(settings, team, parts, test)
    rate, picture = choose_rate(test.losses), plan.run.folder / "lr_range.png"
    if team.is_rank_zero:
        plot(test.losses, rate, picture)
    log.info("The range test chose optimizer.lr=%g; see %s.", rate, picture)
    return rate


def _throwaway(team: World, plan: Plan, build: Builder, settings: Settings) -> Parts:
    release_memory()
    parts = build(team, replace(plan, settings=settings))
    if plan.checkpoint and not plan.checkpoint.misfits(parts.model.state_dict()):
        parts.model.load_state_dict(training_weights(plan.checkpoint.contents))
    return parts


def _fit(settings: Settings, team: World, parts: Parts, trial: Callback) -> None:
    settings["trainer"].update(ANY_TRIAL)
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        trainer = build_trainer(settings, team, [*parts.callbacks, trial], folder=Path(folder))
        trainer.fit(parts.model, datamodule=parts.data)
