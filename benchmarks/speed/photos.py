"""Generated JPEGs, with enough grain to cost a decoder what a photo does."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 2


def write_photos(root: Path, count: int, width: int, height: int) -> Path:
    """`count` for training, and one a class for validation."""
    noise = np.random.default_rng(0)
    grain = noise.integers(0, 16, (height, width, 1), dtype=np.uint8)
    for index in range(count + CLASSES):
        folder = root / ("train" if index < count else "val") / f"class-{index % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(noise.integers(0, 240, (24, 32, 3), dtype=np.uint8))
        pixels = np.asarray(blotches.resize((width, height), Image.Resampling.BILINEAR)) + grain
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=90)
    return root
