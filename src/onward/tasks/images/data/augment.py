"""Augmentation. Its parameters are drawn for each image, and applied in one of two ways.

`augment_image` changes one image on the CPU. `augment_packed` changes a whole batch on its device,
with a few deterministic kernels that the host does not wait for.
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onward.tasks.images.preprocessing import Size
from onward.tasks.images.standalone import sides


class AugmentParams(NamedTuple):
    """One draw. The crop is in pixels, and may reach over the image's edge."""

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
    """The hole is in fractions of the result's sides."""


@dataclass(frozen=True)
class Augmentation:
    min_area: float = 1.0
    """Crop a random part, of at least this share of the largest one of the model's shape."""
    shift: float = 0.0
    """Move the crop by up to this share of its side, repeating the edge."""
    flip: bool = False
    turn: bool = False
    """Quarter turns and flips in both directions, for images that have no up."""
    colour: float = 0.0
    """Change brightness, contrast and saturation by up to this share."""
    erase: float = 0.0
    """The chance of a grey hole."""

    def draw(self, width: int, height: int, size: Size = 1) -> AugmentParams:
        """Uses Python's generator, which is many times quicker than torch's for single numbers."""
        rows, columns = sides(size)
        crop_width = min(width, math.ceil(height * columns / rows))
        crop_height = min(height, math.ceil(width * rows / columns))
        side = min(crop_width, crop_height)
        if self.min_area < 1:
            scale = math.sqrt(random.uniform(self.min_area, 1))
            stretch = STRETCH ** random.uniform(-1, 1)
            crop_width = min(width, math.ceil(crop_width * scale * stretch))
            crop_height = min(height, math.ceil(crop_height * scale / stretch))
        reach = round(self.shift * side)
        hole = random.uniform(*HOLE_SIDES) if random.random() < self.erase else 0.0
        return AugmentParams(
            random.randint(-reach, width - crop_width + reach),
            random.randint(-reach, height - crop_height + reach),
            crop_width,
            crop_height,
            (self.flip or self.turn) and random.random() < 0.5,
            self.turn and random.random() < 0.5,
            self.turn and rows == columns and random.random() < 0.5,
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
WITHOUT_CROPS = {"shift": "none", "no_flip": "none", "standard": "flip"}
WITHOUT_MIRRORING = {"flip": "none", "standard": "no_flip"}
STRETCH = math.sqrt(4 / 3)
HOLE_SIDES = 0.15, 0.45
HOLE_GREY = 128
LUMA = (0.299, 0.587, 0.114)
WINDOW_STEP = 16  # few shapes, and ones that suit tensor cores
Numbers = np.ndarray | float


def usual_preset(side: int, grey: bool) -> str:
    """The strongest preset that is unlikely to change what such images show."""
    if side < 16:  # a single pixel is a large part of the image
        return "none"
    if side < 48:  # too coarse to resample, and often a character or a sign
        return "shift"
    return "no_flip" if grey else "standard"  # in scans and documents, left and right matter


def augment_image(pixels: np.ndarray, change: AugmentParams, size: Size) -> torch.Tensor:
    """HWC pixels as augmented uint8 CHW pixels of `size`."""
    result = resized(torch.from_numpy(_cropped(pixels, change)).permute(2, 0, 1), size)
    if flipped := [axis for axis, flip in ((1, change.upend), (2, change.mirror)) if flip]:
        result = result.flip(flipped)
    if change.transpose:
        result = result.transpose(1, 2)
    if change.brightness != 1:
        factors = torch.tensor([[change.brightness, change.contrast, change.saturation]])
        result = _recoloured(result[None].float(), factors)[0].round_().to(torch.uint8)
    if change.hole_side:
        top, height = (int(part * result.shape[1]) for part in (change.hole_top, change.hole_side))
        left, width = (int(part * result.shape[2]) for part in (change.hole_left, change.hole_side))
        result[:, top : top + height, left : left + width] = HOLE_GREY
    return result


def _recolour_and_erase(batch: Tensor, changes: Tensor) -> Tensor:
    def covered(start: Tensor, side: int) -> Tensor:
        steps = torch.arange(side, device=batch.device) - (start[:, None] * side).floor()
        return (steps >= 0) & (steps < (changes[:, -1:] * side).floor())

    in_rows, in_columns = (
        covered(changes[:, -2], batch.shape[2]),
        covered(changes[:, -3], batch.shape[3]),
    )
    hole = in_rows[:, None, :, None] & in_columns[:, None, None, :]
    return _recoloured(batch, changes[:, 7:10]).masked_fill_(hole, HOLE_GREY)


def resized(image: torch.Tensor, size: Size) -> torch.Tensor:
    """A uint8 CHW image at `size`."""
    if image.shape[1:] == sides(size):
        return image
    # torch's vectorised kernel wants a batch whose strides are all channels-last.
    batch = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, sides(size), mode="bilinear", antialias=True)[0]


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


