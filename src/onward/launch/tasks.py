"""From settings to the task that they name: for training, or to score a checkpoint."""

import logging
from typing import Any

from lightning import LightningModule

from onward.config.build import locate
from onward.config.compose import is_read, overlay
from onward.config.inheritance import unset_keys
from onward.config.request import Request, group_options
from onward.config.run_paths import with_folders
from onward.config.schema import AUTO, SOURCE
from onward.config.secrets import (
    comparable,
    disclose_choices,
    note_stored_secrets,
    require_secrets,
)
from onward.config.settings import Settings
from onward.config.stored import refuse_fixed_changes, refuse_unknown_targets, with_defaults
from onward.config.tree import Tree
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.monitor import direction
from onward.engine.errors import UserError
from onward.engine.hardware.devices import available_accelerators
from onward.engine.resume.seeding import seed_all
from onward.launch import trainer as building
from onward.launch.hardware import resolve_hardware
from onward.launch.parts import Parts, builds_late, model_of
from onward.launch.unread import refuse_unread
from onward.task import Context, PlainTask, Task, origin_of

log = logging.getLogger(__name__)
DEFAULT_EPOCHS = 10


def task_class(tree: Tree) -> type[Task[Any]]:
    if not (name := tree.get("data._task_")):
        return PlainTask
    named = locate(name, "data._task_")
    if not (isinstance(named, type) and issubclass(named, Task)):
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
    building.check_trainer_keys(config)
    refuse_unread(task, config, request, stored)
    return config.parse(with_folders(tree))


def inheriting(config: Settings, *requests: Request) -> Settings:
    """A new run's settings, with those that it takes from the run of its `model.weights`."""
    tree = config.to_tree()
    keys = unset_keys(tree, type(config), *requests)
    return task_class(tree).inherit(config, keys) if keys else config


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


def resolved_task(config: Settings, context: Context) -> Task[Any]:
    """Seeded for building, and with no `auto` left but those that only training can settle."""
    seed_all(config.seed, "build")
    if config.trainer.max_steps > 0:
        config = config.resolve({"trainer.max_epochs": -1})
    task = task_class(config.to_tree())(config, context)
    config = _with_users_monitor(task.resolve()).resolve(
        {"trainer.max_epochs": DEFAULT_EPOCHS, "checkpoint.monitor": task.monitor}
    )
    watchers = ["checkpoint", *(f"callbacks.{name}" for name in config.callbacks or ())]
    if task.uses_optimizer():
        watchers.append("scheduler")
        if config.optimizer.lr is None:  # `auto` is the rate finder's
            config = config.resolve({"optimizer.lr": building.default_rate(config)})
    for key in watchers:
        config = _with_monitor(config, key)
    task.config = config
    return task


def _with_users_monitor(config: Settings) -> Settings:
    """A stock ModelCheckpoint that watches a validation metric already says what best means."""
    for node in (config.callbacks or {}).values() if config.checkpoint.monitor == AUTO else ():
        is_saver = isinstance(node, dict) and node.get("_target_", "").endswith(".ModelCheckpoint")
        if is_saver and str(node.get("monitor")).startswith("val"):
            if config.checkpoint.mode == AUTO:
                config = config.updated({"checkpoint.mode": node.get("mode", "min")})
            return config.resolve({"checkpoint.monitor": node["monitor"]})
    return config


def _with_monitor(config: Settings, key: str) -> Settings:
    """Resolve `monitor: auto` and `mode: auto` under `key`."""
    config = config.resolve({f"{key}.monitor": config.checkpoint.monitor})
    tree = config.to_tree()
    if f"{key}.monitor" not in tree:
        return config
    monitor, saving = tree[f"{key}.monitor"], config.checkpoint
    is_inherited = key != "checkpoint" and monitor == saving.monitor
    if (mode := saving.mode if is_inherited else direction(str(monitor))) is None:
        if tree.get(f"{key}.mode") == AUTO:
            raise UserError(
                f"The name {monitor} does not tell whether lower or higher is better.",
                f"Add {key}.mode=min or {key}.mode=max.",
            )
        return config
    if f"{key}.mode" in tree:
        config = config.reopen(f"{key}.mode")  # a resume may have changed the monitor
    return config.resolve({f"{key}.mode": mode})


def scoring_settings(checkpoint: Checkpoint, request: Request) -> Settings:
    return resolve_hardware(restored(checkpoint.settings, request))


def scoring_parts(config: Settings, checkpoint: Checkpoint) -> Parts:
    return Parts.of(resolved_task(config, _scoring_context(config, checkpoint)))


def bare_task(config: Settings, checkpoint: Checkpoint) -> Task[Any]:
    """One that has read nothing yet, so that its data need not suit the checkpoint."""
    return task_class(config.to_tree())(config, _scoring_context(config, checkpoint))


def _scoring_context(config: Settings, checkpoint: Checkpoint) -> Context:
    device, origin = config.trainer.accelerator, origin_of(checkpoint)
    return Context(device, training=False, origin=origin, remembered=checkpoint.task)


def model_alone(checkpoint: Checkpoint, request: Request) -> LightningModule:
    """The checkpoint's model, built and untrained. Its data is read only if that needs it."""
    config = scoring_settings(checkpoint, request.with_classes_only("eval"))
    kind = task_class(config.to_tree())
    if not kind.model_needs_data:
        task = kind(config, Context(training=False, remembered=checkpoint.task))
        if not builds_late(model := model_of(task)):
            return model
    parts = scoring_parts(config, checkpoint)
    parts.set_up()
    return parts.model
