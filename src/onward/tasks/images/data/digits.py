"""The built-in data: scikit-learn's handwritten digits, written out as class folders."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from onward.engine.errors import UserError
from onward.engine.files import cache_home, clear_temporaries, replacing

BRIGHTEST = 16


def digits_folder() -> Path:
    folder = cache_home() / "built-in" / "digits"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                clear_temporaries(folder.parent)
                with replacing(folder) as temporary:
                    _write_digits(temporary)
    except OSError as error:
        raise UserError(
            f"The built-in digits cannot be written to {folder}: {error.strerror}.",
            "Set ONWARD_CACHE to a folder that you can write to.",
        ) from error
    return folder


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = np.rint(digits.images * (255 / BRIGHTEST)).astype(np.uint8)
    for number, (pixels, digit) in enumerate(zip(pictures, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(digit) / f"{number:04d}.png")
