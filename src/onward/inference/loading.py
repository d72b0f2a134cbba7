"""Opening a checkpoint or an export: as its task's Predictor, or as the user's own module."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from onward.config.build import locate, source_digest
from onward.config.compose import with_secrets
from onward.config.request import Project, Request
from onward.config.stored import refuse_unknown_targets, untrusted
from onward.config.tree import Tree
from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path
from onward.engine.hardware.cores import available_cores, threads_from_environment
from onward.engine.hardware.devices import available_accelerators
from onward.inference.formats import FORMATS, Program
from onward.inference.manifests import (
    FILE_NAMES,
    USUAL_PREDICTOR,
    Export,
    ExportManifest,
    ModuleManifest,
    find_export,
    manifest_of,
)
from onward.inference.predictor import NETWORK_ONLY, Predictor

CONFIG_FOLDERS = ("conf", "configs")
Saved = TypeVar("Saved", Export, Checkpoint, Export | Checkpoint)


def load_model(
    path: Path, device: str, trust: Collection[str], config_dir: str | PathLike[str] | None
) -> Any:
    target, saved = choose_device(device), open_model(str(path))
    folders = _config_folders(saved, config_dir)
    request = Request("predict", config_dirs=folders)
    trusted = request.trusted | ({trust} if isinstance(trust, str) else set(trust))
    roots = [folder.parent for folder in folders]
    sources = [project.program.parent for project in map(Project.at, roots) if project]
    with _importing_from(roots), _own_modules_of(sources):
        if is_own_module(saved):
            return _own_module(unmasked(saved, request), target, trusted)
        return as_predictor(unmasked(saved, request), device, trusted)


def _about(saved: Export | Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    about = saved if isinstance(saved, Checkpoint) else saved[1]
    assert isinstance(about, Checkpoint | ModuleManifest)
    return about.settings, about.task


def _own_module(
    saved: Export | Checkpoint, device: torch.device, trusted: Collection[str]
) -> Program:
    if not isinstance(saved, Checkpoint) and (read := FORMATS[saved[1].format].read_program):
        return read(saved[0], device)  # which builds no class
    from onward.inference.rebuilding import trained_module  # it takes seconds to import Lightning

    return trained_module(saved, trusted).to(device)


def _config_folders(
    saved: Export | Checkpoint, config_dir: str | PathLike[str] | None
) -> tuple[Path, ...]:
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise missing_path("config_dir", Path(config_dir))
        return (Path(config_dir).absolute(),)
    # What came with the file cannot vouch for it: a folder that holds it, or one in its run.
    file = (saved.path if isinstance(saved, Checkpoint) else saved[0]).resolve()
    run = saved.run_folder if isinstance(saved, Checkpoint) else None
    if run and Path.cwd().is_relative_to(run.resolve()):
        return ()
    folders = (Path.cwd() / name for name in CONFIG_FOLDERS)
    return tuple(f for f in folders if f.is_dir() and not file.is_relative_to(f.resolve()))


@contextmanager
def _own_modules_of(sources: list[Path]) -> Iterator[None]:
    """Every project has a `model` and a `data`, so another's may have been imported already."""
    files = [file for folder in sources for file in folder.glob("*.py")]
    loaded = {file: sys.modules[file.stem] for file in files if file.stem in sys.modules}
    others = [f.stem for f, one in loaded.items() if getattr(one, "__file__", None) != str(f)]
    aside = {name: sys.modules.pop(name) for name in others}
    sys.path[:0] = map(str, sources)
    try:
        yield
    finally:
        for folder in sources:
            sys.path.remove(str(folder))
        sys.modules.update(aside)


@contextmanager
def _importing_from(projects: list[Path]) -> Iterator[None]:
    """The classes that a project's configs name lie beside them, as on the command line."""
    added = [name for name in dict.fromkeys(map(str, projects)) if name not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [name for name in sys.path if name not in added]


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


def is_own_module(saved: Export | Checkpoint) -> bool:
    """Whether it holds a whole LightningModule, as opposed to a Predictor's network."""
    if isinstance(saved, Checkpoint):
        return predictor_name(saved) is None
    return isinstance(saved[1], ModuleManifest)


def reads_files(saved: Export | Checkpoint, trusted: Collection[str]) -> bool:
    """Whether `predict` gives it files, as opposed to the samples of its `predict_dataloader`."""
    return not is_own_module(saved) or bool(predictor_for_module(*_about(saved), trusted))


def as_predictor(
    saved: Export | Checkpoint, device: str, trusted: Collection[str] = ()
) -> Predictor:
    """The file may build Onward's classes, those that conf/ names, and those in `trusted`."""
    target = choose_device(device)
    with torch.random.fork_rng(devices=[]):  # building a network draws its starting weights
        if is_own_module(saved):  # its `forward` gives the logits
            settings, description = _about(saved)
            kind = predictor_for_module(settings, description, trusted)
            assert kind, "`reads_files` says whether there is one"
            return kind.around(_own_module(saved, target, trusted), description, target)
        if not isinstance(saved, Checkpoint):
            return _from_export(saved, target, trusted)
        network = trained_network(saved, trusted).to(target)
    kind, description = predictor_of(saved)
    return kind.around(network, description, target)


def predictor_of(checkpoint: Checkpoint) -> tuple[type[Predictor], dict[str, Any]]:
    """With the task's description, and all that training has added to it."""
    kind = locate(str(predictor_name(checkpoint)), "model._predictor_")
    description = checkpoint.task | checkpoint.learnt
    return kind, kind.as_trained(description, checkpoint.contents["state_dict"])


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
    """Inside its LightningModule, if that has a `forward` of its own or has been edited since."""
    description, model = checkpoint.task, checkpoint.settings["model"]
    if NETWORK_ONLY in description:
        found_for, target = description[NETWORK_ONLY], model["_target_"]
        is_named = not untrusted({"_target_": target}, {*trusted, *Request("predict").trusted})
        if found_for is None or (is_named and found_for != source_digest(target)):
            architecture = description["architecture"] | {"module": model}
            description = description | {"architecture": architecture}
    predictor = trusted_predictor(str(predictor_name(checkpoint)), description, trusted)
    return predictor.restore(description, checkpoint.contents["state_dict"])


def _from_export(export: Export, device: torch.device, trusted: Collection[str]) -> Predictor:
    model, manifest = export
    assert isinstance(manifest, ExportManifest)
    kind, description = FORMATS[manifest.format], vars(manifest)
    if kind.read_program:  # which builds no class
        program = kind.read_program(model, device)
        if "module" in manifest.architecture:  # its last layer need not be the head
            program = partial(program)  # which hides `with_features`
        return trusted_predictor(manifest.predictor, {}, trusted).around(
            program, description, device
        )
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


def use_threads(threads: int | str, processes: int = 1) -> None:
    """`auto` shares this machine's cores among the processes."""
    usual = min(torch.get_num_threads(), max(1, available_cores() // processes))
    torch.set_num_threads(
        threads if isinstance(threads, int) else threads_from_environment() or usual
    )
