"""Inference through the user's LightningModule, where its `forward` is more than the network."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.build import build, keywords_of, locate
from onward.engine.global_state import global_state_kept
from onward.engine.recipe.schedule import Schedule
from onward.tasks.images.model.freezing import FreezeSchedule
from onward.tasks.images.model.network import (
    OTHERS,
    PROJECTION,
    Network,
    load_stored,
    network_state,
)
from onward.tasks.images.model.shortcuts import is_only_network, layout_of
from onward.tasks.images.objectives import Objective, stored_objective


class OwnForward(nn.Module):
    """Stands for a Network. `architecture["module"]` has the module's class and arguments."""

    def __init__(self, module: Any, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.architecture = module, architecture

    def forward(self, images: Tensor) -> Any:
        return self.module(images)

    def with_features(self, images: Tensor) -> tuple[Any, Tensor]:
        read: list[Tensor] = []
        with self.module.network.head.register_forward_pre_hook(lambda _, x: read.append(x[0])):
            outputs = self.module(images)
        return outputs, read[0] if read else self.module.network.features(images)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        """The network's keys are as in any other export, so `model.weights` reads it alike."""
        own = self.module.state_dict().items()
        return {(OTHERS + key).removeprefix(f"{OTHERS}network."): value for key, value in own}


def build_classifier(node: dict[str, Any], objective: Objective, **parts: Any) -> Any:
    """`node` is from the `model` settings. A subclass need not know of the default objective."""
    other: dict[str, Any] = {} if objective.problem == "multiclass" else {"objective": objective}
    return build(node, "model", classes=objective.classes, **parts, **other)


def restore_module(description: dict[str, Any], state_dict: dict[str, Tensor]) -> nn.Module:
    """The network alone, if the module turns out to add nothing to it."""
    architecture = dict(description["architecture"])
    settings = architecture.pop("module")
    taken = {"_target_", *keywords_of(locate(settings["_target_"], "model._target_"))}
    node = {key: value for key, value in settings.items() if key in taken}
    parts: dict[str, Any] = {"optimizer": torch.optim.SGD, "scheduler": Schedule}  # not used
    if node.get("class_weights"):  # an export has them as numbers already
        node["class_weights"] = description.get("class_weights", node["class_weights"])
        is_known = isinstance(node["class_weights"], list)
        parts["class_weights"] = torch.tensor(node["class_weights"]) if is_known else None
    with global_state_kept():
        network = Network(architecture | {"lora": None}, len(description["classes"]))
        layout = layout_of(network)
        module = build_classifier(
            node, stored_objective(description), network=network, plan=FreezeSchedule({}), **parts
        )
        with suppress(RuntimeError, AttributeError):  # it asks for a Trainer
            module.setup("fit")
        module.configure_model()
    state = network_state(architecture, state_dict)
    others = {k.removeprefix(OTHERS): state.pop(k) for k in list(state) if k.startswith(OTHERS)}
    if is_only_network(module, network, layout):
        load_stored(network, state, architecture["name"])
        return network.eval().requires_grad_(False)
    others |= {
        key: value
        for key, value in state_dict.items()
        if not key.startswith(("network.", PROJECTION))
    }
    load_stored(module, {f"network.{k}": v for k, v in state.items()} | others, node["_target_"])
    return OwnForward(module, network.architecture | {"module": node}).eval().requires_grad_(False)
