"""What it means to continue a run with other settings than it had."""

from fnmatch import fnmatch
from pathlib import Path

from onward.commands.config.settings import AUTO, Settings
from onward.engine.errors import UserError

HARMLESS = (
    *("id", "name", "resolved", "run_dir", "ckpt_path", "allow_data_change"),
    *("checkpoint.*", "logger.*", "guard.*", "data.num_workers", "*.cache_gb"),
    *(
        "data.root",
        "data.labels",
        "data.max_skipped",
    ),  # what counts is the content, which the task checks
    *("trainer.max_time", "trainer.log_every_n_steps", "trainer.enable_*", "trainer.profiler"),
)
FIXED = (
    *("model._target_", "model.name", "model.pretrained", "model.weights", "model.carry_over"),
    *("data._target_", "trainer.fast_dev_run"),
)
# These follow the machine that a launch finds itself on, if they were left open.
FOLLOW_HARDWARE = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision"),
    *("trainer.strategy", "data.num_workers"),
)


def reopened(saved: Settings) -> Settings:
    """With `auto` again wherever it was typed, so that a value typed now can be told apart."""
    settings = saved.copy()
    for key in filter(settings.__contains__, saved.get("resolved", [])):
        settings[key] = AUTO
    return settings


def keep_resolved(settings: Settings, saved: Settings) -> None:
    """A key that is still open keeps the value that it was given."""
    still_resolved = []
    for key in saved.get("resolved", []):
        if key not in settings or settings[key] not in (AUTO, None):
            continue
        target = f"{key.rpartition('.')[0]}._target_"
        if key in FOLLOW_HARDWARE:
            settings[key] = AUTO
        elif settings.get(target) == saved.get(target):
            settings[key] = saved[key]
            still_resolved.append(key)
    settings["resolved"] = still_resolved


def course_changes(before: Settings, now: Settings) -> dict[str, str]:
    """Each key whose change alters the result, and how it changed."""
    old, new = before.flat(), now.flat()
    return {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and not any(fnmatch(key, name) for name in HARMLESS)
    }


def refuse_impossible(before: Settings, now: Settings) -> None:
    old, new = before.get("model.weights"), now.get("model.weights")
    if old and new and Path(old).name == Path(new).name:
        now["model.weights"] = old  # the same command, in a project that has moved
    changes = course_changes(before, now)
    if refused := [changes[key] for key in FIXED if key in changes and now.get(key) != AUTO]:
        raise cannot_continue("; ".join(refused))


def cannot_continue(change: str) -> UserError:
    return UserError(
        f"A run cannot continue with this change: {change}.",
        "Leave it out, or start a new run from these weights: drop ckpt_path, and give "
        "model.weights=CHECKPOINT and a new run_dir.",
    )
