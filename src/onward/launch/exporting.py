"""Exporting the user's own LightningModule: its weights, or its `forward` as a program."""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.stored import with_defaults
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import map_tensors, tensors_in
from onward.engine.checkpoint.state_dicts import uncompiled
from onward.engine.console import quiet_libraries
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import digest
from onward.engine.secrets import masked, masked_description
from onward.engine.text import some
from onward.inference.example_inputs import Example
from onward.inference.exports import predictor_for_module
from onward.inference.formats import FORMATS
from onward.inference.manifests import ModuleManifest, data_digest
from onward.inference.predictor import Predictor
from onward.inference.staging import (
    CHECKED_SIZES,
    OTHER_FORMAT,
    compare,
    source_of,
    staged,
    write_model,
    write_script,
)
from onward.launch.host import host_unchanged

log = logging.getLogger(__name__)
NOT_FOR_INFERENCE = ("run_dir", "logger", "callbacks", "checkpoint.mirror", "trainer.profiler")
LOCAL_PATH = re.compile(r"(?:\w+://)?~?/(?!<).*?([^/]+)/*", re.DOTALL)  # not a stand-in: /<cwd>
RealExamples = Callable[[nn.Module, Example], list[Example]]
"""Finds inputs like the example among the run's data."""


class Weights(nn.Module):
    """A checkpoint's weights as a format takes them. Writing them builds no class of the user's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        own = {uncompiled(key): value for key, value in checkpoint.contents["state_dict"].items()}
        # safetensors refuses tied weights, and a view would bring its whole storage along.
        self.values = map_tensors(own, lambda _, t: t.clone(memory_format=torch.contiguous_format))

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self.values


def export_module(
    checkpoint: Checkpoint,
    format: str,
    folder: Path,
    trusted: Collection[str],
    real: RealExamples = lambda module, example: [],
) -> tuple[Path, float]:
    """Returns the model file, and its largest difference from the checkpoint."""
    with staged(folder, format) as model:
        if FORMATS[format].read_program:
            signature, difference = _write_program(checkpoint, format, model, trusted, real)
        else:
            signature, difference = None, _write_weights(checkpoint, format, model)
        task = _without_paths(masked_description(checkpoint.task))
        task.pop("history", None)  # `source` has the part of it that may be shared
        about = *_portable_settings(checkpoint), task, signature, source_of(checkpoint)
        ModuleManifest(format, *about, digest(model), data_digest(model)).write_beside(model)
        predictor = predictor_for_module(checkpoint.settings, checkpoint.task, trusted)
        write_script(format, predictor or Predictor, model)
    return folder / model.name, difference


def _write_weights(checkpoint: Checkpoint, format: str, path: Path) -> float:
    weights, read = Weights(checkpoint), FORMATS[format].read_tensors
    others = [key for key, value in weights.values.items() if not isinstance(value, Tensor)]
    if others and format == "safetensors":
        raise UserError(
            f"safetensors holds only tensors, and {some(others)} is none.", "Use format=state_dict."
        )
    write_model(format, weights, Example((), {}), path)
    assert read
    reloaded = read(path)
    return compare(
        weights.state_dict,
        lambda: [reloaded[key] for key in weights.values],
        [Example((), {})],
        format,
    )


def _write_program(
    checkpoint: Checkpoint, format: str, path: Path, trusted: Collection[str], real: RealExamples
) -> tuple[dict[str, Any], float]:
    from lightning import Trainer  # deferred: other exports do without Lightning

    from onward.launch.rebuilding import trained_module

    # With this, `torch.compile` returns what it is given. A compiled layer cannot be traced.
    with host_unchanged():
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        module = trained_module(checkpoint, trusted)
    quiet_libraries()
    module.trainer = Trainer(accelerator="cpu", barebones=True)  # tracing reads every attribute
    example = _example(module, checkpoint, format, trusted)
    traced = _named(example.resized(2), module)  # a size of 1 would be taken for a constant
    write_model(format, module, traced, path)
    read = FORMATS[format].read_program
    assert read
    checks = [example, *(example.resized(count).varied() for count in CHECKED_SIZES)]
    checks += real(module, example)
    difference = compare(module, read(path, torch.device("cpu")), checks, format)
    return _signature(traced), difference


def _example(module: Any, checkpoint: Checkpoint, format: str, trusted: Collection[str]) -> Example:
    name, given = type(module).__name__, module.example_input_array
    if given is None and (
        predictor := predictor_for_module(checkpoint.settings, checkpoint.task, trusted)
    ):
        given = predictor.around(module, checkpoint.task, torch.device("cpu")).example(2)
    if given is None:
        raise UserError(
            f"format={format} is a program, and {name} has no example input to trace it with.",
            "In its __init__, set self.example_input_array to what `forward` takes: a tensor, a "
            "tuple or a dict. The checkpoint stays valid. Or use format=safetensors.",
        )
    example = Example.of(given)
    if problem := example.failure(module):
        raise UserError(
            f"{name}.forward does not take its example_input_array: {problem}",
            "Make the two agree. A tuple is given as arguments, and a dict as keywords.",
        )
    if any(example.resized(count).failure(module) for count in (2, *CHECKED_SIZES)):
        log.warning("%s takes no other batch size, so the program has the example's shapes.", name)
        return replace(example, batch_size=None)
    return example


@torch.no_grad()
def _named(example: Example, module: nn.Module) -> Example:
    """Inputs are named after the arguments of `forward`, and outputs after their keys."""
    inputs = [name.replace(".", "_") for name in example.named_tensors(module.forward)]
    output = example.mapped(Tensor.clone).given_to(module)
    outputs = [name.replace(".", "_") for name, _ in tensors_in(output)]
    if not outputs:
        raise OnwardError(f"{type(module).__name__}.forward returns no tensor.", OTHER_FORMAT)
    is_clear = isinstance(output, dict) and not set(outputs) & set(inputs)
    outputs = outputs if is_clear else [f"output_{name}".rstrip("_") for name in outputs]
    return replace(example, input_names=inputs, output_names=outputs)


def _signature(example: Example) -> dict[str, Any]:
    inputs = {
        name: {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": ["batch", *tensor.shape[1:]] if example.is_batch(tensor) else [*tensor.shape],
        }
        for name, tensor in zip(example.input_names or (), example.tensors(), strict=True)
    }
    return {"inputs": inputs, "outputs": example.output_names}


def _portable_settings(checkpoint: Checkpoint) -> tuple[dict[str, Any], list[str]]:
    """The settings, and the keys whose paths were cut down to a name."""
    settings = with_defaults(masked(checkpoint.settings))
    for key in filter(settings.__contains__, NOT_FOR_INFERENCE):
        settings[key] = None
    paths = [key for key, value in settings.flat().items() if _without_paths(value) != value]
    return _without_paths(settings.values), paths


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_paths, value))
    path = LOCAL_PATH.fullmatch(value) if isinstance(value, str) else None
    return path[1] if path else value
