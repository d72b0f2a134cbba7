"""Which traces are refused. Zeros trace each `forward`, and it is then given large values."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from onward.engine.errors import UserError
from onward.inference.example_inputs import Example
from onward.inference.exporting import write_model
from onward.inference.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x) * self.gain.item()


def exported(function, folder):
    write_model("torchscript", Calls(function), Example.of(torch.zeros(2, 4)), folder / "model")
    return FORMATS["torchscript"].read_program(folder / "model", torch.device("cpu"))


def scaled(x):
    return x / 255 if x.max() > 1 else x


def through_a_view(x):
    (room := torch.zeros(3))[:1].copy_(x.max())
    return x / 255 if room.sum() > 1 else x


def in_a_loop(x):
    while x.max() > 1:
        x = x / 2
    return x


READING = {
    "item": lambda x: x / max(1, x.max().item()),
    "float": lambda x: x / max(1, float(x.max())),
    "tolist": lambda x: x * max(x[0].tolist()),
    "numpy": lambda x: x * x.numpy().max(),
    "asarray": lambda x: x * np.asarray(x).max(),
    "index": lambda x: x * [1, 2, 3, 4][x[0].argmax()],
    "equal": lambda x: x + torch.equal(x, x.abs()),
    "list": lambda x: x * torch.tensor([x.max()]),
    "draw": lambda x: x + 1 if torch.rand(()) > 0.5 else x,
    "length": lambda x: x * len(x[x > 1]),
    "count": lambda x: x / 255 if (x > 1).nonzero().numel() else x,
    "slice": lambda x: x * len(x[0, : x[0].argmax()]),
    "for": lambda x: sum(x[x > 1], x),
    "after a script": lambda x: x + 1 if torch.jit.script(scaled)(x).max() > 0.5 else x,
    "view": through_a_view,
    "while": in_a_loop,
}


@pytest.mark.parametrize("function", READING.values(), ids=READING)
def test_reading_a_value_is_refused_with_the_line(function, tmp_path):
    with pytest.raises(UserError, match="reads a value that changes with the input") as refusal:
        exported(function, tmp_path)
    lines = map(str.strip, inspect.getsource(function).splitlines())
    assert __file__ in refusal.value.cause and refusal.value.cause.endswith(tuple(lines))


def checked(x):
    assert x.isfinite().all()
    if x.min() < 0:
        raise ValueError
    return x


@pytest.mark.slow
def test_pt2_cannot_skip_a_check_and_names_it(tmp_path):
    with pytest.raises(UserError, match=r"in checked: assert x\.isfinite"):
        write_model("pt2", Calls(checked), Example.of(torch.zeros(2, 4)), tmp_path / "model")


def masked(x):
    x = x.clone()
    x[x > 1] /= 255
    return x if x.shape[1] == 4 and len(x) else -x


SOUND = {
    "where": lambda x: torch.where(x.max() > 1, x / 255, x),
    "script": lambda x: torch.jit.script(scaled)(x),
    "shape": lambda x: x * int(x.relu().size(1) ** 0.5),
    "like": lambda x: x if torch.ones_like(x).to(x).all() else -x,
    "slice": lambda x: x[:, : x[0].argmax() + 1].sum(1),
    "distribution": lambda x: torch.distributions.Normal(x, x + 1).log_prob(2 * x),
    "checks": checked,
    "mask": masked,
}


@pytest.mark.parametrize("function", SOUND.values(), ids=SOUND)
def test_shapes_weights_and_checks_may_be_read(function, tmp_path):
    x = 20 * torch.arange(12.0).view(3, 4)
    assert_close(exported(function, tmp_path)(x), function(x))
