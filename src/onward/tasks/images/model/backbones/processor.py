"""What a Hugging Face processor does to an image, found by showing it some.

Its settings do not tell: each class reads them in its own way, and some have steps of their own.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from onward.engine.errors import UserError
from onward.tasks.images.preprocessing import Preprocessing

BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (255, 0, 0)
MIXED = ((200, 90, 30), (20, 130, 240))


def imitate(name: str, processor: Any, own_size: int) -> tuple[Preprocessing, bool]:
    """The preprocessing that gives what `processor` does, and whether blue then goes first."""
    side = 256 if getattr(processor, "do_resize", True) else own_size
    flat = [Image.new("RGB", (side, side), colour) for colour in (BLACK, WHITE, RED, *MIXED)]
    probes = [*flat, _ramps(side)]
    try:
        theirs = _images_from(processor(images=probes, return_tensors="pt")).double()
    except Exception as error:  # each processor has errors of its own
        raise _unmatched(
            name, f"it does not give one array of pixels an image ({error})"
        ) from error
    black, white, red = theirs[:3, :, theirs.shape[2] // 2, theirs.shape[3] // 2]
    if not (white > black).all():
        raise _unmatched(name, "it does not keep white brighter than black")
    if is_bgr := bool(red[2] > black[2]):
        theirs, black, white = theirs.flip(1), black.flip(0), white.flip(0)
    mean, std = _statistics(processor, -black / (white - black), 1 / (white - black))
    levels = (theirs * torch.tensor(std)[:, None, None] + torch.tensor(mean)[:, None, None]) * 255
    size = theirs.shape[2]
    levels = torch.nn.functional.interpolate(levels, (size, size), mode="bilinear")
    resample = getattr(processor, "resample", None)
    interpolation = "bicubic" if resample is None else Image.Resampling(resample).name.lower()
    ours = Preprocessing(size, _resize(processor, levels[-1, 0]), interpolation, mean, std)
    errors = (torch.stack([ours.fit(probe) for probe in probes]) - levels).abs()
    if not errors[:-1].max() <= 1:
        raise _unmatched(name, "it pads images, or does more to colours than scale and shift")
    if not errors[-1].mean() <= 1 + 255 / size:  # one pixel, as resizers differ in their rounding
        raise _unmatched(name, "it does more to an image's shape than resize and crop its centre")
    return ours, is_bgr


def to_patches(images: Tensor, patch: int) -> dict[str, Tensor | None]:
    """The arguments of a model that takes a list of patches, as SigLIP 2 NaFlex does."""
    count, across = images.shape[0], images.shape[-1] // patch
    grid = images.reshape(count, 3, across, patch, across, patch)
    patches = grid.permute(0, 2, 4, 3, 5, 1).reshape(count, across * across, -1)
    shapes = torch.ones_like(patches[:, 0, :2], dtype=torch.long) * across
    return {"pixel_values": patches, "pixel_attention_mask": None, "spatial_shapes": shapes}


def _images_from(output: Any) -> Tensor:
    """What a processor gave, as (count, 3, height, width)."""
    pixels = output["pixel_values"]
    if "spatial_shapes" in output:
        (rows, columns), patch = output["spatial_shapes"][0], round((pixels.shape[2] / 3) ** 0.5)
        grid = pixels[:, : rows * columns].reshape(-1, rows, columns, patch, patch, 3)
        pixels = grid.permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, rows * patch, columns * patch)
    if pixels.ndim != 4 or pixels.shape[1] != 3:
        raise ValueError(f"its shape is {list(pixels.shape[1:])}")
    return pixels


def _ramps(side: int) -> Image.Image:
    """Red grows to the right and green downwards, so a pixel's colour says where it was."""
    steps = ((np.arange(side) + 0.5) * 256 / side).astype(np.uint8)
    red, green = np.meshgrid(steps, steps)
    return Image.fromarray(np.dstack([red, green, 255 - red]))


def _statistics(processor: Any, *measured: Tensor) -> tuple[tuple[float, ...], ...]:
    """Where the processor's own numbers hold they are kept, since they have no rounding error."""
    stated = [getattr(processor, key, None) or () for key in ("image_mean", "image_std")]
    if all(
        np.shape(s) == (3,) and np.allclose(s, m) for s, m in zip(stated, measured, strict=True)
    ):
        return tuple(map(tuple, stated))
    return tuple(tuple(float(f"{n:.6g}") + 0.0 for n in numbers) for numbers in measured)


def _resize(processor: Any, red: Tensor) -> int:
    """The side before cropping, from how fast the red ramp grows."""
    size = len(red)
    slope = np.polyfit(np.arange(size), red.mean(0).numpy(), 1)[0]
    measured = 256 / max(slope, 64 / size)
    near = [side for side in _stated_sides(processor, size) if abs(side / measured - 1) < 0.01]
    return max(size, near[0] if near else round(measured))


def _stated_sides(processor: Any, size: int) -> Iterable[int]:
    stated: Any = getattr(processor, "size", None) or {}
    side = stated.get("shortest_edge") or stated.get("height") or size
    return int(side / (getattr(processor, "crop_pct", None) or 1)), side, size


def _unmatched(name: str, reason: str) -> UserError:
    return UserError(
        f"Onward cannot prepare images as the processor of {name} does: {reason}.",
        "Choose another model.name, or wrap the model and its processor's steps in an nn.Module "
        "of your own, and name that as model.backbone._target_.",
    )
