"""The order in memory of image batches and of a backbone's weights."""

import torch


def memory_format() -> torch.memory_format:
    """Channels last, which is quicker, except on a machine with MPS.

    There BatchNorm's backward pass crashes on it or gives wrong gradients, depending on the
    versions of torch and macOS (pytorch/pytorch#175189). The machine decides and not the device,
    because a network is built on the CPU and moved later.
    """
    return torch.contiguous_format if torch.backends.mps.is_available() else torch.channels_last
