"""`onward inspect`: what a checkpoint or an export holds, and whether it is sound."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.console import show
from onward.engine.errors import UserError
from onward.engine.outputs import check_output, paths_in, write_output
from onward.engine.text import table
from onward.inference.formats import FORMATS
from onward.inference.loading import (
    as_predictor,
    open_model,
    predictor_name,
    trained_network,
    unmasked,
)
from onward.inference.manifests import FORMAT_VERSION, Export, ExportManifest, files_of, manifest_of


class InspectOptions(CheckpointOptions):
    tensors: bool
    format: Literal["table", "json"]


def run(request: Request) -> None:
    options = compose_options(InspectOptions, request)
    saved = open_model(options.ckpt_path or "last", options.run_dir)
    inputs: list[str | Path]
    if isinstance(saved, Checkpoint):
        problem = _non_finite(saved.contents["state_dict"], saved.path) or _misfit(saved, request)
        facts = describe(saved, options.tensors)
        inputs = [saved.path, *paths_in(saved.ours["settings"])]
    else:
        facts, problem = describe_export(saved, options.tensors, request)
        inputs = [*files_of(saved[0]), manifest_of(saved[0])]
    facts = {"sound": problem is None} | facts
    if options.output:
        write_output(check_output(options.output, inputs, "facts.json"), facts)
    show(json.dumps(facts, indent=2) if options.format == "json" else table((), _rows(facts)))
    if problem:
        raise problem


def describe(checkpoint: Checkpoint, with_tensors: bool) -> dict[str, Any]:
    ours, contents = checkpoint.ours, checkpoint.contents
    weights = dict(tensors_in(contents["state_dict"]))
    model = ours["settings"].get("model", {})
    best = next(iter(checkpoint.ranking()), None)
    files = filter(Path.is_file, (checkpoint.path, *checkpoint.path.rglob("*")))
    facts = {
        "path": str(checkpoint.path),
        "format_version": ours["format_version"],
        "model": model.get("name") or model.get("_target_"),
        "global_step": checkpoint.step,
        "epoch": ours["position"]["epoch"],
        "samples_into_epoch": ours["position"]["samples"],
        "finished": ours["finished"],
        "seed": ours["seed"],
        "metrics": _headlines(ours["metrics"]),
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


def describe_export(
    export: Export, with_tensors: bool, request: Request
) -> tuple[dict[str, Any], UserError | None]:
    """Its SHA-256 has been checked. A program is not opened, as that may run what is in it."""
    model, manifest = export
    about, read = vars(manifest), FORMATS[manifest.format].read_tensors
    task, weights = about.get("task", about), dict(tensors_in(read(model))) if read else {}
    facts = {
        "path": str(model),
        "format_version": FORMAT_VERSION,
        "format": manifest.format,
        "quantization": about.get("quantization"),
        "model": task.get("architecture", {}).get("name")
        or about.get("settings", {}).get("model", {}).get("_target_"),
        "global_step": manifest.source["step"],
        "metrics": _headlines(about.get("scores") or {}),
        "checkpoint_metrics": _headlines(manifest.source["metrics"]),
        **{key: task.get(key) for key in ("classes", "preprocessing", "objective")},
        "signature": about.get("signature"),
        **{key: (about.get("decision") or {}).get(key) for key in ("temperature", "recall")},
        "can_reject": bool(about.get("references")),
        "sizes": {"file_bytes": sum(file.stat().st_size for file in files_of(model))},
        "sha256": manifest.sha256,
        "environment": manifest.source["versions"],
    }
    if with_tensors:
        facts["tensors"] = {name: f"{list(t.shape)} {t.dtype}" for name, t in weights.items()}
    try:
        if read and isinstance(manifest, ExportManifest):
            as_predictor(export, "cpu", request.trusted)
    except UserError as error:
        return facts, error
    return facts, _non_finite(weights, model)


def _headlines(metrics: dict[str, float]) -> dict[str, float]:
    """Without those of each class."""
    return {name: value for name, value in metrics.items() if name.count("/") < 2}


def _rows(facts: dict[str, Any], indent: str = "") -> Iterator[tuple[str, object]]:
    for name, value in facts.items():
        if isinstance(value, dict) and value:
            yield indent + name, ""
            yield from _rows(value, indent + "  ")
        elif isinstance(value, list | tuple):
            yield indent + name, ", ".join(map(str, value))
        else:
            yield indent + name, "-" if value in (None, {}) else value


def _non_finite(weights: dict[str, Any], path: Path) -> UserError | None:
    for name, weight in tensors_in(weights):
        if weight.isnan().any():
            return UserError(f"{name} in {path} holds NaN.", "Use an earlier checkpoint.")
    return None


def _misfit(checkpoint: Checkpoint, request: Request) -> UserError | None:
    """Builds the model that the checkpoint describes, without its data."""
    try:
        if predictor_name(checkpoint):
            trained_network(checkpoint, request.trusted)
        elif not checkpoint.script:  # only the script can build that model
            from onward.inference.rebuilding import trained_module  # it imports Lightning

            trained_module(unmasked(checkpoint, request), request.trusted)
    except UserError as error:
        return error
    return None
