"""Refusing impossible values up front."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from onward.commands.config.settings import AUTO, Settings
from onward.engine.errors import UserError, suggest


@dataclass(frozen=True)
class Rule:
    wording: str
    accepts: Callable[[Any], bool]
    choices: tuple[object, ...] = ()

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wording} or {other.wording}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.choices + other.choices,
        )


def whole(minimum: int) -> Rule:
    return Rule(f"a whole number from {minimum} up", lambda v: type(v) is int and v >= minimum)


def number(low: float, high: float = math.inf) -> Rule:
    wording = f"a number from {low:g} " + ("up" if high == math.inf else f"to {high:g}")
    return Rule(
        wording, lambda v: type(v) in (int, float) and low <= v <= high and math.isfinite(v)
    )


def one_of(*choices: object) -> Rule:
    return Rule(", ".join(map(str, choices)), lambda value: value in choices, choices)


auto = one_of(AUTO)
null = Rule("null", lambda value: value is None)
flag = Rule("true or false", lambda value: type(value) is bool)
text = Rule("text", lambda value: isinstance(value, str))
positive = Rule("a number above 0", lambda value: number(0).accepts(value) and value > 0)
share = Rule(
    "a fraction above 0.0, up to 1.0", lambda value: type(value) is float and 0 < value <= 1
)
device_ids = Rule(
    "a list of device numbers",
    lambda v: isinstance(v, list) and len(v) > 0 and all(map(whole(0).accepts, v)),
)
time_span = Rule("DD:HH:MM:SS", lambda value: seconds_in(value) is not None)

ENGINE_RULES = {
    "seed": whole(0),
    "threads": whole(1) | auto,
    "allow_data_change": flag,
    "data.batch_size": whole(1),
    "data.num_workers": whole(0) | auto,
    "optimizer.lr": positive | auto | null,
    "optimizer.weight_decay": number(0),
    "optimizer.momentum": number(0, 1),
    "scheduler.warmup": number(0, 1),
    "scheduler.floor": number(0, 1),
    "scheduler.gamma": number(0, 1),
    "scheduler.every_n_epochs": whole(1),
    "scheduler.patience": whole(0),
    "scheduler.mode": one_of("min", "max") | auto,
    "trainer.accelerator": one_of("auto", "cpu", "gpu", "cuda", "mps"),
    "trainer.devices": whole(1) | device_ids | one_of("auto", -1),
    "trainer.num_nodes": whole(1) | auto,
    "trainer.strategy": one_of("auto", "ddp", "dp", "fsdp"),
    "trainer.precision": one_of("auto", "32-true", "16-mixed", "bf16-mixed", 32, 16, "bf16"),
    "trainer.deterministic": flag | one_of("warn"),
    "trainer.max_epochs": whole(1) | one_of("auto", -1) | null,
    "trainer.max_steps": whole(1) | one_of(-1),
    "trainer.max_time": time_span | null,
    "trainer.accumulate_grad_batches": whole(1) | auto,
    "trainer.gradient_clip_val": number(0) | null,
    "trainer.gradient_clip_algorithm": one_of("norm", "value") | null,
    "trainer.val_check_interval": whole(1) | share | null,
    "trainer.check_val_every_n_epoch": whole(1) | null,
    "trainer.limit_train_batches": whole(1) | share | null,
    "trainer.limit_val_batches": whole(0) | share | null,
    "trainer.limit_test_batches": whole(0) | share | null,
    "trainer.log_every_n_steps": whole(0),
    "checkpoint.every_n_steps": whole(0) | null,
    "checkpoint.every_n_epochs": whole(0) | null,
    "checkpoint.every_n_minutes": number(0) | null,
    "checkpoint.keep_last": whole(1) | one_of(-1),
    "checkpoint.keep_best": whole(0) | one_of(-1),
    "checkpoint.monitor": text,
    "checkpoint.mode": one_of("min", "max") | auto,
}


def check(settings: Settings, rules: Mapping[str, Rule]) -> None:
    """Keys that the settings lack are passed over."""
    for key, rule in rules.items():
        if key in settings and not rule.accepts(value := settings[key]):
            guess = suggest(value, rule.choices).partition("Choose")[0] if rule.choices else ""
            raise UserError(f"{key}={value} is not possible.", f"{guess}It takes {rule.wording}.")


def check_engine_settings(settings: Settings) -> None:
    for group in ("data", "model", "optimizer", "scheduler", "trainer", "checkpoint"):
        if not (settings.get(group) and isinstance(settings[group], dict)):
            raise UserError(
                f"There are no {group} settings.", "`onward train --help` lists the choices."
            )
    check(settings, ENGINE_RULES)


def seconds_in(span: Any) -> float | None:
    """The Trainer's two ways to write a time: `DD:HH:MM:SS`, or `{minutes: 5}`."""
    if isinstance(span, str) and re.fullmatch(r"\d+(:\d+){3}", span):
        span = dict(
            zip(("days", "hours", "minutes", "seconds"), map(int, span.split(":")), strict=True)
        )
    try:
        return timedelta(**span).total_seconds()
    except TypeError:
        return None
