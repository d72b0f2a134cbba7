"""The JSON file that describes each export. Reading one needs no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward import migrations
from onward.config.build import locate
from onward.engine.errors import UserError, require_choice
from onward.engine.files import digest, write_json

if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

FORMAT_VERSION = 1
USUAL_PREDICTOR = "onward.tasks.images.predictor.Classifier"
FILE_NAMES = {
    "safetensors": "model.safetensors",
    "state_dict": "model.pth",
    "torchscript": "model.pt",
    "pt2": "model.pt2",
    "onnx": "model.onnx",
}
_EXPORT_AGAIN = "Copy all of the export's files together, or run `onward export` again."


@dataclass(frozen=True)
class ExportManifest:
    format: str
    classes: list[str]
    preprocessing: dict[str, Any]
    architecture: dict[str, Any]
    source: dict[str, Any]
    """The checkpoint's step, scores and library versions, the `id` of its run, and the `history`
    of the samples that it has met."""
    sha256: str
    predictor: str
    objective: dict[str, Any] | None = None
    """How the output is read, where it is not one class's logits against the others'."""
    references: dict[str, Any] | None = None
    """What `reject=` compares an image's features with."""
    decision: dict[str, Any] | None = None
    """The calibration, the thresholds of `recall=`, and the curves from which others can be set."""
    quantization: str | None = None
    scores: dict[str, float] | None = None
    """Its own, on the run's validation split."""
    data_sha256: str | None = None
    """Of the file that holds a large ONNX model's weights."""

    def write_beside(self, model: Path) -> None:
        steps = locate(self.predictor, "predictor").steps(vars(self))
        header = {"format_version": FORMAT_VERSION, "file": model.name, "steps": steps}
        given = {name: value for name, value in asdict(self).items() if value is not None}
        write_json(manifest_of(model), header | given)


@dataclass(frozen=True)
class ModuleManifest:
    """Of a LightningModule that is not a Predictor's network."""

    format: str
    settings: dict[str, Any]
    """The run's, from which the module is rebuilt."""
    shortened: list[str]
    """The settings that were paths, and of which only the last name is kept."""
    task: dict[str, Any]
    signature: dict[str, Any] | None
    """A program's inputs and outputs."""
    source: dict[str, Any]
    sha256: str
    data_sha256: str | None = None

    def write_beside(self, model: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "file": model.name}
        write_json(manifest_of(model), header | asdict(self))


Export = tuple[Path, ExportManifest | ModuleManifest]


def name_of(saved: "Export | Checkpoint") -> str:
    """Which model it is, for the user."""
    if isinstance(saved, tuple):
        return f"{saved[0]} (exported at step {saved[1].source['step']})"
    return f"{saved.path} (step {saved.step})"


def manifest_of(model: Path) -> Path:
    return model.with_name(f"{model.name}.json")


def data_of(model: Path) -> Path:
    """Where an ONNX model that is too large for one file keeps its weights."""
    return model.with_name(f"{model.name}.data")


def files_of(model: Path) -> list[Path]:
    """The one or two that hold the model."""
    return [model, *filter(Path.is_file, [data_of(model)])]


def data_digest(model: Path) -> str | None:
    return digest(data) if (data := data_of(model)).is_file() else None


def has_own_data(model: Path) -> bool:
    """Whether the data file is the one that an export wrote, and may go with that export."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(manifest_of(model).read_bytes())["data_sha256"] == digest(data_of(model))
    return False


def find_export(path: Path, only: str | None = None) -> Export | None:
    """The model file and its manifest, given either or their folder. None if it is no export.

    `only` names the one format that counts.
    """
    if path.is_dir():
        models = [path / name for name in FILE_NAMES.values()]
    else:
        models = [path.with_suffix("") if path.suffix == ".json" else path]
    models = [model for model in models if manifest_of(model).is_file()]
    if len(models) > 1:
        raise UserError(
            f"{path} holds several exports: {', '.join(model.name for model in models)}.",
            f"Name the file, such as {models[0]}.",
        )
    if not models or (only and models[0].name != FILE_NAMES[only]):
        return None
    return models[0], _read_manifest(models[0])


def _read_manifest(model: Path) -> ExportManifest | ModuleManifest:
    path = manifest_of(model)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format_version {saved['format_version']}; "
                f"this Onward reads up to {FORMAT_VERSION}.",
                "Update Onward.",
            )
        saved = migrations.export(saved)
        kind = ModuleManifest if "settings" in saved else ExportManifest
        names = {field.name for field in fields(kind)}
        manifest = kind(**{name: saved[name] for name in names & saved.keys()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} does not describe an export ({error!r}).", _EXPORT_AGAIN
        ) from error
    require_choice("format", manifest.format, FILE_NAMES)
    for file, wanted in ((model, manifest.sha256), (data_of(model), manifest.data_sha256)):
        if wanted is None and file != model:
            continue
        if not file.is_file():
            raise UserError(f"{file} is missing.", _EXPORT_AGAIN)
        if digest(file) != wanted:
            raise UserError(
                f"{file} is damaged or was changed: its SHA-256 is not the one in {path.name}.",
                _EXPORT_AGAIN,
            )
    return manifest
