"""Opening a checkpoint or an export as a Predictor, and writing an export that answers alike."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from onward.config.build import locate
from onward.config.compose import with_secrets
from onward.config.request import Request
from onward.config.stored import refuse_unknown_targets
from onward.config.tree import Tree
from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.engine.files import digest
from onward.engine.hardware.devices import available_accelerators
from onward.engine.secrets import masked
from onward.inference.example_inputs import Example
from onward.inference.formats import FORMATS
from onward.inference.manifests import (
    FILE_NAMES,
    USUAL_PREDICTOR,
    Export,
    ExportManifest,
    ModuleManifest,
    data_digest,
    find_export,
    manifest_of,
)
from onward.inference.predictor import Predictor
from onward.inference.staging import (
    CHECKED_SIZES,
    compare,
    source_of,
    staged,
    write_model,
    write_script,
)

Saved = TypeVar("Saved", Export, Checkpoint, Export | Checkpoint)


def open_model(path: str, run_dir: str | None = None) -> Export | Checkpoint:
    """`path` is an export, or anything that `ckpt_path` takes."""
    file = Path(path)
    is_model = file.is_file() and file.name in FILE_NAMES.values()
    if is_model and not manifest_of(file).is_file():
        raise UserError(
            f"{path} has no {manifest_of(file).name} beside it, so its classes are unknown.",
            "Keep an export's two files together. To train from other weights, use model.weights.",
        )
    return find_export(file) or open_checkpoint(path, run_dir)


def unmasked(saved: Saved, request: Request) -> Saved:
    """With the secrets that building a module of the user's may need."""
    if isinstance(saved, Checkpoint):
        ours = saved.ours | {"settings": with_secrets(saved.settings, request).values}
        return replace(saved, contents=saved.contents | {KEY: ours})
    if isinstance(manifest := saved[1], ModuleManifest):
        manifest = replace(manifest, settings=with_secrets(manifest.settings, request).values)
    return saved[0], manifest


def name_of(saved: Export | Checkpoint) -> str:
    """Which model it is, for the user."""
    if isinstance(saved, Checkpoint):
        return f"{saved.path} (step {saved.step})"
    return f"{saved[0]} (exported at step {saved[1].source['step']})"


def is_own_module(saved: Export | Checkpoint) -> bool:
    """Whether it holds a whole LightningModule, as opposed to a Predictor's network."""
    if isinstance(saved, Checkpoint):
        return predictor_name(saved) is None
    return isinstance(saved[1], ModuleManifest)


def load_predictor(
    path: str, run_dir: str | None = None, device: str = "auto", trusted: Collection[str] = ()
) -> Predictor:
    """The file may build Onward's classes, those that conf/ names, and those in `trusted`."""
    return as_predictor(open_model(path, run_dir), choose_device(device), trusted)


def as_predictor(
    saved: Export | Checkpoint, device: torch.device, trusted: Collection[str]
) -> Predictor:
    with torch.random.fork_rng(devices=[]):  # building a network draws its starting weights
        if not isinstance(saved, Checkpoint):
            return _from_export(saved, device, trusted)
        network = trained_network(saved, trusted).to(device)
    predictor = locate(str(predictor_name(saved)), "model._predictor_")
    task = predictor.as_trained(saved.task | saved.learnt, saved.contents["state_dict"])
    return predictor.around(network, task, device)


def predictor_name(checkpoint: Checkpoint) -> str | None:
    if not {"architecture", "classes", "preprocessing"} <= checkpoint.task.keys():
        return None
    return checkpoint.settings.get("model", {}).get("_predictor_")


def predictor_for_module(
    settings: dict[str, Any], description: dict[str, Any], trusted: Collection[str]
) -> type[Predictor] | None:
    """For a module of the user's on a task's data, which says how a file becomes its input."""
    tree = Tree(settings)
    if not (tree.get("data._task_") and {"classes", "preprocessing"} <= description.keys()):
        return None
    name = tree.get("model._predictor_") or USUAL_PREDICTOR
    return trusted_predictor(name, {}, trusted)


