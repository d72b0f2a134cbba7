"""Making `trainer.deterministic=warn` take every deterministic kernel, and name what has none.

torch's strict mode stops at the first operation that has no deterministic form. Its `warn_only`
mode goes on, but also leaves attention's backward pass non-deterministic. So a run stays in
`warn_only`, and only attention is run in strict mode.
"""

import functools
import logging
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onward.engine import console
from onward.engine.errors import argument
from onward.engine.torch_internals import ATTENTION_BACKWARDS, RESAMPLINGS

log = logging.getLogger(__name__)
ALERT = re.compile(
    r"(.+?) (?:does not have a deterministic implementation"
    r"|defaults to a non-deterministic algorithm)"
)
"""How torch's warnings name such an operation."""
Replacement = Callable[..., Any]
"""Takes torch's own kernel, then the operation's arguments."""


def prefer_deterministic_kernels(device: torch.device) -> None:
    """For a process whose Trainer has `deterministic` set to `warn` or `true`."""
    if device.type == "cuda":
        # Lightning sets this too, but cuBLAS may have been used by then.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.backends.cuda.enable_cudnn_sdp(False)  # strict mode passes it over too
        _replace_kernels_once("CUDA")
    if console.owns_process:
        report_nondeterminism()


def replace_kernels(backend: str) -> torch.library.Library:
    """They stay replaced for as long as the result is kept.

    The dispatcher is the one place that eager, compiled and captured steps all go through.
    """
    library = torch.library.Library("aten", "IMPL")
    replacements: dict[str, Replacement] = dict.fromkeys(ATTENTION_BACKWARDS[backend], _strictly)
    for name, resample in RESAMPLINGS.items():
        replacements[f"{name}_backward"] = functools.partial(_resampling_backward, resample)
    for name, replacement in replacements.items():
        try:
            original = torch.library.get_kernel(f"aten::{name}", backend)
        except RuntimeError:  # a private name has gone; torch warns if its successor is used
            continue
        kernel = functools.partial(_dispatch, replacement, original)
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(name, kernel, backend, with_keyset=True)
    return library


_replace_kernels_once = functools.cache(replace_kernels)


def _dispatch(replacement: Replacement, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = functools.partial(original.call_boxed, keys)
    if torch.are_deterministic_algorithms_enabled():
        return replacement(kernel, *args, **kwargs)
    return kernel(*args, **kwargs)


def _strictly(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(before)


def _resampling_backward(
    forward: Callable[..., Tensor], _: Any, gradient: Tensor, *arguments: Any
) -> Tensor:
    """Two matrix products, where torch's CUDA kernel adds in whatever order its threads finish.

    Resampling is linear, and treats rows and columns apart. So resampling an identity matrix along
    one axis gives that axis's weights.
    """
    down: tuple[Any, ...]
    across: tuple[Any, ...]
    if isinstance(like := arguments[0], Tensor):  # pooling is given its input
        (height, width), down, across = like.shape[-2:], (), ()
    else:
        like = gradient
        _, (*_, height, width), align_corners, *scales = arguments
        scale_down, scale_across = (*scales, None, None)[:2]
        down, across = (align_corners, scale_down), (align_corners, scale_across)
    dtype = torch.promote_types(gradient.dtype, torch.float32)

    def weights(before: int, after: int, options: tuple[Any, ...]) -> Tensor:
        identity = torch.eye(before, dtype=dtype, device=gradient.device)
        return forward(identity[None, None], [after, before], *options)[0, 0]

    with torch.autocast(gradient.device.type, enabled=False):
        rows = weights(height, gradient.shape[-2], down)
        columns = weights(width, gradient.shape[-1], across)
        result = (rows.T @ gradient.to(dtype) @ columns).to(gradient.dtype)
    # Compiled code counts on the layout that torch's kernel gives.
    is_channels_last = like.ndim == 4 and like.stride(1) == 1 and not like.is_contiguous()
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last else result


def report_nondeterminism() -> None:
    """Turn torch's warnings into one line for each operation."""
    warnings.filterwarnings("always", ALERT.pattern)  # the first may come in a silenced trial
    if not isinstance(warnings.showwarning, _Reporter):
        warnings.showwarning = _Reporter(warnings.showwarning)


class _Reporter:
    def __init__(self, show_others: Callable[..., None]) -> None:
        self.show_others = show_others
        self.named: set[str] = set()

    def __call__(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (alert := ALERT.match(str(message))):
            self.show_others(message, *args, **kwargs)
        elif alert[1] not in self.named and log.isEnabledFor(logging.WARNING):
            self.named.add(alert[1])
            log.warning(
                "%s has no deterministic form on this device. The run goes on, but what that "
                "operation feeds may not repeat or resume bit for bit. Use another operation "
                "for that, or %s to stop where it is called.",
                alert[1],
                argument("deterministic", True),
            )
