"""Makes torch.cuda or torch.mps answer for the pretend cards, in this process."""

import multiprocessing
import platform
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # it lists torch's functions on import, and must find the real ones
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from tests.engine.hardware.recording import record
from tests.pretend_gpu.device import Devices
from tests.pretend_gpu.tensors import Placement, place_of


def install(machine, violations):
    devices = Devices(machine, violations)
    if machine.kind == "cuda":
        _install_cuda(devices)
        _install_distributed(devices)
    else:
        _install_mps(devices)
    # Without an accelerator, torch's own helpers make no streams and pin no memory.
    _replace(torch.accelerator, is_available=lambda: False, current_accelerator=_nothing)
    _on_the_cpu(machine.kind, torch.autocast, "__init__")
    _on_the_cpu(machine.kind, torch, "is_autocast_enabled", "get_autocast_dtype")
    _replace(torch.jit, load=partial(_load_program, torch.jit.load))
    Placement(devices).__enter__()
    bootstrap = threading.Thread._bootstrap_inner

    def in_every_thread(thread):
        with Placement(devices):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = in_every_thread


def _install_cuda(devices):
    def is_available():
        devices.load_driver()
        return bool(devices.cards())

    def properties(device=None):
        card = devices.card(device)
        (major, minor), memory = card.capability, int(card.gigabytes * 1e9)
        return SimpleNamespace(name=card.name, major=major, minor=minor, total_memory=memory)

    def generators():
        return [devices.generator(index) for index in range(len(devices.cards()))]

    def set_states(states):
        for generator, state in zip(generators(), states, strict=True):
            generator.set_state(state)

    def set_sync_debug_mode(mode):
        devices.refuses_to_wait = mode in ("error", 2)

    @contextmanager
    def on_device(device):
        before = devices.current
        devices.select(device)
        try:
            yield
        finally:
            devices.current = before

    _replace(
        torch.cuda,
        **_common(devices),
        is_available=is_available,
        is_initialized=devices.is_initialized,
        init=devices.use,
        device_count=lambda: len(devices.cards()),
        current_device=lambda: devices.use().index,
        set_device=devices.select,
        device=on_device,
        get_arch_list=lambda: list(devices.machine.built_for),
        get_device_properties=properties,  # torch reads the name and the capability from it
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or devices.card().capability >= (8, 0)
        ),
        mem_get_info=lambda device=None: (properties(device).total_memory,) * 2,
        get_per_process_memory_fraction=lambda device=None: 1.0,
        **dict.fromkeys(("memory_reserved", "max_memory_reserved", "max_memory_allocated"), _zero),
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators()],
        get_rng_state_all=lambda: [each.get_state() for each in generators()],
        set_rng_state_all=set_states,
        set_sync_debug_mode=set_sync_debug_mode,
        get_sync_debug_mode=lambda: 2 * devices.refuses_to_wait,
        is_current_stream_capturing=lambda: False,
        Stream=_Stream,
        stream=lambda stream: nullcontext(),
        current_stream=_Stream,
        default_stream=_Stream,
        make_graphed_callables=partial(_graphed, devices),
    )
    _replace(torch._C, _cuda_clearCublasWorkspaces=_nothing)


def _graphed(devices, function, arguments, **_):
    recorded = record(function, arguments)

    def replay(*inputs):
        with torch._C.DisableTorchFunction(), devices.drawing(devices.use()):
            return recorded(*inputs)

    return replay


def _load_program(load, file, map_location=None, **options):
    """TorchScript would put it on the device in C++, out of our sight."""
    program = load(file, "cpu", **options)
    return program.to(map_location) if map_location else program


def _install_distributed(devices):
    """Gloo does NCCL's work."""
    connect, wrap = torch.distributed.init_process_group, DistributedDataParallel.__init__

    def ddp(self, module, device_ids=None, **options):
        places = {place_of(parameter) for parameter in module.parameters()}
        if device_ids and places != {devices.use(device_ids[0])}:
            devices.refuse(ValueError(f"DDP for the cards {device_ids} got weights on {places}."))
        wrap(self, module, **options)

    _replace(torch.distributed, init_process_group=lambda backend=None, **k: connect("gloo", **k))
    _replace(DistributedDataParallel, __init__=ddp)
    _on_the_cpu("cuda", DeviceMesh, "__init__")


def _install_mps(devices):
    _replace(torch.backends.mps, is_available=lambda: True)
    _replace(platform, processor=lambda: "arm")  # Lightning asks
    _replace(
        torch.mps,
        **_common(devices),
        recommended_max_memory=lambda: int(devices.card().gigabytes * 1e9),
        current_allocated_memory=_zero,
        driver_allocated_memory=_zero,
    )
    # As on macOS, loader workers are spawned.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")


def _common(devices):
    def generator(device):
        return devices.generator(devices.use(device).index)

    return {
        "manual_seed": lambda seed: devices.generator(devices.current).manual_seed(seed),
        "get_rng_state": lambda device=None: generator(device).get_state(),
        "set_rng_state": lambda state, device=None: generator(device).set_state(state),
        "synchronize": _nothing,
        "empty_cache": _nothing,
    }


def _on_the_cpu(kind, owner, *names):
    """Make these functions take the pretend device's type for the CPU."""

    def translated(value):
        return "cpu" if isinstance(value, str) and value == kind else value

    def wrapped(function):
        return lambda *args, **kwargs: function(
            *map(translated, args), **{key: translated(value) for key, value in kwargs.items()}
        )

    _replace(owner, **{name: wrapped(getattr(owner, name)) for name in names})


def _replace(owner, **values):
    for name, value in values.items():
        setattr(owner, name, value)


def _nothing(*_, **__):
    return None


def _zero(*_, **__):
    return 0


class _Stream:
    __init__ = synchronize = wait_stream = _nothing
