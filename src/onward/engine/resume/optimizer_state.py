"""Fitting saved optimizer state to groups that training added, and to changed settings.

A saved optimizer also holds its rates and options, which would overwrite what the user typed. So
after a change only its moments are kept, matched to parameters by name; the rest is built anew.
"""

import logging
from typing import Any

import torch
from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.engine.errors import UserError
from onward.engine.recipe.schedule import Schedule

log = logging.getLogger(__name__)
Groups = list[list[list[str]]]
"""For each optimizer, the names of the parameters in each of its groups."""


class ParameterGroups:
    """Those that training adds to an optimizer, as unfreezing does. Lightning forgets them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        # As they are called now: pruning, for one, renames them later.
        self._parameters = dict(trainer.lightning_module.named_parameters())
        self._first = self._before_epoch = self._now()

    def begin_epoch(self, saved: dict[str, Any]) -> None:
        """Before the hooks that start an epoch. If they run again, they add their groups again."""
        self.restore(saved.get("groups_before_epoch"))
        self._before_epoch = self._now()

    def saved(self, is_between_epochs: bool) -> dict[str, Groups]:
        if (now := self._now()) == self._first:
            return {}
        return {
            "groups": now,
            "groups_before_epoch": now if is_between_epochs else self._before_epoch,
        }

    def restore(self, saved: Groups | None) -> None:
        """A new group has no options of its own until the optimizer's state is loaded."""
        parameters = dict(self.trainer.lightning_module.named_parameters()) | self._parameters
        for optimizer, wanted, now in zip(
            self.trainer.optimizers, saved or (), self._now(), strict=False
        ):
            del optimizer.param_groups[len(wanted) :]
            for group, names, held in zip(optimizer.param_groups, wanted, now, strict=False):
                if names != held:
                    group["params"] = [parameters[name] for name in names]
            for names in wanted[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[name] for name in names]})

    def _now(self) -> Groups:
        named = (*self.trainer.lightning_module.named_parameters(), *self._parameters.items())
        names = {parameter: name for name, parameter in named}
        return [
            [[names.get(p, "") for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.trainer.optimizers
        ]


def describe(trainer: Trainer) -> list[dict[str, Any]]:
    """What `adapt` needs to know of each optimizer. Take it before any state is restored."""
    names: dict[torch.Tensor, str] = {
        parameter: name for name, parameter in trainer.lightning_module.named_parameters()
    }
    return [
        {
            "kind": type(optimizer).__name__,
            "parameters": [names.get(parameter, "") for parameter in parameters_in(optimizer)],
            "rate": float(optimizer.param_groups[0]["lr"]),
        }
        for optimizer in trainer.optimizers
    ]


def adapt(
    checkpoint: dict[str, Any],
    trainer: Trainer,
    before: list[dict[str, Any]],
    groups: Groups | None = None,
) -> None:
    """Rewrite `checkpoint` for the trainer's new optimizers and schedulers.

    `groups` names each optimizer's parameters, if training has changed them. Such optimizers cannot
    be built from the settings, so they go on as they were.
    """
    if groups:
        _refuse_other_optimizers(describe(trainer), before)
        return
    now, saved = describe(trainer), checkpoint["optimizer_states"]
    states = checkpoint["lr_schedulers"]
    for config, state in zip(trainer.lr_scheduler_configs, states, strict=False):
        scheduler = config.scheduler
        if isinstance(scheduler, Schedule):
            scheduler.load_state_dict(state)
        elif isinstance(scheduler, ReduceLROnPlateau):
            number = trainer.optimizers.index(scheduler.optimizer)
            for group in scheduler.optimizer.param_groups:
                group["lr"] *= saved[number]["param_groups"][0]["lr"] / before[number]["rate"]
            kept = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
            scheduler.load_state_dict({key: state[key] for key in kept if key in state})
        else:
            for _ in range(_steps_taken(state)):
                scheduler.step()
    scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
    for optimizer, state, old in zip(trainer.optimizers, saved, before, strict=False):
        rate = state["param_groups"][0]["lr"]
        if optimizer not in scheduled and rate != old["rate"]:
            for group in optimizer.param_groups:  # the module has changed the rate by hand
                group["lr"] = rate * (group["lr"] / old["rate"]) if old["rate"] else rate
    checkpoint["lr_schedulers"] = [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs]
    checkpoint["optimizer_states"] = [
        optimizer.state_dict() | {"state": _moments(optimizer, state["state"], old, new)}
        for optimizer, state, old, new in zip(trainer.optimizers, saved, before, now, strict=False)
    ]


def _steps_taken(state: dict[str, Any]) -> int:
    """A scheduler that only chains others does not count them itself."""
    parts = [p for value in state.values() if isinstance(value, list) for p in value]
    inner = (_steps_taken(part) for part in parts if isinstance(part, dict))
    return state.get("last_epoch", max(inner, default=0))


def _refuse_other_optimizers(now: list[dict[str, Any]], before: list[dict[str, Any]]) -> None:
    if [one["kind"] for one in now] != [one["kind"] for one in before]:
        raise UserError(
            "Training has added parameters to the optimizer, so it cannot become another kind.",
            "Leave optimizer= out, or start a new run with model.weights=CHECKPOINT.",
        )
    log.warning(
        "Training has added parameters to the optimizer, so its rates and options, and the "
        "scheduler's, stay as they were saved."
    )


def _moments(
    optimizer: Optimizer, saved: dict[int, Any], old: dict[str, Any], new: dict[str, Any]
) -> dict[int, Any]:
    if old["kind"] != new["kind"]:
        log.info("%s starts with no history: that of %s does not fit it.", new["kind"], old["kind"])
        return {}
    by_name = {old["parameters"][number]: state for number, state in saved.items()}
    pairs = enumerate(zip(new["parameters"], parameters_in(optimizer), strict=True))
    return {
        number: {key: laid_out_like(parameter, value) for key, value in by_name[name].items()}
        for number, (name, parameter) in pairs
        if name in by_name
    }


def laid_out_like(parameter: torch.Tensor, value: Any) -> Any:
    """Fused optimizers ignore strides, so a moment must be laid out like its parameter."""
    if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
        return value
    return torch.empty_strided(value.shape, parameter.stride(), dtype=value.dtype).copy_(value)


def parameters_in(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [p for one in optimizers for group in one.param_groups for p in group["params"]]
