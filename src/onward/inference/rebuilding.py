"""The user's own LightningModule, rebuilt from stored settings, with its weights."""

import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lightning import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from onward.building import ModelAndData, model_of, resolved_task
from onward.config.checking import task_class
from onward.config.request import Request
from onward.config.secrets import require_secrets
from onward.config.stored import refuse_unknown_targets, untrusted, with_defaults
from onward.config.tree import Tree
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import Renaming, uncompiled
from onward.engine.console import silenced
from onward.engine.errors import UserError
from onward.engine.global_state import global_state_kept
from onward.engine.resume.seeding import seed_all
from onward.inference.formats import FORMATS
from onward.inference.manifests import Export, ModuleManifest
from onward.task import Context, Task

log = logging.getLogger(__name__)
MODEL_PARTS = ("model", "optimizer", "scheduler")
DATA_PARTS = ("data", "trainer")
ON_THE_CPU = {"trainer.accelerator": "cpu", "trainer.devices": 1, "trainer.profiler": None}


def trained_module(saved: Export | Checkpoint, trusted: Collection[str]) -> LightningModule:
    """On the CPU and in eval mode. Its data is built only if the module asks for it."""
    with global_state_kept():
        if isinstance(saved, Checkpoint):
            context = Context(
                training=False, origin=saved.run_folder, checkpoint_metadata=saved.task
            )
            module = _build(saved.settings, context, trusted)
            module.on_load_checkpoint(saved.contents)
        else:
            module, saved = _from_export(saved, trusted)
        _load_weights(module, saved)
    return module.eval()


def _from_export(export: Export, trusted: Collection[str]) -> tuple[LightningModule, Checkpoint]:
    file, manifest = export
    read = FORMATS[manifest.format].read_tensors
    assert read and isinstance(manifest, ModuleManifest)
    paths = [key for key in manifest.shortened if key.startswith("model.")]
    if paths := [key for key in paths if key != "model.weights"]:  # which it has no more need of
        log.warning("An export holds no paths, so %s is only a name.", ", ".join(paths))
    module = _build(
        manifest.settings, Context(training=False, checkpoint_metadata=manifest.task), trusted
    )
    if is_overridden("on_load_checkpoint", module):
        log.warning("An export holds only weights, so on_load_checkpoint is not called.")
    return module, Checkpoint(file, {"state_dict": read(file)})


def _build(stored: dict[str, Any], context: Context, trusted: Collection[str]) -> LightningModule:
    tree = with_defaults(stored)
    needed = [{"_task_": tree.get("data._task_")}, *map(tree.get, MODEL_PARTS)]
    everything = [*needed, *map(tree.get, DATA_PARTS)]
    _require_trust(needed, everything, trusted)
    require_secrets(Tree({"model": tree["model"]}), training=False)
    kind = task_class(tree)
    config = (
        kind.Config.parse(with_defaults(stored, kind.Config)).on_one_device().updated(ON_THE_CPU)
    )
    task = kind(config, context)
    if not kind.model_needs_data:
        module = _alone(task)
        with suppress(Exception):  # it asks for `self.trainer`, or for what `prepare_data` makes
            module.setup("fit")
            module.configure_model()
            return module
    _require_trust(everything, everything, trusted)
    try:
        with silenced():
            parts = ModelAndData.of(resolved_task(config, context))
            parts.set_up()
        return parts.model
    except Exception as error:  # the data may be on another machine
        if kind.model_needs_data:
            raise
        log.warning("The module's `setup` is left out, as it or its data fails here: %r", error)
    (module := _alone(task)).configure_model()  # as `load_from_checkpoint` builds it
    return module


def _alone(task: Task[Any]) -> LightningModule:
    seed_all(task.config.seed, "build")
    return model_of(task)


def _require_trust(needed: list[Any], everything: list[Any], trusted: Collection[str]) -> None:
    """The message names all that may be needed, so that one correction is enough."""
    usual = Request("predict").trusted
    if untrusted(needed, {*usual, *trusted}):
        refuse_unknown_targets(everything, usual)  # the whole list, to pass as `trust`


def _load_weights(module: LightningModule, checkpoint: Checkpoint) -> None:
    """Either side may be compiled."""
    wanted, weights = module.state_dict(), checkpoint.contents["state_dict"]
    if weights.keys() != wanted.keys():  # or it keeps its layers' versions
        names = {uncompiled(key): key for key in wanted}
        weights = {names.get(uncompiled(key), key): value for key, value in weights.items()}
        weights = Renaming.between(weights, module).weights(weights)
    try:
        module.load_state_dict(weights, module.strict_loading)
    except RuntimeError as error:
        raise UserError(
            f"The weights in {checkpoint.path} do not fit the model: "
            f"{' '.join(str(error).split()[5:])[:300]}",
            "Use the version of the model's code that wrote the checkpoint.",
        ) from error
