"""The JSON file beside an exported model: `model.onnx` is described by `model.onnx.json`."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from onward.engine.errors import UserError, require_choice
from onward.engine.files import write_json
from onward.inference.formats import FORMATS

FORMAT_VERSION = 1
STEPS = [
    "Apply the EXIF rotation and convert to RGB, with any transparency on white.",
    "Scale the shorter side to `resize` (the longer rounds down) with Pillow's `interpolation`.",
    "Crop the central square of side `size`; each margin is round((side - size) / 2).",
    "Divide by 255, subtract `mean` and divide by `std`, per channel.",
    "Stack as float32 (batch, 3, size, size). The output is logits, in the order of `classes`.",
]
_EXPORT_AGAIN = "Copy the model and its JSON file together, or run `onward export` again."


@dataclass(frozen=True)
class ExportManifest:
    format: str
    classes: list[str]
    preprocessing: dict[str, Any]
    architecture: dict[str, Any]
    source: dict[str, Any]
    """The checkpoint's step, scores and library versions."""
    sha256: str

    def write_beside(self, model: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "file": model.name, "steps": STEPS}
        write_json(manifest_of(model), header | asdict(self))


def manifest_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_export(path: Path) -> tuple[Path, ExportManifest] | None:
    """The model file and its manifest, given either or their folder. None if it is no export."""
    if path.is_dir():
        models = [path / kind.file_name for kind in FORMATS.values()]
    else:
        models = [path.with_suffix("") if path.suffix == ".json" else path]
    models = [model for model in models if manifest_of(model).is_file()]
    if len(models) > 1:
        raise UserError(
            f"{path} holds several exports: {', '.join(model.name for model in models)}.",
            f"Name the file, such as {models[0]}.",
        )
    return (models[0], _read_manifest(models[0])) if models else None


def _read_manifest(model: Path) -> ExportManifest:
    path = manifest_of(model)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {saved['format_version']}; "
                f"this Onward reads up to {FORMAT_VERSION}.",
                "Update Onward.",
            )
        manifest = ExportManifest(
            **{field.name: saved[field.name] for field in fields(ExportManifest)}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} does not describe an export ({error!r}).", _EXPORT_AGAIN
        ) from error
    require_choice("format", manifest.format, FORMATS)
    if not model.is_file():
        raise UserError(f"{model} is missing.", _EXPORT_AGAIN)
    if digest(model) != manifest.sha256:
        raise UserError(
            f"{model} is damaged or was changed: its SHA-256 is not the one in {path.name}.",
            _EXPORT_AGAIN,
        )
    return manifest
