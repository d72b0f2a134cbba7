"""The norm of a model's gradients, in any precision."""

from collections.abc import Iterable

import torch
from torch import Tensor


def gradient_norm(gradients: Iterable[Tensor]) -> Tensor:
    """In float32 at least. torch's has the gradients' type, and float16 ends at 65,504."""
    parts = [
        torch.linalg.vector_norm(part, dtype=torch.float32) if part.itemsize < 4 else part
        for part in gradients
    ]
    return torch.nn.utils.get_total_norm(parts)
