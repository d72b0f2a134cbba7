"""Writing an export, and proving that it answers as its checkpoint does."""

import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from onward.config.build import locate
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import OnwardError
from onward.engine.files import TEMPORARY_SUFFIX, commit
from onward.inference.formats import FORMATS, ExportManifest, digest
from onward.inference.loading import load_predictor, predictor_name, trained_network
from onward.inference.predictor import Predictor

TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is smaller. Fused kernels round differently."""

_OTHER_FORMAT = "Choose another format=. safetensors and state_dict suit every model."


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
        described = task["classes"], task["preprocessing"], network.architecture
        ExportManifest(format, *described, source, digest(model), name).write_beside(model)
        difference = _compare(original, load_predictor(str(model), None, "cpu", trusted), format)
        for file in sorted(Path(staging).iterdir()):
            commit(file, folder / file.name)
    return folder / model.name, difference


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
