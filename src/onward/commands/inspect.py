"""`onward inspect`: what a checkpoint holds, and whether it is sound."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import renamed
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.console import show
from onward.engine.errors import UserError
from onward.engine.outputs import check_output, paths_in, write_output
from onward.engine.text import table
from onward.inference.exports import predictor_name, trained_network


class InspectOptions(CheckpointOptions):
    tensors: bool
    format: Literal["table", "json"]


def run(request: Request) -> None:
    options = compose_options(InspectOptions, request)
    checkpoint = open_checkpoint(options.ckpt_path or "last", options.run_dir)
    problem = _non_finite(checkpoint) or _misfit(checkpoint, request)
    facts = {"sound": problem is None} | describe(checkpoint, options.tensors)
    if options.output:
        inputs = [str(checkpoint.path), *paths_in(checkpoint.settings)]
        write_output(check_output(options.output, inputs, "facts.json"), facts)
    show(json.dumps(facts, indent=2) if options.format == "json" else table((), _rows(facts)))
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
        if predictor_name(checkpoint):
            trained_network(checkpoint, request.trusted)
        else:
            from onward.launch.tasks import model_alone  # it imports Lightning

            model = model_alone(checkpoint, request)
            renamed(checkpoint, model).require_fit(model.state_dict())
    except UserError as error:
        return error
    return None
