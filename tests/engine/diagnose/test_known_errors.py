"""Every error here is really caused; none is fed in as text."""

import io
import multiprocessing
import pickle
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.transforms.functional import normalize

import onward as package
from onward.engine.diagnose.known_errors import explaining, whereabouts
from onward.engine.errors import OnwardError, UserError
from tests.engine.diagnose.faulty import task


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status", "told", "original"),
    [
        (task(data="empty"), 2, "data set is empty", "num_samples"),
        (task(data="to_tensor"), 2, "Remove ToTensor", "pic should be"),
        ([*task(data="size"), "data.num_workers=1"], 2, "unequal sizes", "collate"),
        (task(data="grey"), 2, "takes 3 channel(s) and was given 1", "conv2d"),
        (task(data="target"), 2, "target 3 is out of range", "IndexError"),
        (task(data="double"), 2, "different dtypes", "RuntimeError"),
        (task(model="device"), 2, "different devices", "RuntimeError"),
        (task(model="keys"), 2, "begin with `module.`", "Missing key(s)"),
        (task(model="lost_class"), 2, "`OldNet`", "AttributeError"),
        (task(model="wrapper"), 1, "hides its attribute `in_features`", "AttributeError"),
        ([*task(data="killed"), "data.num_workers=1"], 1, "data.num_workers=0", "dataloader.py"),
        (task(model="memory"), 1, "accumulate_grad_batches", "RuntimeError"),
        (task(model="in_place"), 1, "changed in place", "inplace operation"),
        (task(model="frozen"), 2, "No optimizer holds a trainable parameter", "preflight"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_training_explains_and_keeps_the_traceback(onward, words, status, told, original):
    output = onward("train", *words, "run_dir=run", status=status).output
    assert told in output
    assert "Fix: " in output
    assert "Traceback" not in output
    log = (onward.cwd / "run/run.log").read_text()
    assert original in log.partition("Traceback")[2]


def test_an_explanation_points_at_the_users_own_line(onward):
    assert "faulty.py:" in onward("train", *task(data="grey"), status=2).output


def test_a_worker_that_dies_while_it_hands_a_batch_over_is_named():
    context = multiprocessing.get_context("fork")
    batches = context.SimpleQueue()
    (worker := context.Process(target=lambda: batches.put(torch.ones(1)))).start()
    worker.join()
    with pytest.raises(OnwardError, match="loader worker was killed"), explaining():
        batches.get()


def test_an_unknown_error_keeps_its_traceback(onward):
    output = onward("train", *task(data="missing"), status=1).output
    assert "no such square" in output.partition("Traceback")[2]


def test_eval_explains_too(onward):
    onward("train", *task(epochs=1))
    targets = [word for word in task() if "_target_" in word]
    assert "different devices" in onward("eval", *targets, "+model.fault=device", status=2).output


@pytest.mark.slow
def test_the_traceback_of_another_rank_reaches_the_log(onward):
    words = [*task(model="second_rank"), "trainer.devices=2", "run_dir=run"]
    output = onward("train", *words, status=1).output
    assert output.count("changed in place") == 1
    log = (onward.cwd / "run/run.log").read_text()
    assert "inplace operation" in log.partition("The traceback of rank 1")[2]


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def load_from_a_gpu():
    """A file says where each storage was by a string, so one for a GPU can be written anywhere."""
    with (
        zipfile.ZipFile(saved(torch.ones(2))) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w") as out,
    ):
        for name in old.namelist():
            out.writestr(name, old.read(name).replace(b"\x03\0\0\0cpu", b"\x07\0\0\0cuda:99"))
    torch.load(io.BytesIO(new.getvalue()))


def load_a_lost_class(weights_only):
    module = sys.modules["old_code"] = types.ModuleType("old_code")
    module.Net = type("Net", (), {"__module__": "old_code"})
    file = saved(module.Net())
    del sys.modules["old_code"]
    torch.load(file, weights_only=weights_only)


@pytest.mark.parametrize(
    ("cause", "told"),
    [
        (load_from_a_gpu, 'map_location="cpu"'),
        (lambda: load_a_lost_class(weights_only=False), "`old_code`"),
        (lambda: load_a_lost_class(weights_only=True), "`old_code.Net`"),
        (lambda: nn.Linear(2, 3).load_state_dict(nn.Linear(2, 4).state_dict()), "size mismatch"),
        (lambda: nn.Linear(2, 3)(torch.ones(1, 5)), "takes 2 features and was given 5"),
        (lambda: nn.Linear(2, 3)(torch.ones(1, 2).double()), "dtypes"),
        (lambda: nn.Conv2d(1, 1, 1, bias=False)(torch.ones(1, 1, 1).byte()), "dtypes"),
        (lambda: functional.cross_entropy(torch.ones(1, 2), torch.ones(1)), "int64"),
        (lambda: functional.one_hot(torch.tensor([4]), 3), "out of range"),
        (lambda: normalize(torch.ones(4, 2, 2), [0] * 3, [1] * 3), "4 channel(s)"),
        (lambda: list(DataLoader([[1], [1, 2]], 2)), "unequal sizes"),
        (lambda: list(DataLoader([None], 1)), "NoneType"),
        (lambda: bytearray(2**60), "Out of memory"),
    ],
)
def test_other_forms_of_the_known_errors(cause, told):
    with pytest.raises(OnwardError) as caught, explaining():
        cause()
    assert told in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "cause",
    [
        lambda: torch.stack([torch.ones(1), torch.ones(2)]),
        lambda: torch.ones(4) + torch.ones(3),
        lambda: __import__("no_such_module"),
        lambda: nn.Linear(1, 1).size,
    ],
)
def test_a_look_alike_is_not_misexplained(cause):
    with pytest.raises((RuntimeError, ImportError, AttributeError)), explaining():
        cause()


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"max_epochs": -5}, "`max_epochs` must be"),
        ({"accelerator": "abacus"}, "abacus"),
        ({"gradient_clip_val": "high"}, "`gradient_clip_val` should be"),
        ({"max_epoch": 1}, "max_epoch"),
    ],
)
def test_the_trainer_refuses_its_settings(settings, told):
    with pytest.raises(UserError) as caught, explaining():
        Trainer(**settings)
    assert caught.value.cause.startswith("The Trainer refuses its settings: ")
    assert told in caught.value.cause and caught.value.fix == "Correct that trainer.* setting."


def test_an_error_in_fit_is_not_blamed_on_the_trainers_settings():
    with pytest.raises(TypeError), explaining():
        Trainer(logger=False).fit("no module")


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("onward/program.py", False),
        ("onward/task.py", False),
        ("train.py", False),
        ("onward/tasks/own/model.py", True),
        ("elsewhere/onward/engine/x.py", True),
    ],
)
def test_only_a_task_or_the_users_code_is_named(file, named):
    path = Path(package.__file__).parents[1] / file
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile("1 / 0", path, "exec"))
    assert (str(path) if named else __file__) in whereabouts(caught.value)
