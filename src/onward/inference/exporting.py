"""Writing an export. It is written aside, compared with its checkpoint, and then put in place."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.settings import Recall
from onward.config.stored import with_defaults
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import uncompiled
from onward.engine.checkpoint.snapshot import map_tensors, tensors_in
from onward.engine.console import quiet_libraries
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import clear_abandoned, commit, digest, staging, sync
from onward.engine.global_state import global_state_kept
from onward.engine.outputs import is_output, make_way
from onward.engine.resume.seeding import seeded
from onward.engine.secrets import masked, masked_description
from onward.engine.text import some
from onward.inference.example_inputs import Example
from onward.inference.export_checks import ExportData
from onward.inference.formats import FORMATS, Program, trace
from onward.inference.loading import (
    as_predictor,
    is_own_module,
    open_model,
    predictor_for_module,
    predictor_name,
    predictor_of,
    trained_network,
)
from onward.inference.manifests import (
    ExportManifest,
    ModuleManifest,
    data_digest,
    data_of,
    has_own_data,
    manifest_of,
)
from onward.inference.predictor import Predictor
from onward.inference.value_dependence import ValueDependence

log = logging.getLogger(__name__)
NOT_FOR_INFERENCE = ("run_dir", "logger", "callbacks", "checkpoint.mirror", "trainer.profiler")
LOCAL_PATH = re.compile(r"(?:\w+://)?~?/(?!<).*?([^/]+)/*", re.DOTALL)  # not a stand-in: /<cwd>
TOLERANCE = 1e-3
"""Of the largest output, or of 1 if that is smaller. Fused kernels round differently."""
CHECKED_SIZES = (1, 3)
"""Other than the traced size, 2, which shows that the batch size is free."""
SCRIPT_NAME = "predict.py"
OTHER_FORMAT = "Choose another format=. safetensors and state_dict suit every model."


class Weights(nn.Module):
    """A state dict as a format takes it. Writing it builds no class of the user's."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        own = {uncompiled(key): value for key, value in state.items()}
        # safetensors refuses tied weights, and a view would bring its whole storage along.
        self.values = map_tensors(own, lambda _, t: t.clone(memory_format=torch.contiguous_format))

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self.values


def export(
    checkpoint: Checkpoint,
    format: str,
    folder: Path,
    trusted: Collection[str] = (),
    data: ExportData | None = None,
    finish: Callable[[Path, Predictor], None] | None = None,
    recall: Recall = None,
) -> tuple[Path, float]:
    """Returns the model file, and the largest difference from the checkpoint's outputs.

    Files enter `folder` only once they have passed; what else is there is left alone. A program is
    compared on made-up inputs and on `data`. `finish` then works on a Predictor's model file.
    """
    with staged(folder, format) as model:
        if is_own_module(checkpoint):
            difference = _export_module(checkpoint, format, model, trusted, data)
            kind = predictor_for_module(checkpoint.settings, checkpoint.task, trusted) or Predictor
        else:
            difference, original = _export_network(checkpoint, format, model, trusted, data, recall)
            kind = type(original)
            if finish:
                finish(model, original)
        if format == "onnx":
            shutil.copyfile(kind.SCRIPT, model.with_name(SCRIPT_NAME))
    return folder / model.name, difference


def _export_network(
    checkpoint: Checkpoint,
    format: str,
    path: Path,
    trusted: Collection[str],
    data: ExportData | None,
    recall: Recall,
) -> tuple[float, Predictor]:
    with _uncompiled():
        network: Any = trained_network(checkpoint, trusted)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.clone(memory_format=torch.contiguous_format)  # no shared storage
    kind, task = predictor_of(checkpoint)
    original = kind.around(network, task, torch.device("cpu")).with_recall(recall)
    references = task.get("references")
    examples = [Example.of(original.example(count)) for count in CHECKED_SIZES]
    if FORMATS[format].read_tensors:
        written: nn.Module = Weights(network.state_dict())
    else:
        written = network
        if "module" in network.architecture:  # the user's `forward`, which gives no features
            written, references = _traceable(network.module), None
        examples += [replace(Example.of(x), is_real=True) for x in (data.batches() if data else ())]
    write_model(format, written, original.example(2), path)
    described = task["classes"], task["preprocessing"], _portable(network.architecture)
    origin = source_of(checkpoint), digest(path), str(predictor_name(checkpoint))
    learnt = task.get("objective"), references, original.decision
    manifest = ExportManifest(format, *described, *origin, *learnt, data_sha256=data_digest(path))
    manifest.write_beside(path)
    reloaded = as_predictor(open_model(str(path)), "cpu", trusted)
    return compare(original.forward, reloaded.forward, examples, format), original


def _export_module(
    checkpoint: Checkpoint,
    format: str,
    path: Path,
    trusted: Collection[str],
    data: ExportData | None,
) -> float:
    if FORMATS[format].read_program:
        signature, difference = _write_program(checkpoint, format, path, trusted, data)
    else:
        signature, difference = None, _write_weights(checkpoint, format, path)
    task = _without_paths(masked_description(checkpoint.task))
    task.pop("history", None)  # `source` has the part of it that may be shared
    about = *_portable_settings(checkpoint), task, signature, source_of(checkpoint)
    ModuleManifest(format, *about, digest(path), data_digest(path)).write_beside(path)
    return difference


@contextmanager
def _uncompiled() -> Iterator[None]:
    """`torch.compile` then returns what it is given. A compiled layer cannot be traced."""
    with global_state_kept():
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        yield


