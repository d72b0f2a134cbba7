"""The optimizer, its schedule, and the metric that everything watches."""

import re
from functools import partial
from typing import Any

import torch

from onward.commands.config.settings import AUTO, Settings
from onward.commands.wiring.components import build
from onward.commands.wiring.hardware import is_sharded, precision_in_use
from onward.engine.errors import UserError

DEFAULT_RATES = {"torch.optim.SGD": 0.03}
DEFAULT_RATE = 1e-3
FUSED = ("torch.optim.Adam", "torch.optim.AdamW")  # fused SGD cannot take on layers part way
LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|perplexity", re.IGNORECASE)


def optimization(settings: Settings) -> dict[str, partial]:
    """Factories: `optimizer(parameters)` and `scheduler(optimizer, trainer)`."""
    node = settings["optimizer"]
    default_rate = DEFAULT_RATES.get(node["_target_"], DEFAULT_RATE)
    # `auto` stays open for the range test, which needs a model to be built first.
    extra: dict[str, Any] = {
        "lr": default_rate if node["lr"] == AUTO else settings.resolve("optimizer.lr", default_rate)
    }
    if "fused" not in node and node["_target_"] in FUSED and _can_fuse(settings):
        extra["fused"] = True
    if node.get("nesterov") and node.get("momentum") == 0:
        extra["nesterov"] = False  # it only says how momentum is applied
    optimizer = build(node | {"_partial_": True}, "optimizer", **extra)
    if node["_target_"].startswith("torch.optim."):
        _try_out(optimizer)
    follow_monitor(settings, "scheduler")
    return {
        "optimizer": optimizer,
        "scheduler": build(settings["scheduler"] | {"_partial_": True}, "scheduler"),
    }


def follow_monitor(settings: Settings, key: str) -> None:
    """Settle `monitor: auto` and `mode: auto` under `key`."""
    if f"{key}.monitor" in settings:
        default = settings.resolve("checkpoint.monitor", "val/loss")
        monitor = settings.resolve(f"{key}.monitor", default)
        if f"{key}.mode" in settings:
            if f"{key}.mode" in settings.get("resolved", []):
                settings[f"{key}.mode"] = AUTO  # a resume may have changed the monitor
            settings.resolve(
                f"{key}.mode", "min" if LOWER_IS_BETTER.search(str(monitor)) else "max"
            )


def _try_out(optimizer: partial) -> None:
    try:
        optimizer([torch.zeros(2, 2, requires_grad=True)])
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        options = ", ".join(f"{name}={value}" for name, value in optimizer.keywords.items())
        raise UserError(
            f"The optimizer refuses its settings ({options}): {error}",
            "Correct that optimizer.* setting. A pair is written as optimizer.betas=[0.9,0.999].",
        ) from error


def _can_fuse(settings: Settings) -> bool:
    """A fused optimizer unscales gradients itself, which is too late for clipping and logging."""
    return (
        precision_in_use(settings) != "16-mixed"
        and settings["trainer.accelerator"] in ("cpu", "cuda")
        and not is_sharded(settings)
    )
