"""Choosing a precision that the hardware really has."""

from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision

PRECISIONS = ("32-true", "16-mixed", "bf16-mixed")


def is_native(precision: str, accelerator: str) -> bool:
    if precision == "32-true":
        return True
    if accelerator == "cuda":
        return precision == "16-mixed" or torch.cuda.is_bf16_supported(including_emulation=False)
    if accelerator == "mps":
        return precision == "16-mixed"
    return precision == "bf16-mixed" and torch.cpu._is_avx512_bf16_supported()


def best_precision(accelerator: str) -> str:
    if accelerator != "cuda":
        return "32-true"
    return "bf16-mixed" if is_native("bf16-mixed", accelerator) else "16-mixed"


def precision_plugin(precision: Any, accelerator: str) -> Precision:
    if precision == "32-true":
        return Precision()
    scaler = torch.amp.GradScaler(accelerator) if precision == "16-mixed" else None
    return MixedPrecision(precision, accelerator, scaler)
