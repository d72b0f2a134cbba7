"""Opening a checkpoint or an export as a Predictor, and writing an export that answers alike."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.config.build import locate
from onward.config.request import Request
from onward.config.stored import FORMAT_1, refuse_unknown_targets, upgrade
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import TEMPORARY_SUFFIX, commit, digest
from onward.engine.hardware.devices import available_accelerators
from onward.engine.outputs import is_output, make_way
from onward.inference.formats import FORMATS, ExportManifest, find_export, manifest_of
from onward.inference.predictor import Predictor

TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is smaller. Fused kernels round differently."""

_OTHER_FORMAT = "Choose another format=. safetensors and state_dict suit every model."


def load_predictor(
    path: str, run_dir: str | None = None, device: str = "auto", trusted: Collection[str] = ()
) -> Predictor:
    """`path` is an export, or anything that `ckpt_path` takes.

    The file may build Onward's classes, those that conf/ names, and those in `trusted`.
    """
    target, file = _choose_device(device), Path(path)
    is_model = file.is_file() and file.name in {kind.file_name for kind in FORMATS.values()}
    if is_model and not manifest_of(file).is_file():
        raise UserError(
            f"{path} has no {manifest_of(file).name} beside it, so its classes are unknown.",
            "Keep an export's two files together. To train from other weights, use model.weights.",
        )
    with torch.random.fork_rng(devices=[]):  # building a network draws its starting weights
        if export := find_export(file):
            return _from_export(*export, target, trusted)
        checkpoint = open_checkpoint(path, run_dir)
        network = trained_network(checkpoint, trusted).to(target)
    return locate(str(predictor_name(checkpoint)), "model._predictor_").around(
        network, checkpoint.task, target
    )


def predictor_name(checkpoint: Checkpoint) -> str | None:
    if not {"architecture", "classes", "preprocessing"} <= checkpoint.task.keys():
        return None
    settings = upgrade(checkpoint.ours.get("settings", {}))
    return (settings if "data._task_" in settings else FORMAT_1).get("model._predictor_")


def trained_network(checkpoint: Checkpoint, trusted: Collection[str] = ()) -> nn.Module:
    if not (name := predictor_name(checkpoint)):
        raise UserError(
            f"{checkpoint.path} is not a classifier that Onward can rebuild: it holds a task "
            "without a predictor, or a LightningModule of your own.",
            "Give another run's checkpoint. `onward eval` and `onward inspect` take any task.",
        )
    predictor = _trusted_predictor(name, checkpoint.task, trusted)
    return predictor.restore(checkpoint.task, checkpoint.contents["state_dict"])


def _from_export(
    model: Path, manifest: ExportManifest, device: torch.device, trusted: Collection[str]
) -> Predictor:
    kind, description = FORMATS[manifest.format], vars(manifest)
    if kind.read_program:  # which builds no class
        predictor = _trusted_predictor(manifest.predictor, {}, trusted)
        return predictor.around(kind.read_program(model, device), description, device)
    assert kind.read_tensors
    predictor = _trusted_predictor(manifest.predictor, description, trusted)
    tensors = {f"network.{key}": value for key, value in kind.read_tensors(model).items()}
    return predictor.around(predictor.restore(description, tensors).to(device), description, device)


def _trusted_predictor(
    name: str, description: dict[str, Any], trusted: Collection[str]
) -> type[Predictor]:
    named = [{"_predictor_": name}, description.get("architecture")]
    refuse_unknown_targets(named, {*trusted, *Request("predict").trusted})
    return locate(name, "model._predictor_")


def _choose_device(name: str) -> torch.device:
    usable = available_accelerators()
    if name == "auto":
        return torch.device(usable[0])
    if name.partition(":")[0] not in usable:
        raise UserError(f"There is no {name} device here.", f"Use auto, {' or '.join(usable)}.")
    return torch.device(name)


def export(
    checkpoint: Checkpoint, format: str, folder: Path, trusted: Collection[str] = ()
) -> tuple[Path, float]:
    """Returns the model file, and the largest difference from the checkpoint's logits.

    Files enter `folder` only once they have passed; what else is there is left alone.
    """
    network: Any = trained_network(checkpoint, trusted)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.clone(memory_format=torch.contiguous_format)  # no shared storage
    name, task = str(predictor_name(checkpoint)), checkpoint.task
    original = locate(name, "model._predictor_").around(network, task, torch.device("cpu"))
    source = {"step": checkpoint.step} | {k: checkpoint.ours[k] for k in ("metrics", "versions")}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".export.", folder) as staging:
        model = Path(staging) / FORMATS[format].file_name
        try:
            FORMATS[format].write(network, original.example(2), model)
        except RuntimeError as error:
            reason = str(error).strip().partition("\n")[0]
            raise OnwardError(
                f"This model cannot be written as {format}: {reason}", _OTHER_FORMAT
            ) from error
        described = task["classes"], task["preprocessing"], _portable(network.architecture)
        ExportManifest(format, *described, source, digest(model), name).write_beside(model)
        difference = _compare(original, load_predictor(str(model), None, "cpu", trusted), format)
        make_way(folder / model.name, model)
        if not is_output(manifest := manifest_of(folder / model.name)):
            make_way(manifest, manifest_of(model))
        for file in sorted(Path(staging).iterdir()):
            commit(file, folder / file.name)
    return folder / model.name, difference


def _portable(architecture: dict[str, Any]) -> dict[str, Any]:
    """A model that came from a folder is rebuilt from its description, so the path can go."""
    name = Path(architecture.get("name", ""))
    return architecture | {"name": f"local/{name.name}"} if name.is_absolute() else architecture


@torch.inference_mode()
def _compare(original: Predictor, reloaded: Predictor, format: str) -> float:
    """Compares at batch sizes other than the traced one, which shows that the size is free."""
    differences = []
    for count in (1, 3):
        expected = original.forward(original.example(count))
        try:
            found = reloaded.forward(reloaded.example(count))
            allowed = TOLERANCE * max(1.0, expected.abs().max().item())
            torch.testing.assert_close(found, expected, rtol=0, atol=allowed)
        except Exception as error:  # each runtime has errors of its own
            raise OnwardError(
                f"The {format} export does not answer as the checkpoint does on a batch of "
                f"{count}, so it was not kept: {' '.join(str(error).split())[:300]}",
                _OTHER_FORMAT,
            ) from error
        differences.append((found - expected).abs().max().item())
    return max(differences)
