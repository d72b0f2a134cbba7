"""Which parts of an image a model's answer rests on."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from onward.inference.predictor import Forward, first_output
from onward.tasks.images.model.layers import find_blocks, with_channels_last
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.standalone import sides

FINEST_GRID = 16  # finer maps show mostly noise
HOTTEST = 0.15  # of an image
COVERS = 7  # along each side
Evidence = Callable[[Tensor], Tensor]


def heat_maps(model: Forward, inputs: Tensor, evidence: Evidence) -> Tensor:
    """(images, height, width), from 0 at an image's median evidence to 1 at its strongest.

    Gradients need a network whose blocks keep a grid. Any other, and an exported program, is asked
    again with one part after another covered.
    """
    is_open = isinstance(model, nn.Module) and not isinstance(
        model, torch.jit.ScriptModule | torch.fx.GraphModule
    )
    if found := is_open and _by_gradients(model, inputs, evidence):
        heat = _most_telling(model, inputs, *found)
    else:
        heat = _enlarged(
            torch.stack([_by_occlusion(model, one, evidence) for one in inputs]), inputs
        )
    heat = heat.nan_to_num().clamp(min=0).cpu()
    heat = (heat - heat.flatten(1).median(1).values[:, None, None]).clamp(min=0)
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


def on_whole_image(heat: Tensor, size: tuple[int, int], fitted: Preprocessing) -> np.ndarray:
    """The map at an image's own (width, height), with 0 where the crop left it out."""
    (height, width), (rows, columns) = fitted.shape, sides(fitted.resize)
    scales = columns / size[0], rows / size[1]
    if fitted.fit_mode != "squash":
        scales = ((max if fitted.fit_mode == "crop" else min)(scales),) * 2
    across, down = size[0] * scales[0] / 2, size[1] * scales[1] / 2
    box = width / 2 - across, height / 2 - down, width / 2 + across, height / 2 + down
    grid = Image.fromarray(heat.numpy())
    return np.array(grid.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))


def overlaid(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """Dim and grey where the evidence is none, then red, then yellow."""
    grey = np.array(image.convert("L"), dtype=np.float32)[..., None] / 255
    colour = (heat[..., None] * [2.5, 2, 0] - [0, 1, 0]).clip(0, 1)
    return Image.fromarray((255 * (0.5 * grey + 0.5 * colour)).round().astype(np.uint8))


@torch.inference_mode(False)
@torch.enable_grad()
def _by_gradients(
    model: Any, inputs: Tensor, evidence: Evidence
) -> tuple[Tensor, list[Tensor]] | None:
    """The evidence, and three maps summed over the blocks. No map is right for every network."""
    backbone = next((m.backbone for m in model.modules() if hasattr(m, "backbone")), model)
    blocks = list(find_blocks(backbone).values())
    seen: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        if not isinstance(hidden, Tensor) or _as_grid(hidden, inputs) is None:
            return None
        seen.append(hidden if hidden.requires_grad else hidden.detach().requires_grad_())
        passed_on = seen[-1].clone()  # which the next layer may change in place
        return (passed_on, *output[1:]) if isinstance(output, tuple) else passed_on

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(watch))
        outputs = _outputs(model, inputs.clone())
    if not (seen and outputs.requires_grad):
        return None
    weights = evidence(outputs.detach())
    total = (outputs * weights).sum()
    by_block = []
    for pair in zip(seen, torch.autograd.grad(total, seen, materialize_grads=True), strict=True):
        hidden, slope = (_as_grid(tensor.detach().float(), inputs) for tensor in pair)
        assert hidden is not None and slope is not None
        unusual = hidden - hidden.mean((1, 2), keepdim=True)
        maps = (
            (unusual * slope.mean((1, 2), keepdim=True)).sum(-1).relu(),  # Grad-CAM
            (unusual * slope).sum(-1),  # HiResCAM
            unusual.norm(dim=-1) * slope.norm(dim=-1),  # how much a place could change
        )
        by_block.append([_enlarged(grid, inputs) * grid[0].numel() for grid in maps])
    return weights, [torch.stack(maps).sum(0) for maps in zip(*by_block, strict=True)]


@torch.no_grad()
def _most_telling(model: Forward, inputs: Tensor, weights: Tensor, maps: list[Tensor]) -> Tensor:
    """For each image, the map whose hottest part takes the most evidence away when covered."""
    plain, left = inputs.mean((2, 3), keepdim=True), []
    for heat in maps:
        least = heat.flatten(1).quantile(1 - HOTTEST, dim=1)[:, None, None]
        left.append(
            (weights * _outputs(model, plain.where((heat > least)[:, None], inputs))).sum(1)
        )
    return torch.stack(maps)[torch.stack(left).argmin(0), torch.arange(len(inputs))]


def _outputs(model: Forward, inputs: Tensor) -> Tensor:
    return first_output(model(inputs)).float().view(len(inputs), -1)


def _enlarged(grids: Tensor, inputs: Tensor) -> Tensor:
    """Pooled on the host: MPS pools only to sizes that divide the grid's."""
    rows, columns = (min(side, FINEST_GRID) for side in grids.shape[-2:])
    coarse = adaptive_avg_pool2d(grids[:, None].cpu(), (rows, columns))
    return interpolate(coarse.to(inputs.device), inputs.shape[-2:], mode="bilinear")[:, 0]


def _as_grid(hidden: Tensor, inputs: Tensor) -> Tensor | None:
    """(images, rows, columns, channels), without any class and register tokens."""
    count, _, height, width = inputs.shape
    if hidden.ndim == 3:
        tokens = hidden.shape[1]
        rows = columns = math.isqrt(tokens)
        if height != width:  # the smallest patches of which there are not too many
            grids = ((height // side, width // side) for side in range(1, max(height, width) + 2))
            rows, columns = next(grid for grid in grids if math.prod(grid) <= tokens)
        hidden = hidden[:, tokens - rows * columns :].unflatten(1, (rows, columns))
    else:
        hidden = with_channels_last(hidden, height, width)
    if hidden.ndim != 4 or len(hidden) != count:
        return None
    _, rows, columns, _ = hidden.shape
    return hidden if rows * columns > 1 and (rows == columns or height != width) else None


@torch.no_grad()
def _by_occlusion(model: Forward, image: Tensor, evidence: Evidence) -> Tensor:
    """How much the evidence falls when the mean colour covers a cell and half of its neighbours."""
    places = [(torch.arange(side, device=image.device) + 0.5) / side for side in image.shape[1:]]
    down, across = ([(COVERS * p - cell - 0.5).abs() < 1 for cell in range(COVERS)] for p in places)
    plain = image.mean((1, 2), keepdim=True)
    whole = _outputs(model, image[None])
    rows = [
        _outputs(
            model, torch.stack([plain.where(row[:, None] & column, image) for column in across])
        )
        for row in down
    ]
    return ((whole - torch.stack(rows)) * evidence(whole)).sum(-1)
