"""What training changes in a module and its optimizers, and a stock checkpoint forgets."""

from typing import Any

from lightning import Trainer
from torch import nn

from onward.engine.hardware.sharding import placed_like

Groups = list[list[list[str]]]
"""For each optimizer, the names of the parameters in each of its groups."""


def _options(layer: nn.Module) -> dict[str, Any]:
    """Its mode, and for torch's own layers the likes of `track_running_stats` or dropout's `p`."""
    if not type(layer).__module__.startswith("torch.nn."):
        return {"training": layer.training}
    plain = (bool, int, float, type(None))
    return {k: v for k, v in vars(layer).items() if type(v) in plain and not k.startswith("_")}


class ModuleState:
    """Only what differs from the start of the fit is saved: a resume builds that start again."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        # A callback that sets these from the position also obeys settings that a resume changed.
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._keeps_flags = not any(getattr(one, "derives_freezing", False) for one in callbacks)
        self._start = self._flags()
        # As they are called now: pruning, for one, renames them later.
        self._names = {parameter: name for name, parameter in self.module.named_parameters()}
        self._first_groups = self._groups_before_epoch = self._groups()

    def begin_epoch(self, saved: dict[str, Any] | None) -> None:
        """Before the hooks that start an epoch. If they run again, they add their groups again."""
        if saved and "groups" in saved:
            self._regroup(saved["groups_before_epoch"])
        self._groups_before_epoch = self._groups()

    def shared(self, is_finished: bool, mid_window: bool) -> dict[str, Any]:
        """What all ranks have alike."""
        state: dict[str, Any] = {
            kind: {name: on for name, on in flags.items() if on != self._start[kind].get(name)}
            for kind, flags in self._flags().items()
        }
        if (groups := self._groups()) != self._first_groups:
            before = groups if is_finished else self._groups_before_epoch
            state |= {"groups": groups, "groups_before_epoch": before}
        if mid_window or not self.module.automatic_optimization:  # they count in the next step
            named = self.module.named_parameters()
            state["gradients"] = {name: p.grad for name, p in named if p.grad is not None}
        return {kind: part for kind, part in state.items() if part}

    def restore(self, shared: dict[str, Any]) -> None:
        parameters, layers = dict(self.module.named_parameters()), dict(self.module.named_modules())
        for name in shared.get("requires_grad", {}).keys() & parameters.keys():
            parameters[name].requires_grad_(shared["requires_grad"][name])
        for name, value in shared.get("options", {}).items():
            if (place := name.rpartition("."))[0] in layers:
                setattr(layers[place[0]], place[2], value)
        if "groups" in shared:
            self._regroup(shared["groups"])
        for name, gradient in shared.get("gradients", {}).items():
            parameter = parameters[name]
            parameter.grad = parameter.detach().clone().copy_(placed_like(parameter, gradient))

    def _flags(self) -> dict[str, dict[str, Any]]:
        # During a validation, as when a stock ModelCheckpoint saves, every layer is in eval mode.
        module = self.module if self._keeps_flags else nn.Module()
        layers = () if self.trainer.validating else module.named_modules()
        return {
            "requires_grad": {name: p.requires_grad for name, p in module.named_parameters()},
            "options": {
                f"{name}.{key}": value
                for name, layer in layers
                for key, value in _options(layer).items()
            },
        }

    def _groups(self) -> Groups:
        names = {p: name for name, p in self.module.named_parameters()} | self._names
        return [
            [[names.get(p, "") for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.trainer.optimizers
        ]

    def _regroup(self, saved: Groups) -> None:
        """A new group has no options of its own until the optimizer's state is loaded."""
        parameters = dict(self.module.named_parameters())
        for optimizer, wanted, now in zip(
            self.trainer.optimizers, saved, self._groups(), strict=False
        ):
            del optimizer.param_groups[len(wanted) :]
            for group, names, held in zip(optimizer.param_groups, wanted, now, strict=False):
                if names != held:
                    group["params"] = [parameters[name] for name in names]
            for names in wanted[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[name] for name in names]})
