"""Segmentation masks, which many data sets ship beside their photos. They are never a class."""

import posixpath
import re
from contextlib import suppress
from pathlib import Path

from PIL import Image

from onward.tasks.images.data.decode import UnreadablePicture, opened

WORD = r"(masks?|annotations?|trimaps?|seg|segmentations?|labels?|gt|ground[ _-]?truth)"
IN_PATH = re.compile(rf"(?<![a-z]){WORD}(?![a-z])|segmentation(class|object)", re.IGNORECASE)
ENDING = re.compile(rf"[ ._-]+{WORD}([ ._-]*\d+)?$", re.IGNORECASE)
SAMPLED = 8


def find_masks(root: Path, pictures: list[str]) -> set[str]:
    """Those that are called masks, share a photo's name, and have few colours where it has many.

    All three are needed: photos of people with and without a mask meet the first two.
    """
    called = {file for file in pictures if IN_PATH.search(file)}
    photos = {_stem(file): file for file in pictures if called and file not in called}
    twins = {
        file: photos[stem]
        for file in sorted(called)
        if (stem := ENDING.sub("", _stem(file))) in photos
    }
    sample = list(twins.items())[:: max(1, len(twins) // SAMPLED)]
    votes = sum(_is_flat(root / mask) and not _is_flat(root / photo) for mask, photo in sample)
    return set(twins) if 2 * votes > len(sample) else set()


def _stem(file: str) -> str:
    return posixpath.splitext(posixpath.basename(file))[0]


def _is_flat(path: Path) -> bool:
    """Whether a few colours cover nearly all of it."""
    with suppress(UnreadablePicture), opened(path) as picture:
        small = picture.resize((64, 64), Image.Resampling.NEAREST).convert("RGB")
        counts = sorted((count for count, _ in small.getcolors(64 * 64) or []), reverse=True)
        return sum(counts[:8]) > 0.9 * 64 * 64
    return False
