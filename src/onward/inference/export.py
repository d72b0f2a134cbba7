"""Writing an export, and proving that it answers as its checkpoint does."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import OnwardError
from onward.engine.files import TEMPORARY_SUFFIX, commit
from onward.inference.formats import FORMATS
from onward.inference.loading import load_classifier, trained_network
from onward.inference.manifest import ExportManifest, digest
from onward.tasks.images.predictor import Classifier
from onward.tasks.images.preprocessing import Preprocessing

TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is smaller. Fused kernels round differently."""

_OTHER_FORMAT = "Choose another format=. safetensors and state_dict suit every model."


def export(checkpoint: Checkpoint, format: str, folder: Path) -> tuple[Path, float]:
    """Returns the model file, and the largest difference from the checkpoint's logits.

    Files enter `folder` only once they have passed; what else is there is left alone.
    """
    network = trained_network(checkpoint)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.clone(memory_format=torch.contiguous_format)  # no shared storage
    preprocessing = Preprocessing.from_dict(checkpoint.task["preprocessing"])
    original = Classifier(network, checkpoint.task["classes"], preprocessing, torch.device("cpu"))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".export.", folder) as staging:
        model = Path(staging) / FORMATS[format].file_name
        _write(original, format, model)
        source = {"step": checkpoint.step} | {
            k: checkpoint.ours[k] for k in ("metrics", "versions")
        }
        ExportManifest(
            format,
            original.classes,
            preprocessing.to_dict(),
            network.architecture,
            source,
            digest(model),
        ).write_beside(model)
        difference = _compare(original, load_classifier(str(model), device="cpu"), format)
        for file in sorted(Path(staging).iterdir()):
            commit(file, folder / file.name)
    return folder / model.name, difference


def _write(original: Classifier, format: str, path: Path) -> None:
    example = original.preprocessing.normalize(_test_pictures(2, original.preprocessing.size))
    try:
        FORMATS[format].write(original.forward, example.contiguous(), path)  # type: ignore[arg-type]
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise OnwardError(
            f"This model cannot be written as {format}: {reason}", _OTHER_FORMAT
        ) from error


def _compare(original: Classifier, reloaded: Classifier, format: str) -> float:
    """Compares at batch sizes other than the traced one, which shows that the size is free."""
    differences = []
    for count in (1, 3):
        pictures = _test_pictures(count, original.preprocessing.size)
        expected = original.logits(pictures)
        try:
            found = reloaded.logits(pictures)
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


def _test_pictures(count: int, size: int) -> Tensor:
    """Smooth blotches, which tell networks apart better than noise: pooling evens noise out."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (functional.interpolate(coarse, size, mode="bilinear") * 255).to(torch.uint8)
