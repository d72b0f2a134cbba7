"""What a checkpoint holds: Lightning's own keys, and ours under `onward`."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError
from onward.engine.run import MadeByScript, Run
from onward.migrations import FORMAT_VERSION

KEY = "onward"
LEARNT = "learnt"
MANY_METRICS = 50  # more than these are stored in a leaner way
LIGHTNING_KEYS = ("state_dict", "optimizer_states", "lr_schedulers", "callbacks", "global_step")
OUR_KEYS = (
    *("settings", "task", "seed", "versions", "environment", "metric_rows"),
    *("position", "samples_per_epoch", "logger_step", "optimizers", "ranks", "latest_metrics"),
    *("monitor", "mode", "metrics", "validations", "finished", "should_stop"),
)


class DamagedCheckpoint(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"{path} is damaged: {problem}.",
            "Name the run folder instead, so that its newest sound checkpoint is used, or copy the "
            "file again from its source.",
        )
        self.args = (path, problem)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    contents: dict[str, Any]

    @property
    def ours(self) -> dict[str, Any]:
        return self.contents[KEY]

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def script(self) -> dict[str, Any] | None:
        """What identifies the run, if a script saved this."""
        return self.ours["settings"] if "started_from" in self.ours["settings"] else None

    @property
    def settings(self) -> dict[str, Any]:
        """Those that build the model and the data again."""
        if self.script:
            raise MadeByScript(self.path)
        return self.ours["settings"]

    @property
    def task(self) -> dict[str, Any]:
        return self.ours["task"]

    @property
    def learnt(self) -> dict[str, Any]:
        """Plain values that belong to this step's weights, where `task` holds for the whole run."""
        return self.ours.get(LEARNT, {})

    @property
    def run_folder(self) -> Path | None:
        """None for a checkpoint that was copied out of its run."""
        folder = self.path.parent if len(self.path.parts) > 2 else self.path.absolute().parent
        run = Run(folder.parent)
        return run.folder if run.checkpoints == folder and run.summary_file.is_file() else None

    def misfits(self, state_dict: dict[str, Any]) -> list[str]:
        """How the saved weights fail to fit a model with this `state_dict`."""
        lazy = {name for name, value in state_dict.items() if hasattr(value, "materialize")}
        saved, wanted = (
            {k: () if k in lazy else tuple(getattr(v, "shape", ())) for k, v in weights.items()}
            for weights in (unpruned(self.contents["state_dict"], state_dict), state_dict)
        )
        return [
            f"{name} is {saved.get(name, 'absent')} in the checkpoint "
            f"and {wanted.get(name, 'absent')} in the model"
            for name in wanted | saved
            if saved.get(name) != wanted.get(name)
        ]

    def require_fit(self, state_dict: dict[str, Any]) -> None:
        if misfits := self.misfits(state_dict):
            raise UserError(
                f"The weights in {self.path} do not fit the model: {misfits[0]}.",
                "Use the version of the model's code that wrote the checkpoint.",
            )

    def ranking(self) -> list[int]:
        return rank_steps(self.ours["validations"], self.ours["monitor"], self.ours["mode"])


def rank_steps(validations: dict[int, dict[str, float]], monitor: str, mode: str) -> list[int]:
    """Validated steps, best first. A tie goes to the lower `val/loss`, then to the earlier step."""
    sign = 1 if mode == "min" else -1
    order = [
        (sign * metrics[monitor], metrics.get("val/loss", 0.0), step)
        for step, metrics in validations.items()
        if monitor in metrics
    ]
    return [step for *_, step in sorted(order)]


def training_weights(contents: dict[str, Any]) -> dict[str, Any]:
    """With weight averaging, `state_dict` holds the average and the live weights lie beside it."""
    return contents.get("current_model_state", contents["state_dict"])


def pruned_weights(names: Collection[str]) -> list[str]:
    """Those that torch's pruning has replaced by an original and a mask."""
    weights = (name.removesuffix("_mask") for name in names if name.endswith("_mask"))
    return [name for name in weights if f"{name}_orig" in names]


def unpruned(weights: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """With its mask applied to each weight that the model has whole."""
    weights = copy.copy(weights)
    for name in set(pruned_weights(weights)).intersection(wanted):
        weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")
    return weights


def check_contents(path: Path, contents: Any) -> None:
    if not isinstance(contents, dict) or not isinstance(contents.get(KEY), dict):
        raise UserError(
            f"{path} is not an Onward checkpoint: it has no '{KEY}' key.",
            "To start a new run from its weights, give it as model.weights instead.",
        )
    version = contents[KEY].get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}; this Onward reads up to {FORMAT_VERSION}.",
            "Upgrade Onward to the release that wrote it, or a newer one.",
        )
    missing = [key for key in LIGHTNING_KEYS if key not in contents]
    missing += [f"{KEY}.{key}" for key in ("format_version", *OUR_KEYS) if key not in contents[KEY]]
    if missing:
        raise DamagedCheckpoint(path, f"it lacks {', '.join(missing)}")
