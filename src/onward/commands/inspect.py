"""`onward inspect`: what a checkpoint holds, and whether it is sound."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.commands.config.compose import compose
from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.config.trust import refuse_unknown_targets
from onward.commands.config.validation import check, flag, one_of
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import table
from onward.engine.errors import UserError
from onward.engine.files import write_output


def run(request: Request) -> None:
    settings = compose(request)
    check(settings, {"tensors": flag, "format": one_of("table", "json")})
    checkpoint = open_checkpoint(settings["ckpt_path"] or "last", settings["run_dir"])
    problem = _non_finite(checkpoint) or _misfit(checkpoint, request)
    facts = {"sound": problem is None} | describe(checkpoint, settings["tensors"])
    if settings["output"]:
        write_output(Path(settings["output"]), facts)
    print(json.dumps(facts, indent=2) if settings["format"] == "json" else table((), _rows(facts)))
    if problem:
        raise problem


def describe(checkpoint: Checkpoint, with_tensors: bool) -> dict[str, Any]:
    ours, contents = checkpoint.ours, checkpoint.contents
    weights = dict(tensors_in(contents["state_dict"]))
    best = next(iter(checkpoint.ranking()), None)
    files = filter(Path.is_file, (checkpoint.path, *checkpoint.path.rglob("*")))
    facts = {
        "path": str(checkpoint.path),
        "format_version": ours["format_version"],
        "model": checkpoint.settings["model"].get("name")
        or checkpoint.settings["model"]["_target_"],
        "global_step": checkpoint.step,
        "epoch": ours["position"]["epoch"],
        "samples_into_epoch": ours["position"]["samples"],
        "finished": ours["finished"],
        "seed": ours["seed"],
        "metrics": {name: value for name, value in ours["metrics"].items() if name.count("/") < 2},
        "best": {"step": best, ours["monitor"]: ours["validations"][best][ours["monitor"]]}
        if best
        else None,
        "classes": checkpoint.task.get("classes"),
        "preprocessing": checkpoint.task.get("preprocessing"),
        "sizes": {
            "file_bytes": sum(file.stat().st_size for file in files),
            "weight_count": sum(weight.numel() for weight in weights.values()),
            "weight_bytes": sum(weight.nbytes for weight in weights.values()),
            "optimizer_bytes": sum(
                state.nbytes for _, state in tensors_in(contents["optimizer_states"])
            ),
        },
        "optimizer": ", ".join(optimizer["kind"] for optimizer in ours["optimizers"]),
        "scaler": contents.get("MixedPrecision"),
        "environment": ours["environment"] | ours["versions"],
    }
    if with_tensors:
        facts["tensors"] = {name: f"{list(t.shape)} {t.dtype}" for name, t in weights.items()}
    return facts


def _rows(facts: dict[str, Any], indent: str = "") -> Iterator[tuple[str, object]]:
    for name, value in facts.items():
        if isinstance(value, dict) and value:
            yield indent + name, ""
            yield from _rows(value, indent + "  ")
        elif isinstance(value, list | tuple):
            yield indent + name, ", ".join(map(str, value))
        else:
            yield indent + name, "-" if value in (None, {}) else value


def _non_finite(checkpoint: Checkpoint) -> UserError | None:
    for name, weight in tensors_in(checkpoint.contents["state_dict"]):
        if weight.isnan().any():
            return UserError(
                f"{name} in {checkpoint.path} holds NaN.", "Use an earlier checkpoint."
            )
    return None


def _misfit(checkpoint: Checkpoint, request: Request) -> UserError | None:
    """Builds the model that the checkpoint describes, without its data."""
    try:
        if "architecture" in checkpoint.task:
            from onward.tasks.images.model.network import restore_network

            restore_network(checkpoint.task, checkpoint.contents["state_dict"])
        else:
            from onward.commands.wiring.task import build_model

            settings = Settings(checkpoint.settings)
            refuse_unknown_targets(settings, request)
            checkpoint.require_fit(build_model(settings).state_dict())
    except UserError as error:
        return error
    return None
