"""One launch of a run. Start reading at `train`."""

from dataclasses import replace
from pathlib import Path

from lightning import Trainer

from onward.commands.launch import outcome, resuming
from onward.commands.launch.plan import Plan
from onward.commands.wiring.engine import chosen_callbacks, resumable_trainer
from onward.commands.wiring.hardware import check_batch, claim_device, local_size, resolve_hardware
from onward.commands.wiring.memory import advising_on_memory
from onward.commands.wiring.parts import Context, Parts
from onward.commands.wiring.scoring import score
from onward.commands.wiring.sharding import unsharded
from onward.commands.wiring.task import build_parts
from onward.commands.wiring.trainer import check_trainer_keys
from onward.commands.wiring.trials import parts_after_trials
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.store import Store
from onward.engine.hardware.launch import run_together
from onward.engine.hardware.world import World
from onward.engine.resume.signals import Stopped, stop_request


def train(team: World, plan: Plan) -> None:
    """What every rank does: data and model, callbacks, Trainer, fit, test."""
    parts = parts_after_trials(team, plan, agreed_parts)
    callbacks = chosen_callbacks(plan.settings)
    changes = resuming.review(plan, parts)
    trainer = resumable_trainer(plan, team, parts, callbacks, changes)
    if team.is_rank_zero:
        outcome.announce_start(plan, parts, changes)
    if not resuming.is_complete(plan):
        with stop_request.deferred():
            ckpt_path = plan.hand_over_checkpoint()
            trainer.fit(parts.model, datamodule=parts.data, ckpt_path=ckpt_path, weights_only=True)
        if signal_number := team.all_max(stop_request.signal_number)[0]:
            raise Stopped(signal_number)  # it came after the last safe point
    test_best(team, plan, unsharded(plan, parts), trainer)


def agreed_parts(team: World, plan: Plan) -> Parts:
    """The first rank settles every `auto` and fills the caches; the others build from that."""
    context = Context(
        device=claim_device(plan.settings, team).type,
        origin=plan.run.folder,
        remembered=plan.checkpoint.task if plan.checkpoint else None,
    )
    if not team.is_rank_zero:
        plan.settings = team.broadcast(plan.settings)
        return build_parts(plan.settings, context)
    parts = build_parts(plan.settings, replace(context, folder=plan.run.folder))
    team.broadcast(plan.settings)
    return parts


def test_best(team: World, plan: Plan, parts: Parts, trainer: Trainer) -> None:
    """Score the test split once, with the best checkpoint, and close the run."""
    if not team.is_rank_zero:
        best_path = team.broadcast(Path())  # the first rank's value, below
        score(plan.settings, team, parts, read_checkpoint(best_path), ["test"])
        return
    store = Store(plan.run.checkpoints)
    newest = store.newest()
    assert newest is not None
    best = store.repair(newest)
    team.broadcast(best.path)
    scores = score(plan.settings, team, parts, best, ["test"])
    for logger in trainer.loggers if scores else []:
        logger.log_metrics(scores, step=newest.step)
        logger.finalize("success")
    outcome.announce_finish(plan, parts, newest.step, best, scores)


def lead(plan: Plan) -> None:
    """The first rank: settle the hardware, then start or meet the other ranks."""
    check_trainer_keys(plan.settings)
    if resuming.is_closed(plan):
        run_together(_work, None)  # under torchrun, the others are waiting for word
        resuming.say_nothing_to_do(plan)
        return
    with outcome.recording(plan):
        resolve_hardware(plan.settings, resuming.settings_before(plan))
        check_batch(plan.settings)
        run_together(_work, plan, local_size(plan.settings))


def follow() -> None:
    """Any other rank of torchrun or srun: it gets its plan from the first."""
    run_together(_work, None)


def _work(team: World, plan: Plan | None) -> None:
    if plan is not None:
        with outcome.explained(plan, team), advising_on_memory(plan):
            train(team, plan)
