"""Digests of a run's live state, by the names under which its author would look for it.

It does not ask what a checkpoint holds, so it also sees what no checkpoint holds.
"""

import math
import sys
from types import SimpleNamespace
from typing import Any

from onward.engine.attributes import is_restored_elsewhere, is_users, reachable, users_objects
from onward.engine.checkpoint.compare import digest_of
from onward.engine.checkpoint.encoding import CONTENT, KEPT, UNSAVED, Encoder
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.drill.course import ATTRIBUTE, BUFFER, WEIGHT
from onward.engine.torch_internals import named_tensors

MOST_BYTES = 2**22


def saved_state(trainer: Any) -> dict[str, Any]:
    """What is in the `state_dict`s, with each cause before its effects."""
    weights = dict(trainer.lightning_module.named_parameters(remove_duplicate=False))
    state, data = trainer.lightning_module.state_dict(), trainer.datamodule
    buffers = state if trainer.is_global_zero else {}  # every step copies those to the other ranks
    return {
        "datamodule": data.state_dict() if data else {},
        "callbacks": {one.state_key: one.state_dict() for one in trainer.callbacks},
        **{BUFFER + name: value for name, value in buffers.items() if name not in weights},
        "precision": trainer.precision_plugin.state_dict(),
        "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
        "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        **{WEIGHT + name: value for name, value in state.items() if name in weights},
    }


def other_state(trainer: Any) -> dict[str, str]:
    """The attributes of the user's objects, and the variables of the user's Python modules."""
    files = {name: code for name, code in list(sys.modules.items()) if is_users(name)}
    files.pop("__mp_main__", None)  # another name of the script
    roots = {name: SimpleNamespace(**vars(files[name])) for name in sorted(files)}
    found = list(reachable(users_objects(trainer) | roots, is_restored_elsewhere(trainer)))
    module, state = trainer.lightning_module, {}
    saved = module.state_dict().keys()
    weights = (tensor for name, tensor in named_tensors(module) if name in saved)
    encoder = Encoder({path: value for path, value, _ in found}, weights)
    for path, value, in_data in found:
        for name, part in encoder.parts_of(value).items():
            where = path if name == CONTENT else f"{path}.{name}"
            stored = encoder.part(part, where, name == CONTENT, MOST_BYTES, in_data)
            if ".grad." not in f"{where}." and stored not in (None, KEPT, UNSAVED):
                state[ATTRIBUTE + where] = _with_digests(stored)
    return state


def batch_state(batch: Any) -> str:
    return _with_digests(Encoder({}).part(batch, "batch", False, math.inf, False))


def _with_digests(stored: Any) -> str:
    return repr(map_tensors(stored, lambda _, tensor: digest_of(tensor)))
