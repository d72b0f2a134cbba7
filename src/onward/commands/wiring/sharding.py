"""A whole model again, after FSDP has trained it in parts."""

from dataclasses import replace

from onward.commands.launch.plan import Plan
from onward.commands.wiring.hardware import is_sharded
from onward.commands.wiring.parts import Context, Parts
from onward.commands.wiring.task import build_parts
from onward.commands.wiring.trials import silenced
from onward.engine.hardware.memory import release_memory


def unsharded(plan: Plan, parts: Parts) -> Parts:
    """FSDP cannot be undone, so the model is built anew, for a checkpoint's weights to go into."""
    if not is_sharded(plan.settings):
        return parts
    release_memory()
    device = plan.settings["trainer.accelerator"]
    context = Context(device, training=False, origin=plan.run.folder, remembered=parts.description)
    with silenced():
        return replace(parts, model=build_parts(plan.settings.copy(), context).model)
