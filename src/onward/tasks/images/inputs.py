"""What people hand to `predict`: an image in any form, a folder, a batch, or a list of those."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onward.engine.errors import UserError
from onward.engine.text import printable, some
from onward.engine.walk import walk_files
from onward.tasks.images.data.decode import Source, UnreadableImage, is_image, opened
from onward.tasks.images.data.rasters import opened_raster
from onward.tasks.images.data.sensor import Sensor

log = logging.getLogger(__name__)
CHANNELS = (1, 3, 4)


def each_image(images: Any) -> Iterator[Any]:
    is_single = isinstance(images, str | PathLike | bytes) or hasattr(images, "ndim")
    for item in [images] if is_single or not isinstance(images, Iterable) else images:
        if getattr(item, "ndim", 0) == 4:
            yield from item
        elif isinstance(item, str | PathLike) and item and _is_folder(Path(item)):
            yield from _images_in(Path(item))
        else:
            yield item


def as_source(image: Any, sensor: Sensor) -> Source:
    """As the decoder takes it."""
    if (torch := sys.modules.get("torch")) and isinstance(image, torch.Tensor):
        image = _from_tensor(image.detach().cpu(), sensor)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 and not sensor.levels:
            raise UnreadableImage(f"an array must be uint8, not {image.dtype}")
    elif not isinstance(image, str | PathLike | bytes | Image.Image):
        raise UnreadableImage(f"a {type(image).__name__} is not a path, bytes or image")
    return image


def pixel_count(content: bytes) -> int:
    """From the header alone; 0 if that cannot be read. Four bands count as one pixel."""
    count = 0
    with suppress(UnreadableImage), opened(content) as image:
        count = image.width * image.height
    with suppress(UnreadableImage), opened_raster(content) as raster:
        count = max(count, raster.width * raster.height * max(raster.bands, 4) // 4)
    return count


def _is_folder(path: Path) -> bool:
    with suppress(OSError):  # the decoder says what is wrong with the name
        return path.is_dir()
    return False


def _images_in(folder: Path) -> list[Path]:
    files = {path: is_image(path) for path in walk_files(folder)}
    if not any(files.values()):
        raise UserError(f"{folder} holds no images.", "Name another folder.")
    if others := [path for path, is_one in files.items() if not is_one]:
        log.warning("Passing over what is not an image: %s", printable(some(others)))
    return [path for path, is_one in files.items() if is_one]


def _from_tensor(tensor: Any, sensor: Sensor) -> np.ndarray:
    """Channels come first, and floats run from 0 to 1, as in torchvision."""
    if tensor.ndim == 3 and (len(tensor) in CHANNELS or sensor.bands):
        tensor = tensor.movedim(0, -1).squeeze(-1)
    elif tensor.ndim != 2 and (tensor.ndim != 3 or tensor.shape[-1] not in CHANNELS):
        raise UnreadableImage(f"a tensor must be (3, height, width), not {tuple(tensor.shape)}")
    if not tensor.is_floating_point():
        return tensor.numpy()
    if sensor.levels:  # then they are a sensor's own values
        return tensor.double().numpy()
    if not ((tensor >= 0) & (tensor <= 1)).all():
        raise UnreadableImage(
            "a float tensor must run from 0 to 1. Leave out Normalize, or call `.forward`"
        )
    return (tensor.float() * 255).round().byte().numpy()
