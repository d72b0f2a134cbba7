"""Bare PyTorch loops. Their batch is on the device, and they neither augment nor log."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.gpu.commands import CLASSES, now
from onward.engine.hardware.precision import is_native

SECONDS = 3


def plain(network: nn.Module, size: int, batch: int, device: str) -> float:
    """Images a second."""
    return batch * _steps_a_second(_step(network, size, batch, device, capturable=False))


def captured(network: nn.Module, size: int, batch: int) -> float:
    """The whole step as one CUDA graph, under strict deterministic algorithms."""
    torch.use_deterministic_algorithms(True)
    try:
        step, side, graph = (
            _step(network, size, batch, "cuda", True),
            torch.cuda.Stream(),
            torch.cuda.CUDAGraph(),
        )
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(4):
                step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()
        return batch * _steps_a_second(graph.replay)
    finally:
        torch.use_deterministic_algorithms(False)


def _step(
    network: nn.Module, size: int, batch: int, device: str, capturable: bool
) -> Callable[[], None]:
    network.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True, capturable=capturable)
    images = torch.randn(batch, size, size, 3, device=device).movedim(-1, 1)
    labels = torch.randint(CLASSES, (batch,), device=device)
    half = torch.bfloat16 if is_native("bf16-mixed", device) else torch.float16

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, half, enabled=device == "cuda", cache_enabled=False):
            loss = nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()

    return step


def _steps_a_second(step: Callable[[], None]) -> float:
    for _ in range(5):
        step()
    started, steps = now(), 0
    while now() - started < SECONDS:
        for _ in range(10):
            step()
        steps += 10
    return steps / (now() - started)
