"""Augmentation: parameters are drawn for each picture, and applied to it or to its batch."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class AugmentParams(NamedTuple):
    """One draw. The crop is in pixels, and may reach over the picture's edge."""

    left: float
    top: float
    width: float
    height: float
    mirror: float
    upend: float
    transpose: float
    brightness: float
    contrast: float
    saturation: float
    hole_left: float
    hole_top: float
    hole_side: float
    """The hole is in fractions of the result's side."""


@dataclass(frozen=True)
class Augmentation:
    min_area: float = 1.0
    """Crop a random part, of at least this share of the largest square."""
    shift: float = 0.0
    """Move the crop by up to this share of its side, repeating the edge."""
    flip: bool = False
    turn: bool = False
    """Quarter turns and flips in both directions, for pictures that have no up."""
    colour: float = 0.0
    """Change brightness, contrast and saturation by up to this share."""
    erase: float = 0.0
    """The chance of a grey square hole."""

    def draw(self, width: int, height: int) -> AugmentParams:
        """Uses Python's generator, which is many times quicker than torch's for single numbers."""
        crop_width = crop_height = side = min(width, height)
        if self.min_area < 1:
            scale = side * math.sqrt(random.uniform(self.min_area, 1))
            stretch = STRETCH ** random.uniform(-1, 1)
            crop_width = min(width, math.ceil(scale * stretch))
            crop_height = min(height, math.ceil(scale / stretch))
        reach = round(self.shift * side)
        hole = random.uniform(*HOLE_SIDES) if random.random() < self.erase else 0.0
        return AugmentParams(
            random.randint(-reach, width - crop_width + reach),
            random.randint(-reach, height - crop_height + reach),
            crop_width,
            crop_height,
            (self.flip or self.turn) and random.random() < 0.5,
            self.turn and random.random() < 0.5,
            self.turn and random.random() < 0.5,
            1 + self.colour * random.uniform(-1, 1),
            1 + self.colour * random.uniform(-1, 1),
            1 + self.colour * random.uniform(-1, 1),
            random.random() * (1 - hole),
            random.random() * (1 - hole),
            hole,
        )


NONE = Augmentation()
PRESETS = {
    "none": NONE,
    "shift": Augmentation(shift=0.08),
    "flip": Augmentation(flip=True),
    "turn": Augmentation(turn=True),
    "no_flip": Augmentation(min_area=0.5),
    "standard": Augmentation(min_area=0.5, flip=True),
    "overhead": Augmentation(min_area=0.5, turn=True),
    "strong": Augmentation(min_area=0.25, flip=True, colour=0.3, erase=0.25),
}
STRETCH = math.sqrt(4 / 3)
HOLE_SIDES = 0.15, 0.45
HOLE_GREY = 128
LUMA = (0.299, 0.587, 0.114)


def usual_preset(side: int, grey: bool) -> str:
    """The strongest preset that is unlikely to change what such pictures show."""
    if side < 16:  # a single pixel is a large part of the picture
        return "none"
    if side < 48:  # too coarse to resample, and often a character or a sign
        return "shift"
    return "no_flip" if grey else "standard"  # in scans and documents, left and right matter


def augment_picture(pixels: np.ndarray, change: AugmentParams, size: int) -> torch.Tensor:
    """HWC pixels as an augmented uint8 CHW square."""
    result = resized(torch.from_numpy(_cropped(pixels, change)).permute(2, 0, 1), size)
    if flipped := [axis for axis, flip in ((1, change.upend), (2, change.mirror)) if flip]:
        result = result.flip(flipped)
    if change.transpose:
        result = result.transpose(1, 2)
    if change.brightness != 1:
        factors = torch.tensor([[change.brightness, change.contrast, change.saturation]])
        result = _recoloured(result[None].float(), factors)[0].round_().to(torch.uint8)
    if change.hole_side:
        left, top, side = (int(part * size) for part in change[-3:])
        result[:, top : top + side, left : left + side] = HOLE_GREY
    return result


def augment_batch(squares: torch.Tensor, changes: torch.Tensor, size: int) -> torch.Tensor:
    """`augment_picture` for a batch on its device, with no loop and no host sync. Gives floats."""
    left, top, width, height, mirror, upend, transpose = changes[:, :7].T[..., None]
    steps = torch.arange(size, device=squares.device)
    centres = (steps + 0.5) / size
    across = left + width * torch.where(mirror > 0, 1 - centres, centres)
    down = top + height * torch.where(upend > 0, 1 - centres, centres)
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), dim=-1)
    grid = torch.where(transpose[..., None, None] > 0, grid.transpose(1, 2), grid)
    side = squares.shape[-1]
    grid = grid.clamp(0.5, side - 0.5) * (2 / side) - 1  # MPS has no border padding of its own
    batch = functional.grid_sample(squares.float(), grid, align_corners=False)
    return recolour_and_erase(batch, changes)


def recolour_and_erase(batch: Tensor, changes: Tensor) -> Tensor:
    size = batch.shape[-1]
    steps = torch.arange(size, device=batch.device)
    hole_left, hole_top, hole_side = (changes[:, -3:] * size).floor().T[..., None]
    in_columns = (steps >= hole_left) & (steps < hole_left + hole_side)
    in_rows = (steps >= hole_top) & (steps < hole_top + hole_side)
    hole = in_rows[:, None, :, None] & in_columns[:, None, None, :]
    return _recoloured(batch, changes[:, 7:10]).masked_fill_(hole, HOLE_GREY)


def resized(picture: torch.Tensor, size: int) -> torch.Tensor:
    """A uint8 CHW picture as a square of `size`."""
    if picture.shape[1:] == (size, size):
        return picture
    # torch's vectorised kernel wants a batch whose strides are all channels-last.
    batch = picture.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, size, mode="bilinear", antialias=True)[0]


def _cropped(pixels: np.ndarray, params: AugmentParams) -> np.ndarray:
    left, top, width, height = map(int, params[:4])
    rows, columns, _ = pixels.shape
    if 0 <= top <= rows - height and 0 <= left <= columns - width:
        return pixels[top : top + height, left : left + width].copy()
    kept = pixels.take(np.arange(top, top + height), axis=0, mode="clip")
    return kept.take(np.arange(left, left + width), axis=1, mode="clip")


def _recoloured(batch: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    brightness, contrast, saturation = factors.T[..., None, None, None]
    red, green, blue = batch.split(1, dim=1)
    grey = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
    batch = torch.lerp(grey, batch, saturation)
    batch = torch.lerp(grey.mean((2, 3), keepdim=True), batch, contrast)
    return batch.mul_(brightness).clamp_(0, 255)


def mix(pictures: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Return the mixed batch and the share, half or more, that each picture keeps of itself.

    Python's generator draws the share: the engine seeds it, and it needs no device sync.
    """
    use_cutmix = cutmix > 0 and (mixup == 0 or random.random() < 0.5)
    alpha = cutmix if use_cutmix else mixup
    kept = random.betavariate(alpha, alpha)
    kept = max(kept, 1 - kept)
    others = pictures.roll(1, dims=0)
    if not use_cutmix:
        return others.lerp(pictures, kept), kept
    height, width = pictures.shape[-2:]
    rows, columns = (int(side * (1 - kept) ** 0.5) for side in (height, width))
    top, left = random.randint(0, height - rows), random.randint(0, width - columns)
    box = (..., slice(top, top + rows), slice(left, left + columns))
    mixed = pictures.clone()
    mixed[box] = others[box]
    return mixed, 1 - rows * columns / (height * width)
