"""What a real device refuses or gets wrong. A rule returns the error for a call that breaks it."""

from typing import Any, NamedTuple

import torch

# These take only a shape, a type or a copy from their other arguments.
ACROSS_DEVICES = {
    *("copy_", "_foreach_copy_", "module_load", "__set__", "_has_compatible_shallow_copy_type"),
    *("view_as", "expand_as", "reshape_as", "is_same_size", "is_set_to", "result_type"),
    *("tensor_split", "backward", "grad", "broadcast_shapes"),
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
WITHOUT_SCALARS = {"cat", "stack", "equal"}
IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}


class Call(NamedTuple):
    """One with a tensor on a pretend device among its arguments, or as its result."""

    name: str
    args: tuple
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    places: list[torch.device | None]
    """For each of the tensors. None is the host."""
    device: torch.device


def one_device(call):
    """A single number may come from the host, unless it is written to or joined."""
    if call.name in ACROSS_DEVICES or call.name in INDEXING or "device" in call.kwargs:
        return None
    writes = call.name in IN_PLACE_OPERATORS or (call.name[-1:] == "_" and call.name[-2] != "_")
    for number, (tensor, place) in enumerate(zip(call.tensors, call.places, strict=True)):
        is_number = not tensor.ndim and call.name not in WITHOUT_SCALARS
        is_nothing = call.name == "cat" and tensor.shape == (0,)
        may_stay = not place and (is_number or is_nothing) and not (writes and number == 0)
        if place != call.device and not may_stay:
            return RuntimeError(
                "Expected all tensors to be on the same device, but "
                f"{call.name} got {call.device} and {place or 'cpu'}."
            )
    return None


def indices_within_reach(call):
    """They are on the host or with the tensor that they index."""
    if call.name not in INDEXING:
        return None
    value = call.args[2] if len(call.args) > 2 else None
    for tensor, place in zip(call.tensors[1:], call.places[1:], strict=True):
        if tensor is not value and tensor.ndim and place not in (None, call.places[0]):
            return RuntimeError(f"Indices on {place} cannot index {call.places[0] or 'cpu'}.")
    return None


def no_numpy(call):
    if call.name in ("numpy", "__array__") and not call.kwargs.get("force"):
        return TypeError(f"A tensor on {call.device} cannot become a NumPy array.")
    return None


def no_host_generator(call):
    if call.kwargs.get("generator") is not None:
        return RuntimeError(f"{call.name} on {call.device} got a generator of the CPU.")
    return None


def no_pinning(call):
    if call.name == "pin_memory" or (call.kwargs.get("pin_memory") and "device" not in call.kwargs):
        return RuntimeError(f"A tensor on {call.device} cannot be pinned.")
    return None


def pooling_divides(call):
    if call.name != "adaptive_avg_pool2d":
        return None
    wanted = call.args[1] if len(call.args) > 1 else call.kwargs["output_size"]
    wanted = wanted if isinstance(wanted, tuple | list) else (wanted, wanted)
    sides = zip(call.args[0].shape[-2:], wanted, strict=True)
    if any(after and before % after and after % before for before, after in sides):
        return RuntimeError("Adaptive pooling on MPS needs sizes that divide each other.")
    return None


def batch_norm_is_contiguous(call):
    """Real MPS may raise nothing, and give wrong gradients (pytorch/pytorch#175189)."""
    has_backward = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
    is_image = call.name == "batch_norm" and call.args[0].ndim >= 4
    if is_image and has_backward and not call.args[0].is_contiguous():
        return RuntimeError("BatchNorm on MPS needs a contiguous input for right gradients.")
    return None


def copies_wait(call):
    """MPS may read the host's tensor after it was freed."""
    if call.name == "to" and call.kwargs.get("non_blocking") and call.places[0] != call.device:
        return RuntimeError("A non-blocking copy to MPS may read memory that was freed.")
    return None


EVERYWHERE = (one_device, indices_within_reach, no_numpy, no_host_generator, no_pinning)
RULES = {
    "cuda": EVERYWHERE,
    "mps": (*EVERYWHERE, pooling_divides, batch_norm_is_contiguous, copies_wait),
}
