"""How an image becomes a network's input: one recipe for validation, prediction and export.

torch is imported only where a tensor is made, as an ONNX export is used without it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from onward.tasks.images.data.decode import Source
from onward.tasks.images.data.sensor import Sensor
from onward.tasks.images.standalone import PADDING, fitted, resized, sides, trimmed

if TYPE_CHECKING:
    import torch

Size = int | Sequence[int]
"""The side of a square, or a height and a width."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STEPS = (
    "Apply the EXIF rotation and convert to RGB, with any transparency on white.",
    "Scale the shorter side to `resize` (the longer rounds down) with Pillow's `interpolation`.",
    "Crop the central square of side `size`; each margin is round((side - size) / 2).",
    "Divide by 255, subtract `mean` and divide by `std`, per channel.",
)
BANDS_STEPS = (
    "Read the stored values, and take `bands` (counted from 1) as red, green and blue. "
    "No band is opacity.",
)
LEVELS_STEPS = (
    "Unless the image has 8 bits, read its values in full (Pillow keeps only 8 bits of a "
    "colour), and clip them to `levels`, which is [black, white]. Each becomes "
    "round((value - black) / (white - black) * 255). NaN and a TIFF's no-data value become 0.",
)
SHAPE_STEP = (
    "`size` and `resize` are [height, width]. Read the next steps for each of those two sides: "
    "a crop scales the image until it covers `resize`, and padding until it just fits `size`."
)
FIT_STEPS = {
    "crop": STEPS[1:3],
    "pad": (
        "Scale the longer side to `size` (the shorter rounds down, to at least 1) with Pillow's "
        "`interpolation`.",
        f"Centre it on a square of side `size` and grey {PADDING}; the left and the top margin "
        "are round((size - side) / 2).",
    ),
    "squash": ("Scale both sides to `size` with Pillow's `interpolation`.",),
}