def draw_batch(
    augmentation: Augmentation,
    width: np.ndarray,
    height: np.ndarray,
    draws: np.ndarray,
    size: Size = 1,
) -> np.ndarray:
    """`Augmentation.draw` for each row of `draws`. The columns are those of AugmentParams."""
    area, aspect, x, y, mirror, upend, transpose, erase, hole, hole_x, hole_y = draws.T[:11]
    rows, across = sides(size)
    crop_width = np.minimum(width, np.ceil(height * across / rows))
    crop_height = np.minimum(height, np.ceil(width * rows / across))
    side = np.minimum(crop_width, crop_height)
    if augmentation.min_area < 1:
        scale = np.sqrt(_between(augmentation.min_area, 1, area))
        stretch = STRETCH ** _between(-1, 1, aspect)
        crop_width = np.minimum(width, np.ceil(crop_width * scale * stretch))
        crop_height = np.minimum(height, np.ceil(crop_height * scale / stretch))
    reach = np.round(augmentation.shift * side)
    hole = _between(*HOLE_SIDES, hole) * (erase < augmentation.erase)
    columns = (
        np.floor(_between(-reach, width - crop_width + reach + 1, x)),
        np.floor(_between(-reach, height - crop_height + reach + 1, y)),
        crop_width,
        crop_height,
        (mirror < 0.5) & (augmentation.flip or augmentation.turn),
        (upend < 0.5) & augmentation.turn,
        (transpose < 0.5) & (augmentation.turn and rows == across),
        *(1 + augmentation.colour * _between(-1, 1, draws.T[11:14])),
        hole_x * (1 - hole),
        hole_y * (1 - hole),
        hole,
    )
    return np.array(columns).T


def augment_packed(pixels: Tensor, places: np.ndarray, params: np.ndarray, size: Size) -> Tensor:
    """Augmented uint8 images of `size`, channels last in memory.

    `pixels` holds images end to end, an RGB row a pixel. `places` has the first pixel, the width
    and the height of each image that is wanted.
    """
    batch, lengths = _windows(pixels, places, AugmentParams(*params.T))
    matrices = {side: _resampling(lengths, batch.shape[1], side) for side in set(sides(size))}
    for axis, side in enumerate(sides(size)):
        weights = matrices[side][:, axis]
        batch = (weights @ batch.flatten(2)).unflatten(2, (-1, 3)).transpose(1, 2)
    batch = batch.movedim(-1, 1)
    if (params[:, 7:10] != 1).any() or params[:, -1].any():
        changes = to_device(params.astype(np.float32), pixels.device)
        batch = _recolour_and_erase(batch, changes)
    return batch.round_().to(torch.uint8, memory_format=torch.channels_last)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy joins the GPU's queue and the host need not wait for it."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _windows(pixels: Tensor, places: np.ndarray, params: AugmentParams) -> tuple[Tensor, Tensor]:
    """Each crop, flipped and turned, in the corner of a float HWC square; and the crops' sides."""
    offset, width, height = places.T
    rows = _axis(params.top, params.height, params.upend, height, width, offset)
    columns = _axis(params.left, params.width, params.mirror, width, 1, 0)
    axes = np.where(params.transpose, [columns, rows], [rows, columns]).transpose(1, 2, 0)
    window = -(-int(axes[0].max()) // WINDOW_STEP) * WINDOW_STEP
    table = to_device(np.ascontiguousarray(axes, np.int64), pixels.device)
    lengths, first, direction, last, stride, start = table[..., None]
    lines = first.addcmul(direction, torch.arange(window, device=pixels.device))
    lines = start.addcmul(lines.clamp_(min=0).minimum(last), stride)  # which repeats the edge
    wanted = lines[:, 0, :, None] + lines[:, 1, None, :]
    windows = pixels.index_select(0, wanted.flatten()).unflatten(0, wanted.shape)
    return windows.float(), lengths.float()


def _axis(
    begin: Numbers, length: Numbers, flip: Numbers, side: Numbers, stride: Numbers, start: Numbers
) -> np.ndarray:
    first, direction = begin + flip * (length - 1), 1 - 2 * flip
    return np.array(np.broadcast_arrays(length, first, direction, side - 1, stride, start))


def _resampling(lengths: Tensor, window: int, size: int) -> Tensor:
    """Matrices that take the first `lengths` lines to `size`, as antialiased bilinear does."""
    centres = torch.arange(0.5, max(window, size), dtype=torch.float32, device=lengths.device)
    sources, scale = centres[:window], lengths[..., None] / size
    distance = (sources - centres[:size, None] * scale).abs_()
    weights = (scale.clamp(min=1) - distance).relu_().mul_(sources < lengths[..., None])
    return weights.div_(weights.sum(-1, keepdim=True))


def _between(low: Numbers, high: Numbers, share: np.ndarray) -> np.ndarray:
    return low + (high - low) * share


def mix(images: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Return the mixed batch and the share, half or more, that each image keeps of itself.

    Python's generator draws the share: the engine seeds it, and it needs no device sync.
    """
    use_cutmix = cutmix > 0 and (mixup == 0 or random.random() < 0.5)
    alpha = cutmix if use_cutmix else mixup
    kept = random.betavariate(alpha, alpha)
    kept = max(kept, 1 - kept)
    others = images.roll(1, dims=0)
    if not use_cutmix:
        return others.lerp(images, kept), kept
    height, width = images.shape[-2:]
    rows, columns = (int(side * (1 - kept) ** 0.5) for side in (height, width))
    top, left = random.randint(0, height - rows), random.randint(0, width - columns)
    box = (..., slice(top, top + rows), slice(left, left + columns))
    mixed = images.clone()
    mixed[box] = others[box]
    return mixed, 1 - rows * columns / (height * width)
