"""Choosing a precision that the hardware really has, and scaling the loss under float16."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from lightning.pytorch import plugins
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from onward.engine.hardware.devices import Devices, gpu_ids
from onward.engine.torch_internals import GROWTH_TRACKER, cpu_has_bfloat16

WEIGHT_TYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
"""Under any other precision, the weights are float32."""
PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


def is_native(precision: str, accelerator: str, devices: Devices = "auto") -> bool:
    """On every one of the devices, so that all ranks compute alike."""
    if precision.endswith("-true"):  # the module sees that type, so none may stand in for it
        return True
    if accelerator == "cuda":
        # torch's is_bf16_supported has the same rule, but asks only the current GPU.
        oldest = min(torch.cuda.get_device_capability(gpu) for gpu in gpu_ids(devices))
        return precision == "16-mixed" or oldest >= (8, 0)
    if accelerator == "mps":
        return precision == "16-mixed"
    return precision == "bf16-mixed" and cpu_has_bfloat16()


def best_precision(accelerator: str, devices: Devices = "auto") -> str:
    if accelerator != "cuda":
        return "32-true"
    return "bf16-mixed" if is_native("bf16-mixed", accelerator, devices) else "16-mixed"


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@dataclass(frozen=True)
class Scaling:
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**24

    def bounded(self, scale: float) -> float:
        return float(min(max(scale, self.min_scale), self.max_scale))


class MixedPrecision(plugins.MixedPrecision):
    """16-mixed with a bounded scale, where a skipped step leaves no trace in the model.

    Lightning files a plugin's state under its class name, so this name lets a stock Trainer read
    our scaler, and us read theirs.
    """

    scaler: torch.amp.GradScaler

    def __init__(self, device: str, scaling: Scaling) -> None:
        scaler = torch.amp.GradScaler(
            device,
            scaling.bounded(scaling.init_scale),
            scaling.growth_factor,
            scaling.backoff_factor,
            scaling.growth_interval,
        )
        super().__init__("16-mixed", device, scaler)
        self.scaling = scaling
        self.skipped_steps = 0
        self._buffers_before: list[torch.Tensor] | None = None

    def connect(self, model: torch.nn.Module, *others: Any) -> Any:
        self._model = model
        return super().connect(model, *others)

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """Back up the buffers: BatchNorm stores an overflow before the scaler can see it."""
        if self._buffers_before is None:  # the first micro-batch of a step
            self._buffers_before = [buffer.clone() for buffer in self._model.buffers()]
        with super().train_step_context():
            yield

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        scale = self.scaler.get_scale()
        result = super().optimizer_step(*args, **kwargs)
        before, self._buffers_before = self._buffers_before, None
        new_scale = self.scaler.get_scale()
        if new_scale < scale:
            self.skipped_steps += 1
            for buffer, value in zip(self._model.buffers(), before or [], strict=False):
                buffer.detach().copy_(value)
        if new_scale != self.scaling.bounded(new_scale):
            self.scaler.update(self.scaling.bounded(new_scale))
        return result

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.scaling) | super().state_dict() | {"skipped_steps": self.skipped_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the scaler's progress, but not its options, which the user may have changed."""
        scaling = self.scaling
        retyped = state_dict.get("init_scale", scaling.init_scale) != scaling.init_scale
        progress = {
            "scale": scaling.bounded(scaling.init_scale if retyped else state_dict["scale"]),
            # It grows when the count equals the interval, so the count must not be past that.
            GROWTH_TRACKER: min(state_dict[GROWTH_TRACKER], scaling.growth_interval - 1),
        }
        super().load_state_dict(self.scaler.state_dict() | progress)
        self.skipped_steps = state_dict.get("skipped_steps", 0)


class Bfloat16(plugins.MixedPrecision):
    # The stock class refuses to clip for a fused optimizer, though nothing is scaled here.
    clip_gradients = plugins.Precision.clip_gradients


class HalfPrecision(plugins.HalfPrecision):
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """A norm that overflowed would scale every gradient to zero."""
        trained = list(self.main_params(optimizer))
        norm = gradient_norm(p.grad for p in trained if p.grad is not None)
        torch.nn.utils.clip_grads_with_norm_(trained, clip_val, norm)

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
        """All but the metrics: a sum in half precision stops growing after a few hundred terms."""
        metrics = [
            (parent, name, child)
            for parent in module.modules()
            for name, child in parent.named_children()
            if isinstance(child, Metric) and not list(child.children())
        ]
        for parent, name, _ in metrics:
            parent.register_module(name, None)
        super().convert_module(module)
        for parent, name, metric in metrics:
            parent.register_module(name, metric)
        return module


def precision_plugin(precision: str, device: str, scaling: Scaling) -> plugins.Precision:
    if precision == "16-mixed":
        return MixedPrecision(device, scaling)
    if precision == "bf16-mixed":
        return Bfloat16("bf16-mixed", device)
    if precision in ("16-true", "bf16-true"):
        return HalfPrecision(cast(Any, precision))
    return plugins.DoublePrecision() if precision == "64-true" else plugins.Precision()


def gradient_norm(gradients: Iterable[Tensor]) -> Tensor:
    """In float32 at least. torch's has the gradients' type, and float16 ends at 65,504."""
    parts = [
        torch.linalg.vector_norm(part, dtype=torch.float32) if part.itemsize < 4 else part
        for part in gradients
    ]
    return torch.nn.utils.get_total_norm(parts)