def trained_network(checkpoint: Checkpoint, trusted: Collection[str] = ()) -> nn.Module:
    if not (name := predictor_name(checkpoint)):
        raise _no_predictor(checkpoint.path)
    predictor = trusted_predictor(name, checkpoint.task, trusted)
    return predictor.restore(checkpoint.task, checkpoint.contents["state_dict"])


def _no_predictor(path: Path) -> UserError:
    return UserError(
        f"{path} is not a classifier that Onward can rebuild: it holds a task "
        "without a predictor, or a LightningModule of your own.",
        "Open it with onward.load(path), which returns the module.",
    )


def _from_export(export: Export, device: torch.device, trusted: Collection[str]) -> Predictor:
    model, manifest = export
    if isinstance(manifest, ModuleManifest):
        raise _no_predictor(model)
    kind, description = FORMATS[manifest.format], vars(manifest)
    if kind.read_program:  # which builds no class
        predictor = trusted_predictor(manifest.predictor, {}, trusted)
        return predictor.around(kind.read_program(model, device), description, device)
    assert kind.read_tensors
    predictor = trusted_predictor(manifest.predictor, description, trusted)
    tensors = {f"network.{key}": value for key, value in kind.read_tensors(model).items()}
    return predictor.around(predictor.restore(description, tensors).to(device), description, device)


def trusted_predictor(
    name: str, description: dict[str, Any], trusted: Collection[str]
) -> type[Predictor]:
    named = [{"_predictor_": name}, description.get("architecture")]
    refuse_unknown_targets(named, {*trusted, *Request("predict").trusted})
    return locate(name, "model._predictor_")


def choose_device(name: str) -> torch.device:
    usable = available_accelerators()
    if name == "auto":
        return torch.device(usable[0])
    if name.partition(":")[0] not in usable:
        raise UserError(f"There is no {name} device here.", f"Use auto, {' or '.join(usable)}.")
    return torch.device(name)


def export(
    checkpoint: Checkpoint,
    format: str,
    folder: Path,
    trusted: Collection[str] = (),
    finish: Callable[[Path, Predictor], None] | None = None,
    batches: Iterable[Tensor] = (),
) -> tuple[Path, float]:
    """Returns the model file, and the largest difference from the checkpoint's logits.

    Files enter `folder` only once they have passed; what else is there is left alone.
    The two are compared on made-up inputs and on `batches` of the run's data. Then `finish` is
    given the model file and the checkpoint's Predictor.
    """
    network: Any = trained_network(checkpoint, trusted)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.clone(memory_format=torch.contiguous_format)  # no shared storage
    predictor = locate(name := str(predictor_name(checkpoint)), "model._predictor_")
    task = predictor.as_trained(
        checkpoint.task | checkpoint.learnt, checkpoint.contents["state_dict"]
    )
    original = predictor.around(network, task, torch.device("cpu"))
    with staged(folder, format) as model:
        write_model(format, network, original.example(2), model)
        described = task["classes"], task["preprocessing"], _portable(network.architecture)
        origin = source_of(checkpoint), digest(model), name
        learnt = task.get("objective"), task.get("references")
        data = data_digest(model)
        ExportManifest(format, *described, *origin, *learnt, data_sha256=data).write_beside(model)
        reloaded = load_predictor(str(model), None, "cpu", trusted)
        examples = [Example.of(original.example(count)) for count in CHECKED_SIZES]
        examples += [replace(Example.of(batch), is_real=True) for batch in batches]
        difference = compare(original.forward, reloaded.forward, examples, format)
        write_script(format, predictor, model)
        if finish:
            finish(model, original)
    return folder / model.name, difference


def _portable(architecture: dict[str, Any]) -> dict[str, Any]:
    """A model that came from a folder is rebuilt from its description, so the path can go."""
    architecture = masked(architecture, "architecture")
    name = Path(architecture.get("name", ""))
    return architecture | {"name": f"local/{name.name}"} if name.is_absolute() else architecture
