"""Small image folders that a model can learn from in a few steps."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_images(root, classes=("cat", "dog", "owl"), per_class=8, size=16, seed=0):
    """One folder a class, each of noisy images around its own colour."""
    noise = np.random.default_rng([seed, *Path(root).name.encode()])
    for number, name in enumerate(classes):
        colour = np.random.default_rng(number).uniform(40, 215, 3)
        folder = Path(root) / name
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            pixels = colour + noise.normal(0, 30, (size, size, 3))
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(folder / f"{index:03}.png")
    return Path(root)
