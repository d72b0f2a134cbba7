"""Opening an ONNX export in a program that does not want to wait for torch."""

from pathlib import Path
from typing import Any

from onward.config.build import locate
from onward.inference.manifests import USUAL_PREDICTOR, ModuleManifest, find_export
from onward.inference.onnx_program import OnnxProgram

STAND_INS = {USUAL_PREDICTOR: "onward.tasks.images.onnx_classifier.OnnxClassifier"}
"""For a Predictor, the class that gives its answers without torch."""


def load_onnx(path: Path, device: str) -> Any:
    """None for any other model, and for a device that only torch can check."""
    if device not in ("auto", "cpu") or not (export := find_export(path, only="onnx")):
        return None
    model, manifest = export
    if isinstance(manifest, ModuleManifest):
        return OnnxProgram(model, device)
    if manifest.predictor not in STAND_INS:
        return None
    program = OnnxProgram(model, device)
    return locate(STAND_INS[manifest.predictor], "predictor").around(program, vars(manifest))