def _traceable(module: Any) -> nn.Module:
    from lightning import Trainer  # deferred: other exports do without Lightning

    quiet_libraries()
    module.trainer = Trainer(accelerator="cpu", barebones=True)  # tracing reads every attribute
    return module


def _portable(architecture: dict[str, Any]) -> dict[str, Any]:
    """A model that came from a folder is rebuilt from its description, so the path can go."""
    architecture = masked(architecture, "architecture")
    if "module" in architecture:
        architecture["module"] = _without_paths(architecture["module"])
    name = Path(architecture.get("name", ""))
    return architecture | {"name": f"local/{name.name}"} if name.is_absolute() else architecture


def _write_weights(checkpoint: Checkpoint, format: str, path: Path) -> float:
    weights, read = Weights(checkpoint.contents["state_dict"]), FORMATS[format].read_tensors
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
    checkpoint: Checkpoint,
    format: str,
    path: Path,
    trusted: Collection[str],
    data: ExportData | None,
) -> tuple[dict[str, Any], float]:
    from onward.inference.rebuilding import trained_module  # it imports Lightning

    with _uncompiled():
        module = trained_module(checkpoint, trusted)
    module = _traceable(module)  # type: ignore[assignment]
    example = _example(module, checkpoint, format, trusted)
    traced = _named(example.resized(2), module)  # a size of 1 would be taken for a constant
    write_model(format, module, traced, path)
    read = FORMATS[format].read_program
    assert read
    checks = [example, *(example.resized(count).varied() for count in CHECKED_SIZES)]
    checks += data.examples(module, example) if data else []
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


@contextmanager
def staged(folder: Path, format: str) -> Iterator[Path]:
    """Yield a path for the model. It and its neighbours enter `folder` if the block succeeds."""
    places = [place for place in (folder, *folder.absolute().parents) if place.exists()]
    for place in places:  # any may have been the nearest when an earlier export was killed
        clear_abandoned(place)
    with staging(places[0]) as aside:
        (aside / format).mkdir()
        yield (model := aside / format / FORMATS[format].file_name)
        folder.mkdir(parents=True, exist_ok=True)
        data, had_data = data_of(folder / model.name), has_own_data(folder / model.name)
        is_split = data_of(model).exists()
        make_way(folder / model.name, model)
        if is_split and not had_data:
            make_way(data, data_of(model))
        if (script := model.with_name(SCRIPT_NAME)).exists():
            make_way(folder / SCRIPT_NAME, script)
        if not is_output(manifest := manifest_of(folder / model.name)):
            make_way(manifest, manifest_of(model))
        for file in (files := sorted(model.parent.iterdir())):
            sync(file)  # which can take long, and must not come between two renames
        for file in files:
            commit(file, folder / file.name)
        if had_data and not is_split:
            data.unlink()


def write_model(format: str, network: nn.Module, example: Example | Tensor, path: Path) -> None:
    try:
        FORMATS[format].write(network, example, path)
    except (OSError, OnwardError):
        raise
    except Exception as error:  # each exporter has errors of its own
        if format in ("pt2", "onnx"):
            _explain_by_tracing(network, example, format)
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OnwardError(
            f"This model cannot be written as {format}: {reason}", OTHER_FORMAT
        ) from error


def _explain_by_tracing(network: nn.Module, example: Example | Tensor, format: str) -> None:
    """torch.export sees no values, so it fails where Python needs one. A trace finds that line."""
    try:
        trace(network, example, format)
    except ValueDependence:
        raise
    except Exception:  # the exporter's own reason stands
        return


def source_of(checkpoint: Checkpoint) -> dict[str, Any]:
    run = {"step": checkpoint.step, "id": checkpoint.ours.get("settings", {}).get("id")}
    if history := checkpoint.task.get("history"):
        run["history"] = history | {"groups": ""}  # a patient's id could be guessed from its hash
    return run | {key: checkpoint.ours[key] for key in ("metrics", "versions")}


@torch.inference_mode()
def compare(
    original: Program, reloaded: Program, examples: Sequence[Example], format: str
) -> float:
    """The largest difference between their outputs, if it is small enough."""
    differences = [0.0]
    for example in examples:
        expected = _outputs(original, example)
        try:
            for found, wanted in zip(_outputs(reloaded, example), expected, strict=True):
                allowed = TOLERANCE * max(1.0, _largest(wanted)) * wanted.is_floating_point()
                torch.testing.assert_close(found, wanted, rtol=0, atol=allowed, equal_nan=True)
                differences.append(_largest(found.double() - wanted.double()))
        except Exception as error:  # each runtime has errors of its own
            inputs = f"a batch of {example.batch_size}" if example.batch_size else "an input"
            inputs += " from the run's data" * example.is_real
            raise OnwardError(
                f"The {format} export does not answer as the checkpoint does on {inputs}, "
                f"so it was not kept: {' '.join(str(error).split())[:300]}",
                OTHER_FORMAT,
            ) from error
    return max(differences)


def _outputs(program: Program, example: Example) -> list[Tensor]:
    with seeded("export"):  # a network may draw, as a VAE does
        output = example.mapped(Tensor.clone).given_to(program)  # and may work in place
    return [tensor for _, tensor in tensors_in(output)]


def _largest(tensor: Tensor) -> float:
    finite = tensor[tensor.isfinite()].double()
    return finite.abs().max().item() if finite.numel() else 0.0