@dataclass(frozen=True, repr=False)
class Preprocessing:
    """Decode, fit to `size`, normalise. `steps` says how, in words."""

    size: Size
    resize: Size
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    fit_mode: str = "crop"
    """With `pad` and `squash`, `resize` is `size`."""
    levels: tuple[float, ...] | None = None
    bands: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("size", "resize"):  # a list would not do as a key
            if not isinstance(given := getattr(self, name), int):
                object.__setattr__(self, name, tuple(given))

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width that the network sees."""
        return sides(self.size)

    def at(self, size: Size, crop: float) -> Preprocessing:
        """For another size, of which `crop` is the share of the resized image's side."""
        return replace(self, size=size, resize=each_side(size, lambda side: round(side / crop)))

    def share_seen(self, height: int, width: int) -> float:
        """Of the area of such an image."""
        if self.fit_mode != "crop":
            return 1
        scale = max(
            wanted / own for wanted, own in zip(sides(self.resize), (height, width), strict=True)
        )
        return math.prod(self.shape) / (height * width * scale**2)

    @property
    def sensor(self) -> Sensor:
        return Sensor(self.levels, self.bands)

    def load(self, source: Source) -> torch.Tensor:
        """A file, its bytes or a PIL image as uint8 CHW, exactly as validation sees it."""
        return self.fit(self.reduced(source))

    def reduced(self, source: Source) -> Image.Image:
        """The whole image at working size, which is all that `fit` needs of it."""
        # JPEG's own reduction is coarse, so leave the last factor of two to the proper filter.
        image = self.sensor.decode(source, at_least=2 * max(sides(self.resize)))
        if image.size[::-1] == sides(self.resize) == self.shape:
            return image
        if self.fit_mode != "crop":
            return Image.fromarray(self.pixels(image))
        image = trimmed(image, self.to_dict())
        at_resize = self.working_side(min(image.size)) == mean_side(self.resize)
        return resized(image, self.to_dict()) if at_resize else image

    def working_side(self, side: int) -> int:
        """A much smaller image is kept as it is: enlarged, it would only fill the cache."""
        resize = mean_side(self.resize)
        return resize if side >= 0.75 * resize or self.fit_mode != "crop" else side

    def fit(self, image: Image.Image) -> torch.Tensor:
        """An RGB image as uint8 CHW pixels of `size`."""
        return _as_tensor(self.pixels(image))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """An RGB image as uint8 HWC pixels of `size`."""
        return np.array(fitted(image, self.to_dict()))

    def fit_pixels(self, pixels: np.ndarray) -> torch.Tensor:
        """`fit` for an HWC array. At working size that is only a slice."""
        height, width, _ = pixels.shape
        side = min(height, width) if self.fit_mode == "crop" or height == width else None
        size = self.size
        if side != self.resize or not isinstance(size, int) or size > mean_side(self.resize):
            return self.fit(Image.fromarray(pixels))
        top, left = _margin(height, size), _margin(width, size)
        return _as_tensor(pixels[top : top + size, left : left + size].copy())

    def normalize(self, batch: torch.Tensor) -> torch.Tensor:
        """Values of 0 to 255, channels third from last, as the floats that the network expects."""
        mean, std = _along_a_row(tuple(self.mean), tuple(self.std), batch.shape[-1], batch.device)
        return batch.to(mean.dtype, copy=True).sub_(mean).div_(std)

    def as_pixels(self, batch: torch.Tensor) -> torch.Tensor:
        """The reverse of `normalize`, as uint8."""
        mean, std = _along_a_row(tuple(self.mean), tuple(self.std), batch.shape[-1], batch.device)
        return (batch * std + mean).round().clamp(0, 255).byte()

    def steps(self) -> tuple[str, ...]:
        """What `load` and `normalize` do, for those who have an export and no Onward."""
        sensor = BANDS_STEPS * bool(self.bands) + LEVELS_STEPS * bool(self.levels)
        shape = () if isinstance(self.size, int) else (SHAPE_STEP,)
        return (*sensor, STEPS[0], *shape, *FIT_STEPS[self.fit_mode], STEPS[3])

    def options(self) -> dict[str, Any]:
        """Only those in use, so that a run without them keeps its description and its caches."""
        lists = {"levels": self.levels, "bands": self.bands}
        fit = {} if self.fit_mode == "crop" else {"fit": self.fit_mode}
        return fit | {key: list(values) for key, values in lists.items() if values}

    def to_dict(self) -> dict[str, Any]:
        size, resize = (each_side(one, int) for one in (self.size, self.resize))
        sizes = {"size": size, "resize": resize, "interpolation": self.interpolation}
        return sizes | {"mean": list(self.mean), "std": list(self.std)} | self.options()

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Preprocessing:
        mean, std = tuple(values["mean"]), tuple(values["std"])
        plain = cls(values["size"], values["resize"], values["interpolation"], mean, std)
        return plain.with_options(values.get("fit", "crop"), *map(values.get, ("levels", "bands")))

    def with_options(
        self, fit: str, levels: Sequence[float] | None, bands: Sequence[int] | None
    ) -> Preprocessing:
        return replace(
            self,
            resize=self.resize if fit == "crop" else self.size,
            fit_mode=fit,
            levels=tuple(levels) if levels else None,
            bands=tuple(bands) if bands else None,
        )

    def __repr__(self) -> str:
        """The feature cache is keyed by this text."""
        values = self.to_dict() | {"mean": self.mean, "std": self.std}
        return f"Preprocessing({', '.join(f'{key}={value!r}' for key, value in values.items())})"


def each_side(size: Size, change: Callable[[int], int]) -> Size:
    return change(size) if isinstance(size, int) else list(map(change, size))


def mean_side(size: Size) -> int:
    """That of a square with as many pixels."""
    return round(math.sqrt(math.prod(sides(size))))


def size_in_words(size: Size) -> str:
    return f"{size} px" if isinstance(size, int) else f"{size[0]} x {size[1]} px"


def memory_format() -> torch.memory_format:
    """Channels last, which is quicker, except on a machine with MPS.

    There BatchNorm's backward pass crashes on it or gives wrong gradients, depending on the
    versions of torch and macOS (pytorch/pytorch#175189). The machine decides and not the device,
    because a network is built on the CPU and moved later.
    """
    import torch

    return torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last


def _as_tensor(pixels: np.ndarray) -> torch.Tensor:
    import torch

    return torch.from_numpy(pixels).permute(2, 0, 1)


def _margin(whole: int, part: int) -> int:
    return round((whole - part) / 2)  # rounded as torchvision's CenterCrop does


@functools.lru_cache(maxsize=16)
def _along_a_row(
    mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """Repeated, so that the arithmetic on a channels-last batch is vectorised."""
    import torch

    with torch.inference_mode(False):
        numbers = torch.tensor([mean, std], dtype=torch.float32) * 255
        return numbers.to(device).repeat(1, width).view(2, 1, -1, len(mean)).movedim(-1, 1).unbind()
