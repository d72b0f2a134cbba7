"""What every export goes through: it is written aside, checked, and only then put in place."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.errors import OnwardError
from onward.engine.files import TEMPORARY_SUFFIX, commit, sync
from onward.engine.outputs import is_output, make_way
from onward.engine.resume.seeding import seeded
from onward.inference.example_inputs import Example
from onward.inference.formats import FORMATS, Program, trace
from onward.inference.manifests import data_of, has_own_data, manifest_of
from onward.inference.predictor import Predictor
from onward.inference.value_dependence import ValueDependence

TOLERANCE = 1e-3
"""Of the largest output, or of 1 if that is smaller. Fused kernels round differently."""
CHECKED_SIZES = (1, 3)
"""Other than the traced size, 2, which shows that the batch size is free."""
SCRIPT_NAME = "predict.py"
OTHER_FORMAT = "Choose another format=. safetensors and state_dict suit every model."


@contextmanager
def staged(folder: Path, format: str) -> Iterator[Path]:
    """Yield a path for the model. It and its neighbours enter `folder` if the block succeeds."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".export.", nearest) as staging:
        yield (model := Path(staging) / FORMATS[format].file_name)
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
        for file in (files := sorted(Path(staging).iterdir())):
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


def write_script(format: str, predictor: type[Predictor], model: Path) -> None:
    if format == "onnx":
        shutil.copyfile(predictor.SCRIPT, model.with_name(SCRIPT_NAME))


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
