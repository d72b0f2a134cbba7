"""Every use of a private name of torch, torchvision or torchmetrics. Each has a direct test."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

NormLayer = _NormBase  # BatchNorm and InstanceNorm in all their forms
lerp_all = torch._foreach_lerp_  # on a GPU, one kernel does a whole list
norms = torch._foreach_norm
is_view = torch.Tensor._is_view
cpu_has_bfloat16 = torch.cpu._is_avx512_bf16_supported

UPDATE_COUNT = "_update_count"  # the attribute behind a Metric's read-only `update_count`
GROWTH_TRACKER = "_growth_tracker"  # in a GradScaler's state: the steps since its scale changed
LABEL_LISTS = ("targets", "labels", "_labels", "y")  # where torchvision's data sets keep them
WRAPPER_NAMES = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}

ATTENTION_BACKWARDS = {
    "CPU": ["_scaled_dot_product_flash_attention_for_cpu_backward"],
    "CUDA": [
        "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_efficient_attention_backward",
    ],
}
RESAMPLINGS = {  # those whose backward pass is not deterministic on CUDA
    name: getattr(torch.ops.aten, name).default
    for name in (
        *("upsample_bilinear2d", "_upsample_bilinear2d_aa"),
        *("upsample_bicubic2d", "_upsample_bicubic2d_aa"),
        "_adaptive_avg_pool2d",
    )
}


def allow_recompilations(count: int) -> None:
    config: Any = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = count


def shard_layout(metadata: Any) -> dict[str, list[tuple[int, str, int, int]]]:
    """Where `dcp.save` put each tensor's pieces: the first row, file, first byte and length."""
    layout: dict[str, list[Any]] = {name: [] for name in metadata.state_dict_metadata}
    for piece, place in metadata.storage_data.items():
        layout[piece.fqn].append((piece.offset[0], place.relative_path, place.offset, place.length))
    return {name: sorted(pieces) for name, pieces in layout.items()}


# oneDNN's kernels, to which torchao compiles a quantized model. They take ordinary tensors.
def packed_int8(weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def int8_product(inputs: torch.Tensor, packed: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """`inputs @ weight.T * steps` as floats, for uint8 inputs and an int8 weight."""
    zeros = torch.zeros(len(steps), dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
