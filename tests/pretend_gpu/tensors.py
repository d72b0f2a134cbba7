"""Follows every call to torch, to keep track of which tensors are on a pretend device.

The device is a label on a tensor's storage, so views, `.data` and parameters share it.
"""

import sys
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from tests.pretend_gpu.rules import ACROSS_DEVICES, INDEXING, READS, RULES, Call

# Frequent, and the same on any device.
PLAIN = {"size", "dim", "numel", "stride", "__len__", "__hash__", "is_floating_point", "data_ptr"}
PLAIN |= {"is_contiguous", "untyped_storage", "device", "_parse_to", "_set_grad_enabled"}
ABOUT_THE_DEVICE = {"device", "is_cpu", "is_cuda", "is_mps"}
RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "dropout")
RANDOM += ("scaled_dot_product_attention", "multi_head_attention")
# These hand tensors to gloo, or keep streams. They are shown the CPU, where the tensors really are.
BEHIND_THE_SCENES = ("torch.distributed.", "torch.nn.parallel.")
SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor")


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return []


def storage_of(tensor):
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):  # sparse or lazy
        return None


def place_of(tensor):
    """None for the host."""
    return getattr(storage_of(tensor), "pretend_device", None)


def caller():
    """The name of the module that called torch."""
    frame = sys._getframe(2)
    while (name := frame.f_globals.get("__name__", "")) in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    return name


class Placement(TorchFunctionMode):
    def __init__(self, devices):
        super().__init__()
        self.devices = devices

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in PLAIN:
            return function(*args, **kwargs)
        if (module := caller()).startswith(BEHIND_THE_SCENES):
            return self.unchecked(function, args, kwargs, module.startswith(SHARDING))
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self.move(name, function, args, kwargs)
        return self.compute(name, function, args, kwargs)

    def unchecked(self, function, args, kwargs, is_sharding):
        """All that FSDP makes is on the rank's card. Other results are where their input is."""
        result, given = function(*args, **kwargs), tensors_in(args)
        device = self.devices.use() if is_sharding else given and place_of(given[0])
        self.label(tensors_in(result), device, given)
        return result

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ABOUT_THE_DEVICE and (device := place_of(tensor)):
            return device if name == "device" else name == f"is_{device.type}"
        value = getter(tensor)
        if name in ("grad", "_grad") and value is not None:  # autograd made it out of our sight
            self.label([value], place_of(tensor))
        return value

    def move(self, name, function, args, kwargs):
        (tensor, *rest), options = args, dict(kwargs)
        copy, source = options.pop("copy", False), place_of(tensor)
        if rest and isinstance(rest[0], Tensor):
            target, dtype, layout = place_of(rest[0]), rest[0].dtype, None
        elif name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*rest, **options)
            if device is not None and device.type not in ("cpu", self.devices.kind):
                return function(*args, **kwargs)
            target = source if device is None else self.named(device)
        else:
            card = rest[0] if rest else options.get("device")
            target, dtype, layout = self.devices.use(card) if name == "cuda" else None, None, None
        if target:
            self.check(Call("to", args, kwargs | {"device": target}, [tensor], [source], target))
        elif source and not options.get("non_blocking"):
            self.wait(name)
        moved = tensor.to(
            dtype or tensor.dtype,
            copy=copy or target != source,
            memory_format=layout or torch.preserve_format,
        )
        self.label([moved], target)
        return moved

    def compute(self, name, function, args, kwargs):
        given = tensors_in((args, kwargs))
        places = [place_of(tensor) for tensor in given]
        device = next(filter(None, places), None)
        if is_placed := kwargs.get("device") is not None:
            device = self.named(kwargs["device"])
        elif "device" in kwargs:
            kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        if device:
            self.check(Call(name, args, kwargs, given, places, device))
            if name in READS:
                self.wait(name)
        if name == "pin_memory":
            return args[0].clone()
        kwargs = kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {})
        kwargs = kwargs | ({"device": "cpu"} if is_placed and device else {})
        with self.devices.drawing(device) if device and name.startswith(RANDOM) else nullcontext():
            result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and place_of(result) != device:
            result = result.clone()  # it may share the memory of what it was given
        if name != "grad" and (name in ACROSS_DEVICES or name in INDEXING):
            device = places[0] if places else None
        self.label(tensors_in(result), device, given)
        return result

    def named(self, device):
        """None for any device but the pretend one."""
        is_ours = isinstance(device, int) or torch.device(device).type == self.devices.kind
        return self.devices.use(device) if is_ours else None

    def check(self, call):
        if self.devices.card(call.device).is_taken:
            self.devices.refuse(torch.OutOfMemoryError(f"{call.device} is out of memory."))
        for rule in RULES[self.devices.kind]:
            if error := rule(call):
                self.devices.refuse(error)

    def wait(self, name):
        if self.devices.refuses_to_wait:
            self.devices.refuse(RuntimeError(f"{name} is a synchronizing CUDA operation."))

    def label(self, results, device, given=()):
        """A result that is an argument, or a view of one, stays where that is."""
        if not (device and results):
            return
        old = {id(storage_of(tensor)) for tensor in given}
        for tensor in results:
            if device.type == "mps" and tensor.dtype == torch.float64:
                self.devices.refuse(TypeError("MPS has no float64."))
            if (storage := storage_of(tensor)) is not None and id(storage) not in old:
                storage.pretend_device = device
