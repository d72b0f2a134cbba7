"""Every use of a private name of torch, torchvision or torchmetrics. Each has a direct test.

A later torch may drop any of them. That must not fail an import: a slower public form takes its
place, or only the feature that needs it goes without.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

NormLayer: Any = getattr(nn.modules.batchnorm, "_NormBase", None) or (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)

UPDATE_COUNT = "_update_count"  # the attribute behind a Metric's read-only `update_count`
GROWTH_TRACKER = "_growth_tracker"  # in a GradScaler's state: the steps since its scale changed
LABEL_LISTS = ("targets", "labels", "_labels", "y")  # where torchvision's data sets keep them
REGISTRIES = ("_parameters", "_buffers", "_modules")  # the dicts that hold a layer's parts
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
    if hasattr(torch.ops.aten, name)
}


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """In place. On a GPU, one kernel does a whole list."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(tensors, ends, weight)
    else:
        for tensor, end in zip(tensors, ends, strict=True):
            tensor.lerp_(end, weight)


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    if hasattr(torch, "_foreach_norm"):
        return list(torch._foreach_norm(tensors, order, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def forward_hooks(module: nn.Module) -> int:
    return sum(len(getattr(module, name, ())) for name in ("_forward_hooks", "_forward_pre_hooks"))


def is_view(tensor: Tensor) -> bool:
    return hasattr(tensor, "_is_view") and tensor._is_view()


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its parameters and buffers, in one pass."""
    for path, layer in module.named_modules():
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None:
                yield f"{path}.{name}".lstrip("."), tensor


def hooks_of(value: Any) -> list[Any]:
    """Those that change what a layer computes, or a tensor's gradient."""
    if isinstance(value, nn.Module):
        held = value._forward_pre_hooks, value._forward_hooks, value._backward_hooks
        return [hook for hooks in held for hook in hooks.values()]
    return list((value._backward_hooks or {}).values()) if isinstance(value, Tensor) else []


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def traced_operation(tensor: Tensor) -> str:
    """During `torch.jit.trace`, the kind of node that made it. Empty if torch does not say."""
    value_of = getattr(torch._C, "_get_value_trace", None)
    return value_of(tensor).node().kind() if value_of else ""


def cpu_has_bfloat16() -> bool:
    return hasattr(torch.cpu, "_is_avx512_bf16_supported") and torch.cpu._is_avx512_bf16_supported()


def allow_recompilations(count: int) -> None:
    with suppress(AttributeError):  # past torch's own limit, a block then runs uncompiled
        config: Any = torch._dynamo.config
        config.recompile_limit = config.accumulated_recompile_limit = count


def shard_layout(metadata: Any) -> dict[str, list[tuple[int, str, int, int]]]:
    """Where `dcp.save` put each tensor's pieces: the first row, file, first byte and length."""
    layout: dict[str, list[Any]] = {name: [] for name in metadata.state_dict_metadata}
    for piece, place in metadata.storage_data.items():
        layout[piece.fqn].append((piece.offset[0], place.relative_path, place.offset, place.length))
    return {name: sorted(pieces) for name, pieces in layout.items()}


# oneDNN's kernels, to which torchao compiles a quantized model. They take ordinary tensors.
def has_int8_product() -> bool:
    return all(hasattr(torch.ops.onednn, name) for name in ("qlinear_prepack", "qlinear_pointwise"))


def packed_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, None)


def int8_product(inputs: Tensor, packed: Tensor, steps: Tensor) -> Tensor:
    """`inputs @ weight.T * steps` as floats, for uint8 inputs and an int8 weight."""
    zeros = torch.zeros(len(steps), dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def around_worker_fetches(
    begin: Callable[[], bool], making: Callable[[], AbstractContextManager[None]]
) -> None:
    """In a loader's worker: `begin` precedes `iter(dataset)`, and `making` surrounds each batch.

    If `begin` returns true, the worker gives no batch.
    """
    fetching: Any = torch.utils.data._utils.fetch

    class Fetcher(fetching._IterableDatasetFetcher):
        def __init__(self, *args: Any) -> None:
            self.is_done = begin()
            super().__init__(*args)

        def __setattr__(self, name: str, value: Any) -> None:  # torchdata clears `ended`
            super().__setattr__(name, value or self.is_done if name == "ended" else value)

        def fetch(self, indices: Any) -> Any:
            with making():
                return super().fetch(indices)

    fetching._IterableDatasetFetcher = Fetcher
