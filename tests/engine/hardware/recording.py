"""A stand-in for CUDA graphs on the CPU, with their limits.

It records the kernels that a function runs, and replays those into the same memory. So Python does
not run again, numbers are frozen, results are overwritten, and waiting for a value is an error.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onward.engine.hardware.cuda_graphs import GraphReplay


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = kernel(*args, **(kwargs or {}))
        if not kernel.is_view:
            self.kernels.append((kernel, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kernel, args, kwargs, result in self.kernels:
                again = kernel(*args, **kwargs)
                for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.data.copy_(new)


def record(function, arguments):
    """As `torch.cuda.make_graphed_callables`, for a function with one output."""
    with Recording() as forward:
        output = function(*arguments)
    slopes = torch.zeros_like(output)
    with Recording() as backward:
        gradients = torch.autograd.grad(output, arguments[1:], slopes, allow_unused=True)

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(_, *inputs):
            for kept, new in zip(arguments, inputs, strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.data.copy_(new)
            for gradient in filter(torch.is_tensor, gradients):
                gradient.fill_(torch.nan)  # both graphs draw on one pool of memory
            forward.replay()
            return output.detach()

        @staticmethod
        def backward(_, given):
            slopes.copy_(given)
            backward.replay()
            return None, *(g if g is None else g.detach() for g in gradients)

    return Replay.apply


class RecordedReplay(GraphReplay):
    def __init__(self):
        super().__init__(record)

    def on_train_end(self, *arguments):
        super().on_train_end(*arguments)
        print(f"Replayed {self.replays} batches.")


RECORDED = "+callbacks.replay._target_=tests.engine.hardware.recording.RecordedReplay"
