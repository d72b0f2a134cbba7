"""What augment.py does to one picture, for a batch of pictures of any sizes that lie on a device.

The kernels are the same few for any batch size. All are deterministic, and the host waits for none.
"""

import numpy as np
import torch
from torch import Tensor

from onward.tasks.images.data import augment
from onward.tasks.images.data.augment import Augmentation, AugmentParams

Numbers = np.ndarray | float
WINDOW_STEP = 16  # few shapes, and ones that suit tensor cores


def draw_batch(
    augmentation: Augmentation, width: np.ndarray, height: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """`Augmentation.draw` for each row of `draws`. The columns are those of AugmentParams."""
    area, aspect, x, y, mirror, upend, transpose, erase, hole, hole_x, hole_y = draws.T[:11]
    crop_width = crop_height = side = np.minimum(width, height)
    if augmentation.min_area < 1:
        scale = side * np.sqrt(_between(augmentation.min_area, 1, area))
        stretch = augment.STRETCH ** _between(-1, 1, aspect)
        crop_width = np.minimum(width, np.ceil(scale * stretch))
        crop_height = np.minimum(height, np.ceil(scale / stretch))
    reach = np.round(augmentation.shift * side)
    hole = _between(*augment.HOLE_SIDES, hole) * (erase < augmentation.erase)
    columns = (
        np.floor(_between(-reach, width - crop_width + reach + 1, x)),
        np.floor(_between(-reach, height - crop_height + reach + 1, y)),
        crop_width,
        crop_height,
        (mirror < 0.5) & (augmentation.flip or augmentation.turn),
        (upend < 0.5) & augmentation.turn,
        (transpose < 0.5) & augmentation.turn,
        *(1 + augmentation.colour * _between(-1, 1, draws.T[11:14])),
        hole_x * (1 - hole),
        hole_y * (1 - hole),
        hole,
    )
    return np.array(columns).T


def augment_packed(pixels: Tensor, places: np.ndarray, params: np.ndarray, size: int) -> Tensor:
    """Augmented uint8 squares, channels last in memory.

    `pixels` holds pictures end to end, an RGB row a pixel. `places` has the first pixel, the width
    and the height of each picture that is wanted.
    """
    batch, lengths = _windows(pixels, places, AugmentParams(*params.T))
    for weights in _resampling(lengths, batch.shape[1], size).unbind(1):
        batch = (weights @ batch.flatten(2)).unflatten(2, (-1, 3)).transpose(1, 2)
    batch = batch.movedim(-1, 1)
    if (params[:, 7:10] != 1).any() or params[:, -1].any():
        changes = to_device(params.astype(np.float32), pixels.device)
        batch = augment.recolour_and_erase(batch, changes)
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
