"""From a checkpoint, a run folder or an export to a Classifier. Never needs the hub."""

from pathlib import Path

import torch
from torch import nn

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.engine.hardware.devices import available_accelerators
from onward.inference.formats import FORMATS
from onward.inference.manifest import ExportManifest, find_export, manifest_of
from onward.tasks.images.model.network import Network, restore_network
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing


def load_classifier(path: str, run_dir: str | None = None, device: str = "auto") -> Classifier:
    """`path` is an export, or anything that `ckpt_path` takes."""
    target = _choose_device(device)
    if export := find_export(Path(path)):
        return _from_export(*export, target)
    if Path(path).name in {kind.file_name for kind in FORMATS.values()} and Path(path).is_file():
        raise UserError(
            f"{path} has no {manifest_of(Path(path)).name} beside it, so its classes are unknown.",
            "Keep an export's two files together. To train from other weights, use model.weights.",
        )
    checkpoint = open_checkpoint(path, run_dir)
    network = _placed(trained_network(checkpoint), target)
    preprocessing = Preprocessing.from_dict(checkpoint.task["preprocessing"])
    return Classifier(network, checkpoint.task["classes"], preprocessing, target)


def trained_network(checkpoint: Checkpoint) -> Network:
    if not {"architecture", "classes", "preprocessing"} <= checkpoint.task.keys():
        raise UserError(
            f"{checkpoint.path} is not a picture classifier that Onward can rebuild: it holds "
            "another task, or a LightningModule of your own.",
            "Give a checkpoint of a picture run. `onward eval` and `onward inspect` take any task.",
        )
    return restore_network(checkpoint.task, checkpoint.contents["state_dict"])


def _from_export(model: Path, manifest: ExportManifest, device: torch.device) -> Classifier:
    kind = FORMATS[manifest.format]
    if kind.read_program:
        forward = kind.read_program(model, device)
    else:
        assert kind.read_tensors
        tensors = {f"network.{key}": value for key, value in kind.read_tensors(model).items()}
        forward = _placed(restore_network(vars(manifest), tensors), device)
    preprocessing = Preprocessing.from_dict(manifest.preprocessing)
    return Classifier(forward, manifest.classes, preprocessing, device)


def _placed(network: nn.Module, device: torch.device) -> nn.Module:
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _choose_device(name: str) -> torch.device:
    usable = available_accelerators()
    if name == "auto":
        return torch.device(usable[0])
    if name.partition(":")[0] not in usable:
        raise UserError(f"There is no {name} device here.", f"Use auto, {' or '.join(usable)}.")
    return torch.device(name)
