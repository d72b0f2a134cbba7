"""Each rule of the pretend devices can fail, and lets through what a real device takes."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.pretend_gpu.device import Devices
from tests.pretend_gpu.machine import Card, Machine
from tests.pretend_gpu.tensors import Placement
from tests.runs import TABULAR

CUDA, TWO, MPS = map(Machine.named, ("cuda", "cuda:2", "mps"))


def ones(*shape, on="cuda"):
    return torch.ones(shape, device=on)


def normalized(layout):
    images = ones(2, 3, 4, 4, on="mps").contiguous(memory_format=layout)
    return nn.BatchNorm2d(3).to("mps")(images)


def in_a_process(method, target):
    process = multiprocessing.get_context(method).Process(target=target)
    process.start()
    process.join()
    assert process.exitcode == 0, "the process failed"


def mix():
    return ones(2) + ones(2, on="cpu")


def gradient():
    weight = ones(2).requires_grad_()
    weight.sum().backward()
    return weight.grad


SAME = "on the same device"
# The machine, the error, what raises it, and the nearest thing that a real device allows.
CASES = {
    "host and card": (CUDA, SAME, mix, lambda: ones(2) + ones(on="cpu")),
    "two cards": (
        *(TWO, SAME),
        lambda: ones(2) + ones(2, on="cuda:1"),
        lambda: ones(2).copy_(ones(2, on="cuda:1")),
    ),
    "a layer left behind": (
        *(CUDA, SAME),
        lambda: nn.Linear(2, 2)(ones(2)),
        lambda: nn.Linear(2, 2).cuda()(ones(2)),
    ),
    "adding to a host number": (
        *(CUDA, SAME),
        lambda: ones(on="cpu").add_(ones()),
        lambda: ones().add_(ones(on="cpu")),
    ),
    "stacking numbers": (
        *(CUDA, SAME),
        lambda: torch.stack([ones(), ones(on="cpu")]),
        lambda: torch.cat([ones(1), ones(0, on="cpu")]),
    ),
    "a gradient": (CUDA, "NumPy", lambda: gradient().numpy(), lambda: gradient().cpu().numpy()),
    "indices": (
        *(CUDA, "cannot index cpu"),
        lambda: ones(2, on="cpu")[ones(1).long()],
        lambda: ones(2)[ones(1, on="cpu").long()],
    ),
    "a view as an array": (
        *(CUDA, "NumPy"),
        lambda: np.asarray(ones(2, 2).T[0]),
        lambda: ones(2).numpy(force=True),
    ),
    "a host generator": (
        *(CUDA, "generator of the CPU"),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        lambda: torch.rand(2, generator=torch.Generator()).cuda(),
    ),
    "pinning": (
        *(CUDA, "pinned"),
        lambda: ones(2).pin_memory(),
        lambda: ones(2, on="cpu").pin_memory(),
    ),
    "a missing card": (TWO, "ordinal", lambda: ones(on="cuda:2"), lambda: ones(on="cuda:1")),
    "a taken card": (
        *(Machine("cuda", (Card(is_taken=True), Card())), "out of memory"),
        lambda: ones(on="cpu").cuda(),
        lambda: ones(on="cpu").cuda(1),
    ),
    "float64": (
        *(MPS, "float64"),
        lambda: ones(2, on="mps").double(),
        lambda: ones(2, on="mps").cpu().double(),
    ),
    "pooling": (
        *(MPS, "divide"),
        lambda: functional.adaptive_avg_pool2d(ones(1, 1, 6, 6, on="mps"), 4),
        lambda: functional.adaptive_avg_pool2d(ones(1, 1, 6, 6, on="mps"), 3),
    ),
    "channels last": (
        *(MPS, "BatchNorm"),
        lambda: normalized(torch.channels_last),
        lambda: normalized(torch.contiguous_format),
    ),
    "a hurried copy": (
        *(MPS, "non-blocking"),
        lambda: ones(2, on="cpu").to("mps", non_blocking=True),
        lambda: ones(2, on="cpu").to("mps"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_refuses_only_what_a_real_device_would(case, tmp_path, monkeypatch):
    machine, error, forbidden, allowed = CASES[case]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Placement(Devices(machine, noted := tmp_path / "violations")):
        allowed()
        assert not noted.exists()
        with pytest.raises((RuntimeError, TypeError), match=error):
            forbidden()
    assert error in noted.read_text()


def wait_in_a_thread():
    torch.cuda.set_sync_debug_mode("error")
    with ThreadPoolExecutor() as pool:
        pool.submit(ones(2).sum().item).result()


def test_every_thread_can_be_kept_from_waiting_for_a_card():
    with pytest.raises(RuntimeError, match="item is a synchronizing"):
        CUDA.call(wait_in_a_thread)


def start_after_asking(method, target):
    assert torch.cuda.is_available()
    with suppress(AssertionError):
        in_a_process(method, target)


def test_a_card_can_be_used_after_a_spawn_but_not_after_a_fork():
    with pytest.raises(AssertionError, match="forked process"):
        CUDA.call(start_after_asking, "fork", ones)
    CUDA.call(in_a_process, "spawn", ones)
    with pytest.raises(AssertionError, match=SAME):
        CUDA.call(start_after_asking, "spawn", mix)


def wrap_for_the_other_card():
    nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda(0), device_ids=[1])


def test_ddp_wants_the_weights_on_its_own_card():
    with pytest.raises(ValueError, match="DDP for the cards"):
        TWO.call(wrap_for_the_other_card)


def draws_after(*seeders):
    draws = []
    for seed in seeders:
        seed(0)
        draws.append(functional.dropout(ones(64)).tolist())
    return draws


def draws():
    return draws_after(*[torch.default_generator.manual_seed] * 2, *[torch.cuda.manual_seed] * 2)


def test_a_card_has_a_generator_of_its_own():
    host, host_again, card, card_again = CUDA.call(draws)
    assert host != host_again and card == card_again


def seen(visible):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return list(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))


def test_each_card_has_its_own_capability_and_can_be_hidden():
    machine = Machine("cuda", (Card(capability=(7, 5)), Card(capability=(9, 0))))
    assert machine.call(seen, "0,1") == [(7, 5), (9, 0)]
    assert machine.call(seen, "1") == [(9, 0)]


class HidesAFault:
    def __init__(self):
        with suppress(RuntimeError):
            mix()
        os._exit(0)


def test_a_command_that_hides_a_violation_fails_its_test(onward):
    hider = "+callbacks.hider._target_=tests.pretend_gpu.test_rules.HidesAFault"
    with pytest.raises(AssertionError, match=f"(?s)rule was broken.*{SAME}"):
        onward(*TABULAR, hider, on="cuda")
