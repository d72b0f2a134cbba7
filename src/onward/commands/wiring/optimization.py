"""The optimizer, its schedule, and the metric that everything watches."""

import re
from functools import partial
from typing import Any

from onward.commands.settings import AUTO, Settings
from onward.commands.wiring.components import build
from onward.commands.wiring.hardware import is_sharded, precision_in_use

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
    follow_monitor(settings, "scheduler")
    return {
        "optimizer": build(node | {"_partial_": True}, "optimizer", **extra),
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


def _can_fuse(settings: Settings) -> bool:
    """A fused optimizer unscales gradients itself, which is too late for clipping and logging."""
    return (
        precision_in_use(settings) != "16-mixed"
        and settings["trainer.accelerator"] in ("cpu", "cuda")
        and not is_sharded(settings)
    )
