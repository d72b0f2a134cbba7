"""Which parts of a picture a model's answer rests on."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from onward.inference.predictor import Forward
from onward.tasks.images.model.layers import find_blocks
from onward.tasks.images.preprocessing import Preprocessing

FINEST_GRID = 16  # finer maps show mostly noise
COVERS = 7  # along each side
Evidence = Callable[[Tensor], Tensor]


def heat_maps(model: Forward, inputs: Tensor, evidence: Evidence) -> Tensor:
    """(pictures, size, size), from 0 to 1 at each picture's strongest evidence.

    Gradients need a network whose blocks keep a grid. Any other, and an exported program, is asked
    again with one part after another covered.
    """
    is_open = isinstance(model, nn.Module) and not isinstance(
        model, torch.jit.ScriptModule | torch.fx.GraphModule
    )
    grids = _by_gradients(model, inputs, evidence) if is_open else []
    grids = grids or [torch.stack([_by_occlusion(model, one, evidence) for one in inputs])]
    scaled = [interpolate(grid[:, None], inputs.shape[-2:], mode="bilinear") for grid in grids]
    heat = torch.cat(scaled, dim=1).sum(1).nan_to_num().clamp(min=0).cpu()
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


def on_whole_picture(heat: Tensor, size: tuple[int, int], fitted: Preprocessing) -> np.ndarray:
    """The map at a picture's own (width, height), with 0 where the crop left it out."""
    side = {"crop": min(size) * fitted.size / fitted.resize, "pad": max(size)}.get(fitted.fit_mode)
    across, down = (whole / (side or whole) * len(heat) / 2 for whole in size)
    middle = len(heat) / 2
    box = middle - across, middle - down, middle + across, middle + down
    grid = Image.fromarray(heat.numpy())
    return np.array(grid.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))


def overlaid(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """Dim and grey where the evidence is none, then red, then yellow."""
    grey = np.array(picture.convert("L"), dtype=np.float32)[..., None] / 255
    colour = (heat[..., None] * [2.5, 2, 0] - [0, 1, 0]).clip(0, 1)
    return Image.fromarray((255 * (0.5 * grey + 0.5 * colour)).round().astype(np.uint8))


@torch.inference_mode(False)
@torch.enable_grad()
def _by_gradients(model: Any, inputs: Tensor, evidence: Evidence) -> list[Tensor]:
    """For each later block, how much the evidence would fall if a place held the mean of all."""
    blocks = list(find_blocks(getattr(model, "backbone", model)).values())
    seen: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        if not isinstance(hidden, Tensor) or _as_grid(hidden, len(inputs)) is None:
            return None
        seen.append(hidden if hidden.requires_grad else hidden.detach().requires_grad_())
        passed_on = seen[-1].clone()  # which the next layer may change in place
        return (passed_on, *output[1:]) if isinstance(output, tuple) else passed_on

    with ExitStack() as hooks:
        for block in blocks[len(blocks) // 3 :]:
            hooks.enter_context(block.register_forward_hook(watch))
        outputs = model(inputs.clone()).float().view(len(inputs), -1)
    if not (seen and outputs.requires_grad):
        return []
    total = (outputs * evidence(outputs.detach())).sum()
    grids = []
    for pair in zip(seen, torch.autograd.grad(total, seen, materialize_grads=True), strict=True):
        hidden, slope = (_as_grid(tensor.detach().float(), len(inputs)) for tensor in pair)
        assert hidden is not None and slope is not None
        grid = ((hidden - hidden.mean((1, 2), keepdim=True)) * slope).sum(-1)
        grids.append(adaptive_avg_pool2d(grid, min(len(grid[0]), FINEST_GRID)) * grid[0].numel())
    return grids


def _as_grid(hidden: Tensor, count: int) -> Tensor | None:
    """(pictures, rows, columns, channels), without any class and register tokens."""
    if hidden.ndim == 3:
        side = math.isqrt(hidden.shape[1])
        hidden = hidden[:, -side * side :].unflatten(1, (side, side))
    elif hidden.ndim == 4 and hidden.shape[2] == hidden.shape[3]:
        hidden = hidden.permute(0, 2, 3, 1)  # pictures are square, so channels came first
    is_grid = hidden.ndim == 4 and len(hidden) == count and hidden.shape[1] == hidden.shape[2] > 1
    return hidden if is_grid else None


@torch.no_grad()
def _by_occlusion(model: Forward, picture: Tensor, evidence: Evidence) -> Tensor:
    """How much the evidence falls when the mean colour covers a cell and half of its neighbours."""
    places = (torch.arange(picture.shape[-1], device=picture.device) + 0.5) / picture.shape[-1]
    near = [(COVERS * places - cell - 0.5).abs() < 1 for cell in range(COVERS)]
    plain = picture.mean((1, 2), keepdim=True)
    whole = model(picture[None]).float()
    rows = [
        model(torch.stack([plain.where(row[:, None] & column, picture) for column in near]))
        for row in near
    ]
    return ((whole - torch.stack(rows).float()) * evidence(whole)).sum(-1)
