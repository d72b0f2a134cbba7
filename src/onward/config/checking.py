"""Checking settings against their task's schema. A typed key that nothing reads is an error."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from onward.config.build import locate, parameters_of
from onward.config.compose import is_read, overlay, typed_keys
from onward.config.hardware import PRECISION_NAMES, loss_scaling, resolve_hardware
from onward.config.inheritance import unset_keys
from onward.config.request import Request, group_options
from onward.config.run_paths import with_folders
from onward.config.schema import AUTO, SOURCE
from onward.config.secrets import comparable, disclose_choices, note_stored_secrets, require_secrets
from onward.config.settings import Settings
from onward.config.stored import refuse_fixed_changes, refuse_unknown_targets, with_defaults
from onward.config.trainer import check_trainer_keys
from onward.config.tree import Tree, is_under
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import UserError
from onward.engine.hardware.devices import available_accelerators

log = logging.getLogger(__name__)
PLAIN_TASK = "onward.task.PlainTask"
RATE_NAMES = ("lr", "learning_rate")


@dataclass(frozen=True)
class Unread:
    """Why nothing reads a setting."""

    reason: str
    fix: str
    decided_by: str
    """The key whose value makes it so."""


def task_class(tree: Tree) -> Any:
    """The subclass of `onward.task.Task` that the settings name."""
    named = locate(name := tree.get("data._task_") or PLAIN_TASK, "data._task_")
    if not (isinstance(named, type) and hasattr(named, "for_model")):
        raise UserError(f"data._task_={name} is not a task.", "Subclass onward.task.Task.")
    return named.for_model(tree.get("model._target_"))


def checked(tree: Tree, request: Request, stored: Tree | None = None) -> Settings:
    """As the task's own `Config`. An unknown key is an error, unless the run had stored it."""
    tree = with_defaults(tree.values)
    Settings.parse(tree)  # so that the task's name is sound
    task = task_class(tree)
    config = task.Config.parse(tree)
    disclose_choices(config)
    groups = group_options(request.config_folders)  # some are there for another task
    for key in config.unknown_keys():
        if key in groups or is_read(key, config.interpolated):
            continue
        if stored is None or comparable(stored).get(key, ...) != comparable(tree)[key]:
            raise config.to_tree().not_a_setting(key)
        log.warning("The saved setting %s is not known, and is ignored.", key)
    check_trainer_keys(config)
    refuse_unread(task, config, request, stored)
    return config.parse(with_folders(tree))


def for_new_run(config: Settings, *requests: Request) -> Settings:
    """With the settings that it takes from the run of its `model.weights`."""
    tree, typed = config.to_tree(), [key for request in requests for key in typed_keys(request)]
    return task_class(tree).for_new_run(config, typed, unset_keys(tree, type(config), *requests))


def opened(stored: dict[str, Any], request: Request) -> Tree:
    """Stored settings, with the defaults of their own task, which must be a trusted one."""
    note_stored_secrets(stored, request)
    tree = with_defaults(stored)
    if task := tree.get("data._task_"):  # which may look at the model's class
        named = {"_task_": task, "_target_": tree.get("model._target_")}
        refuse_unknown_targets(named, request.trusted)
    return with_defaults(stored, task_class(tree).Config)


def restored(stored: dict[str, Any], request: Request, for_scoring: bool = True) -> Settings:
    """A run's settings on one of this machine's devices, with what was typed on top."""
    before = Settings.parse(opened(stored, request))
    saved = before.on_one_device().to_tree()
    saved["trainer.devices"] = 1
    if for_scoring:  # without gradients, larger batches fit
        saved["trainer.accumulate_grad_batches"] = before.trainer.accumulate_grad_batches
    is_here = before.trainer.accelerator in available_accelerators()
    if not is_here or "trainer.accelerator" in before.resolved:
        saved["trainer.accelerator"] = AUTO
    schema = task_class(saved).Config
    if for_scoring and "data.root" in request.paths:
        for key in filter(saved.__contains__, schema.marked(SOURCE)):
            saved[key] = None
    tree = overlay(saved, request)
    require_secrets(tree, training=False)
    refuse_unknown_targets(tree.values, request.trusted)
    if for_scoring:  # the doctor may try other code on the weights
        refuse_fixed_changes(saved, with_defaults(tree.values, schema), schema)
    return checked(tree, request, saved)


def scoring_settings(checkpoint: Checkpoint, request: Request) -> Settings:
    return resolve_hardware(restored(checkpoint.settings, request))


def refuse_unread(task: Any, config: Settings, request: Request, stored: Tree | None) -> None:
    """On a resume, a value that the run has already may be typed again."""
    tree, typed = config.to_tree(), typed_keys(request)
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
