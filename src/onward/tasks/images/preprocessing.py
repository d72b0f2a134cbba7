"""How a picture becomes a network's input: one recipe for validation, prediction and export."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from onward.tasks.images.data.decode import Source, decode

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LONGEST_ASPECT = 8
"""A longer strip is cropped first, because enlarging all of it could take gigabytes."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `resize`, crop the central square of `size`, normalise."""

    size: int
    resize: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def load(self, source: Source) -> torch.Tensor:
        """A file, its bytes or a PIL picture as uint8 CHW, exactly as validation sees it."""
        return self.fit(self.reduced(source))

    def reduced(self, source: Source) -> Image.Image:
        """The whole picture at working size, which is all that `fit` needs of it."""
        # JPEG's own reduction is coarse, so leave the last factor of two to the proper filter.
        picture = _trimmed(decode(source, at_least=2 * self.resize))
        at_resize = self.working_side(min(picture.size)) == self.resize
        return self._resized(picture) if at_resize else picture

    def working_side(self, side: int) -> int:
        """A much smaller picture is kept as it is: enlarged, it would only fill the cache."""
        return self.resize if side >= 0.75 * self.resize else side

    def fit(self, picture: Image.Image) -> torch.Tensor:
        """An RGB picture as a uint8 CHW square."""
        picture = _central(self._resized(_trimmed(picture)), self.size, self.size)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)

    def fit_pixels(self, pixels: np.ndarray) -> torch.Tensor:
        """`fit` for an HWC array. At working size that is only a slice."""
        height, width, _ = pixels.shape
        if min(height, width) != self.resize or self.size > self.resize:
            return self.fit(Image.fromarray(pixels))
        top, left = _margin(height, self.size), _margin(width, self.size)
        square = pixels[top : top + self.size, left : left + self.size]
        return torch.from_numpy(square.copy()).permute(2, 0, 1)

    def normalize(self, batch: torch.Tensor) -> torch.Tensor:
        """Values of 0 to 255, channels third from last, as the floats that the network expects."""
        numbers = torch.tensor([self.mean, self.std], dtype=torch.float32) * 255
        # Only CUDA reads a temporary before it returns; MPS may find it freed.
        numbers = numbers.to(batch.device, non_blocking=batch.is_cuda)
        # Repeated along a row, so that the arithmetic on a channels-last batch is vectorised.
        rows = numbers.repeat(1, batch.shape[-1])
        mean, std = rows.view(2, 1, -1, len(self.mean)).movedim(-1, 1)
        return batch.to(torch.float32, copy=True).sub_(mean).div_(std)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"mean": list(self.mean), "std": list(self.std)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Preprocessing":
        mean, std = tuple(values["mean"]), tuple(values["std"])
        return cls(values["size"], values["resize"], values["interpolation"], mean, std)

    def _resized(self, picture: Image.Image) -> Image.Image:
        width, height = (side * self.resize // min(picture.size) for side in picture.size)
        return picture.resize((width, height), Image.Resampling[self.interpolation.upper()])


def _trimmed(picture: Image.Image) -> Image.Image:
    longest = LONGEST_ASPECT * min(picture.size)
    return _central(picture, min(picture.width, longest), min(picture.height, longest))


def _central(picture: Image.Image, width: int, height: int) -> Image.Image:
    if picture.size == (width, height):
        return picture
    left, top = _margin(picture.width, width), _margin(picture.height, height)
    return picture.crop((left, top, left + width, top + height))


def _margin(whole: int, part: int) -> int:
    return round((whole - part) / 2)  # rounded as torchvision's CenterCrop does
