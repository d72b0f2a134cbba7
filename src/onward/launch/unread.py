"""A typed setting that nothing reads is an error."""

import logging
from typing import Any

import torch

from onward.config.build import locate, parameters_of
from onward.config.compose import typed_keys
from onward.config.request import Request
from onward.config.schema import AUTO
from onward.config.secrets import comparable
from onward.config.settings import Settings
from onward.config.tree import Tree, is_under
from onward.engine.errors import UserError
from onward.launch.hardware import PRECISION_NAMES, loss_scaling
from onward.task import Task, Unread

log = logging.getLogger(__name__)
RATE_NAMES = ("lr", "learning_rate")


def refuse_unread(
    task: type[Task[Any]], config: Settings, request: Request, stored: Tree | None
) -> None:
    """On a resume, a value that the run has already may be typed again."""
    tree, typed = config.to_tree(), typed_keys(request)
    if stored is None:
        task.check_new_run(config, typed)
    if config.optimizer.lr == AUTO:  # the range test would vary it, wherever it was asked for
        typed.append("optimizer.lr")
    unread = task.unread(config) | _switched_off(config)
    for key in typed:
        if stored is not None and _is_repeated(key, tree, stored):
            continue
        if any(is_under(key, read) or is_under(read, key) for read in config.interpolated):
            if stored is not None and is_under(key, *config.unknown_keys()):
                _require_read_again(key, request)
        elif why := next((why for part, why in unread.items() if is_under(key, part)), None):
            _refuse(key, why, config, request.swept)
        elif is_under(key, *config.unknown_keys()) and key in tree:
            raise UserError(
                f"Nothing reads {key}: it is no setting of this task, and in no interpolation.",
                "Leave it out. Your model's settings are under model, and your data's under data.",
            )


def _refuse(key: str, why: Unread, config: Settings, swept: frozenset[str]) -> None:
    if key not in swept and (is_under(why.decided_by, *swept) or "experiment" in swept):
        log.warning("In a job of this sweep, nothing reads %s: %s.", key, why.reason)  # others may
        return
    instead = is_under(key, "optimizer", "scheduler") and _in_its_place(key, config)
    raise UserError(
        f"Nothing reads {key}: {why.reason}.", f"Use {instead}." if instead else why.fix
    )


def _switched_off(config: Settings) -> dict[str, Unread]:
    def needs(key: str, value: str) -> Unread:
        return Unread(f"it needs {key}={value}", "Add that, or leave it out.", key)

    trainer, scaler = config.trainer, loss_scaling(config)
    unread: dict[str, Unread] = {}
    precision = PRECISION_NAMES.get(trainer.precision, trainer.precision)
    # Counting GPUs does not start CUDA, which the jobs of a sweep could then not use.
    may_choose_it = precision == AUTO and trainer.accelerator != "cpu" and torch.cuda.device_count()
    if precision != "16-mixed" and not may_choose_it:
        unread |= {f"amp.{name}": needs("trainer.precision", "16-mixed") for name in vars(scaler)}
    if not config.guard.enabled:
        unread["guard.every_n_steps"] = needs("guard.enabled", "true")
    if trainer.gradient_clip_val is None:
        unread["trainer.gradient_clip_algorithm"] = needs("trainer.gradient_clip_val", "NUMBER")
    return unread


def _is_repeated(key: str, tree: Tree, stored: Tree) -> bool:
    now, then = (
        {k: v for k, v in one.flat().items() if is_under(k, key) and k not in stored["resolved"]}
        for one in map(comparable, (tree, stored))
    )
    return now == then and (key not in stored["resolved"] or key in tree["resolved"])


def _require_read_again(key: str, request: Request) -> None:
    if not any(f"${{{key}" in word for word in request.overrides):
        raise UserError(
            f"Nothing reads {key} now: the interpolations that did were resolved as the run began.",
            "Type the settings that took their values from it; the run's config.yaml has them.",
        )


def _in_its_place(key: str, config: Settings) -> str | None:
    """The model's own setting of that name."""
    tree, name = config.to_tree(), key.rpartition(".")[2]
    if f"model.{key}" in tree:
        return f"model.{key}" + ("._target_" if f"model.{key}._target_" in tree else "")
    names = RATE_NAMES if name in RATE_NAMES else (name,)
    own = [k for k in tree.flat() if is_under(k, "model") and k.rpartition(".")[2] in names]
    if f"model.{key.partition('.')[0]}._target_" in tree:
        own.append(f"+model.{key}")
    arguments = parameters_of(locate(config.model.target, "model._target_"))
    return next(iter([*own, *(f"+model.{name}" for name in names if name in arguments)]), None)
