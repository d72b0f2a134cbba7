"""What makes a GPU repeat, as far as the CPU's dispatcher can show it."""

import logging
import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional

from onward.engine.hardware import determinism
from onward.engine.hardware.devices import has_kernels
from onward.engine.torch_internals import ATTENTION_BACKWARDS


@pytest.fixture
def warn_only():
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    yield
    torch.set_deterministic_debug_mode(before)


def slope_of(function, *shape):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return torch.autograd.grad(function(inputs).square().sum(), inputs)[0]


RESAMPLINGS = [
    *(
        partial(functional.interpolate, mode=mode, antialias=smooth, **size)
        for mode in ("bilinear", "bicubic")
        for smooth in (False, True)
        for size in ({"size": (5, 11)}, {"scale_factor": 1.7}, {"size": 9, "align_corners": True})
    ),
    partial(functional.adaptive_avg_pool2d, output_size=(3, 4)),
]


@pytest.mark.parametrize("resample", RESAMPLINGS)
def test_resampling_has_torchs_gradient_by_matrix_products(warn_only, resample):
    expected = slope_of(resample, 2, 3, 8, 7)
    library = determinism.replace_kernels("CPU")
    with torch.profiler.profile() as profile:
        found = slope_of(resample, 2, 3, 8, 7)
    del library
    assert "aten::eye" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_only_attention_runs_in_strict_mode(warn_only, monkeypatch):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x)

    expected, modes, set_mode = slope_of(attend, 1, 2, 8, 4), [], torch.set_deterministic_debug_mode
    library = determinism.replace_kernels("CPU")
    monkeypatch.setattr(
        torch, "set_deterministic_debug_mode", lambda mode: (modes.append(mode), set_mode(mode))
    )
    found = slope_of(attend, 1, 2, 8, 4)
    del library
    assert modes == ["error", 1]
    assert found.equal(expected)


@pytest.mark.parametrize("name", ATTENTION_BACKWARDS["CUDA"])
def test_torch_has_the_cuda_kernels_that_are_wrapped(name):
    if not torch.version.cuda:
        pytest.skip("this build of torch has no CUDA kernels")
    assert torch.library.get_kernel(f"aten::{name}", "CUDA")


def test_an_operation_with_no_deterministic_form_is_named_once(warn_only, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("onward"), "propagate", True)
    with warnings.catch_warnings():
        determinism.report_nondeterminism()
        for _ in range(3):
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
    assert caplog.text.count("put_ has no deterministic form") == 1
    assert "may not repeat or resume bit for bit" in caplog.text


@pytest.mark.parametrize(
    ("built_for", "card", "runs"),
    [
        (["sm_75", "sm_80", "sm_90"], (7, 0), False),
        (["sm_75", "sm_80", "sm_90"], (8, 9), True),
        (["sm_75", "sm_80", "sm_90"], (12, 0), False),
        (["sm_100", "sm_120", "compute_120"], (13, 0), True),
        (["gfx90a"], (9, 0), True),
    ],
)
def test_a_card_needs_kernels_of_its_own_generation(built_for, card, runs):
    assert has_kernels(built_for, *card) == runs
