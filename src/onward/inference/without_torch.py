"""Opening an ONNX export in a program that does not want to wait for torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onward.config.build import locate
from onward.config.tree import Tree
from onward.engine.hardware.allocator import return_freed_memory
from onward.inference.manifests import (
    USUAL_PREDICTOR,
    Export,
    ExportManifest,
    ModuleManifest,
    find_export,
)
from onward.inference.onnx_program import LeanProgram, OnnxProgram
from onward.inference.predictor import first_output

STAND_INS = {USUAL_PREDICTOR: "onward.tasks.images.onnx_classifier.OnnxClassifier"}
"""For a Predictor, the class that gives its answers without torch."""


def find_onnx(path: Path, device: str) -> Export | None:
    """None for any other model, and for a device that only torch can check."""
    return find_export(path, only="onnx") if device in ("auto", "cpu") else None


def load_onnx(path: Path, device: str) -> Any:
    """None where torch is needed."""
    if not (export := find_onnx(path, device)):
        return None
    model, manifest = export
    if isinstance(manifest, ModuleManifest):
        return OnnxProgram(model, device)
    return onnx_predictor(export, device) if has_stand_in(export) else None


def has_stand_in(export: Export) -> bool:
    return isinstance(manifest := export[1], ExportManifest) and manifest.predictor in STAND_INS


def onnx_predictor(export: Export, device: str, threads: int | None = None) -> Any:
    """For an export that `has_stand_in`."""
    program, description = OnnxProgram(export[0], device, threads), vars(export[1])
    return locate(STAND_INS[description["predictor"]], "predictor").around(program, description)


def lean_predictor(export: Export, device: str, threads: int, rejects: bool) -> Any:
    """For a server, in little memory. None where torch is needed, if only to say what is wrong."""
    model, manifest = export
    if isinstance(manifest, ModuleManifest):
        settings, description = Tree(manifest.settings), manifest.task
        name = settings.get("data._task_") and (
            settings.get("model._predictor_") or USUAL_PREDICTOR
        )
    else:
        name, description = manifest.predictor, vars(manifest)
    if name not in STAND_INS or not {"classes", "preprocessing"} <= description.keys():
        return None
    references = description.get("references") if rejects else None
    return_freed_memory()
    program = LeanProgram(model, device, threads, features=bool(references))
    kind = locate(STAND_INS[name], "predictor")
    predictor = kind.around(program, description | {"references": references})
    with suppress(Exception):  # a model that cannot answer fails now, not at the first request
        blank = np.zeros((1, 3, *predictor.preprocessing.shape), np.float32)
        if first_output(program(blank)).shape == (1, len(predictor.classes)):
            return predictor
    return None
