"""What a transform does to Onward's own pictures."""

from collections.abc import Iterator

from onward.engine.diagnose.findings import Finding
from onward.engine.diagnose.ladder import error, warning
from onward.tasks.images.data.datamodule import ImageData

SAMPLES = 16
FAINT = 0.05  # of the plain pictures' contrast


def transformed_pictures(data: ImageData) -> Iterator[Finding]:
    if data.variation.transform is None:
        return
    pictures = data.picture_sets["train"]
    indices = range(0, len(pictures), 1 + len(pictures) // SAMPLES)
    pairs = [(pictures.plain(index), pictures[index][0]) for index in indices]
    plain, changed = pairs[0]
    if changed.ndim != 3 or len(changed) not in (1, len(plain)):
        yield error(
            f"data.transform turns a picture of shape {list(plain.shape)} into "
            f"{list(changed.shape)}, which has the wrong channel count.",
            "Keep three channels, and keep them first.",
        )
    if changed.shape[1:] != plain.shape[1:] and not data.variation.grow_epochs:
        yield warning(
            f"data.transform makes training pictures {list(changed.shape[1:])}, while validation "
            f"and prediction use {list(plain.shape[1:])}.",
            "Choose the size with data.image_size, and keep it in the transform.",
        )
    before, after = (sum(p.float().std().item() for p in side) for side in zip(*pairs, strict=True))
    if after < FAINT * before:
        yield error(
            "data.transform leaves almost no contrast in the pictures.",
            "It is given values from 0 to 255, and must return such values.",
        )
