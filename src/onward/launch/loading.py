"""`onward.load`: a task's Predictor, or the user's own module. Only the second needs Lightning."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onward.config.request import Request
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import UserError, missing_path
from onward.inference.exports import (
    as_predictor,
    choose_device,
    is_own_module,
    open_model,
    predictor_for_module,
    unmasked,
)
from onward.inference.formats import FORMATS, Program
from onward.inference.manifests import Export, ModuleManifest
from onward.inference.predictor import Predictor

CONFIG_FOLDERS = ("conf", "configs")


def load_model(
    path: Path, device: str, trust: Collection[str], config_dir: str | PathLike[str] | None
) -> Any:
    target, saved = choose_device(device), open_model(str(path))
    folders = _config_folders(saved, config_dir)
    request = Request("predict", config_dirs=folders)
    trusted = request.trusted | ({trust} if isinstance(trust, str) else set(trust))
    with _importing_from([folder.parent for folder in folders]):
        if is_own_module(saved):
            return _own_module(unmasked(saved, request), target, trusted)
        return as_predictor(saved, target, trusted)


def reads_files(saved: Export | Checkpoint, trusted: Collection[str]) -> bool:
    """Whether `predict` gives it files, as opposed to the samples of its `predict_dataloader`."""
    return not is_own_module(saved) or bool(predictor_for_module(*_about(saved), trusted))


def file_predictor(saved: Export | Checkpoint, device: str, trusted: Collection[str]) -> Predictor:
    """A module of the user's takes the place of the network: its `forward` gives the logits."""
    target = choose_device(device)
    if not is_own_module(saved):
        return as_predictor(saved, target, trusted)
    settings, description = _about(saved)
    module, classes = _own_module(saved, target, trusted), len(description["classes"])

    def forward(batch: Tensor) -> Tensor:
        try:
            logits = module(batch)
        except NotImplementedError:
            logits = None
        if getattr(logits, "shape", None) != (len(batch), classes):
            raise UserError(
                f"{settings['model']['_target_']} gives no logits of shape (batch, {classes}).",
                "Return those from its `forward`, or call the module yourself: onward.load(path).",
            )
        return logits

    predictor = predictor_for_module(settings, description, trusted)
    assert predictor
    return predictor.around(forward, description, target)


def _about(saved: Export | Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    about = saved if isinstance(saved, Checkpoint) else saved[1]
    assert isinstance(about, Checkpoint | ModuleManifest)
    return about.settings, about.task


def _own_module(
    saved: Export | Checkpoint, device: torch.device, trusted: Collection[str]
) -> Program:
    if not isinstance(saved, Checkpoint) and (read := FORMATS[saved[1].format].read_program):
        return read(saved[0], device)  # which builds no class
    from onward.launch.rebuilding import trained_module  # it takes seconds to import Lightning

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
def _importing_from(projects: list[Path]) -> Iterator[None]:
    """The classes that a project's configs name lie beside them, as on the command line."""
    added = [name for name in dict.fromkeys(map(str, projects)) if name not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [name for name in sys.path if name not in added]
