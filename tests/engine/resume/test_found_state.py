"""State that no `state_dict` holds comes back after a stop, or is named."""

import array
import collections
import copy
import dataclasses
import enum
import itertools
import math
import random
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, scalar_dtypes
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from onward.engine.attributes import is_open
from onward.engine.checkpoint.encoding import Decoder, Encoder
from onward.engine.checkpoint.snapshot import Snapshots, tensors_in
from tests.runs import assert_same_runs, load
from tests.script import Crash, Net, fit_with_crashes, table, trainer

pytestmark = pytest.mark.filterwarnings("ignore")
CRASHES = [(0, 2), (1, 0), (1, 3), (2, 1)]


class Habit(Net):
    """`scale` reads and changes the state, and the loss depends on it."""

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.scale(batch[0])

    def scale(self, x):
        return 1.0


class Counts(Habit):
    seen = 0

    def on_train_epoch_start(self):
        self.seen += 10
        self.is_first = True

    def scale(self, x):
        was_first, self.is_first, self.seen = self.is_first, False, self.seen + 1
        return 1 / self.seen + was_first


class PutsAFlagBack(Habit):
    def __init__(self, crash_at=None):
        super().__init__(crash_at)
        self.is_first = False

    on_train_epoch_start, scale, seen = Counts.on_train_epoch_start, Counts.scale, 0


class Queues(Habit):
    def __init__(self, crash_at=None):
        super().__init__(crash_at)
        self.register_buffer("queue", torch.zeros(12, 4), persistent=False)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.first = self.latest = torch.ones(4)
        self.recent, self.counts = collections.deque(maxlen=3), np.zeros(2, int)

    def scale(self, x):
        self.queue, self.latest = torch.cat([x, self.queue])[:12], x[0]
        self.mean.data.lerp_(x.mean(0), 0.5)
        self.recent.append(x.numpy().sum())
        self.counts[int(x[0, 0] > 0)] += 1
        parts = (
            self.queue.sum(),
            self.mean.sum(),
            self.first.sum(),
            sum(self.recent),
            self.counts[0],
        )
        return 2 + math.sin(sum(map(float, parts)))


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


@dataclasses.dataclass
class Result:
    step: int
    phase: Phase


Pair = collections.namedtuple("Pair", "left right")


class HasHelpers(Habit):
    def __init__(self, crash_at=None):
        super().__init__(crash_at)
        self.meters, self.history, self.late = collections.defaultdict(Meter), [], None
        self.pool = [SimpleNamespace(uses=0), SimpleNamespace(uses=0)]
        self.rngs = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)

    def scale(self, x):
        self.meters[Pair(self.current_epoch, "x")].total += x.sum().item()
        self.history.append(Result(self.global_step, Phase(1 + self.current_epoch % 2)))
        self.pool.reverse()
        self.pool[0].uses += self.global_step
        self.late = self.late or {"rng": np.random.RandomState(1), "seen": set()}
        self.late["seen"].add(int(self.late["rng"].randint(99)))
        python, numpy, tensors = self.rngs
        parts = [python.gauss(), numpy.normal(), torch.rand((), generator=tensors).item()]
        parts += [meter.total * key.left for key, meter in self.meters.items()]
        parts += [one.step * one.phase.value for one in self.history]
        return 2 + math.sin(sum([*parts, self.pool[1].uses, *self.late["seen"]]))


class ReadsItInHooks(Habit):
    def on_train_start(self):
        self.first_norm = self.net[1].weight.norm().item()

    def on_train_epoch_start(self):
        mean = self.features.mean().item() if self.current_epoch else 0.0
        self.shift = lambda: mean

    def scale(self, x):
        self.features = getattr(self, "features", x) if self.global_step % 5 < 4 else x
        return self.first_norm + self.shift() ** 2


class Averages(L.Callback):
    """No `state_dict`. It keeps views of the weights, a copy of the model, and an optimizer."""

    probe = None

    def on_train_start(self, trainer, module):
        self.views = list(module.state_dict().values())
        self.shadow = {id(p): p.detach().clone() for p in module.parameters()}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if self.probe is None:
            self.probe = copy.deepcopy(module.net[0]).append(nn.BatchNorm1d(8))
            self.optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)
        self.optimizer.zero_grad()
        (loss := self.probe(batch[0]).sin().mean()).backward()
        self.optimizer.step()
        for view, parameter in zip(self.views, module.parameters(), strict=True):
            view.lerp_(self.shadow[id(parameter)].lerp_(view, 0.5), 0.1)
        self.views[0] += 0.01 * (loss.item() + self.probe[-1].running_mean.sum())


class PrunesByHand(Habit):
    def on_train_epoch_end(self):
        prune.l1_unstructured(self.net[0][0], "weight", 0.2)


class Jitter:
    def __init__(self, seed):
        self.rng, self.size = np.random.default_rng(seed), 1.0

    def __call__(self, x):
        return x + self.size * self.rng.normal()


def shaken(x, rng):
    return x + rng.random()


class Augmented(Dataset):
    def __init__(self):
        rng, self.rows = np.random.RandomState(0), table(35)
        self.steps = [Jitter(0), partial(shaken, rng=random.Random(0)), lambda x: x * rng.rand()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        for step in self.steps:
            x = step(x)
        return x, y


class ChangesItsData(Habit):
    workers = 0

    def train_dataloader(self):
        sampler = WeightedRandomSampler(torch.ones(35), 35)
        return DataLoader(Augmented(), 8, sampler=sampler, num_workers=self.workers)

    def scale(self, x):
        self.trainer.train_dataloader.sampler.weights[self.global_step] += 9
        return 1.0

    def on_train_epoch_end(self):
        self.trainer.train_dataloader.dataset.steps[0].size /= 2


class WithWorkers(ChangesItsData):
    workers = 1


class Curriculum(Habit):
    loads = 0

    def train_dataloader(self):
        self.loads += 1
        return DataLoader(table(33 + self.loads + getattr(self, "bonus", 0)), 8, shuffle=True)

    def scale(self, x):
        self.bonus = self.global_step % 3
        return 1.0


class ReadsItsLoader(Habit):
    def on_train_start(self):
        self.example = next(iter(self.trainer.train_dataloader))[0]

    def on_train_epoch_end(self):
        inputs = torch.cat([x for x, _ in self.trainer.train_dataloader])
        assert len(inputs) == 35
        self.net[1].bias.data += inputs[0, 0]


class Deletes(Habit):
    def __init__(self, crash_at=None):
        super().__init__(crash_at)
        self.is_first, self.teacher = True, []

    def scale(self, x):
        if vars(self).pop("is_first", False):
            self.teacher.append(copy.deepcopy(Net()))
            return 2.0
        return self.teacher[0](x.to(self.teacher[0].device)).abs().mean().item()


class WarmUp(torch.optim.lr_scheduler.LRScheduler):
    """Its `state_dict` holds an array and another scheduler."""

    def __init__(self, optimizer):
        self.table = np.linspace(0.01, 0.05, 4)
        self.then = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < len(self.table):
            return [self.table[self.last_epoch].item()]
        self.then.step()
        return self.then.get_last_lr()


class SavesObjects(Habit):
    recent = ()

    def scale(self, x):
        self.recent = collections.deque([*self.recent, x.numpy().mean()], 3)
        return 2 + float(sum(self.recent))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [{"scheduler": WarmUp(optimizer), "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["recent"] = self.recent

    def on_load_checkpoint(self, checkpoint):
        self.recent = checkpoint.pop("recent")
        assert self.recent.maxlen == 3


def pruning(**options):
    return lambda: {"callbacks": [ModelPruning("l1_unstructured", amount=0.2, **options)]}


HABITS = {
    "counters": (Counts, dict),
    "a flag that is put back": (PutsAFlagBack, dict),
    "buffers, tensors and arrays": (Queues, dict),
    "helper objects and generators": (HasHelpers, dict),
    "what the opening hooks read": (ReadsItInHooks, dict),
    "hooks that read the loader": (ReadsItsLoader, dict),
    "a deleted flag and a late module": (Deletes, dict),
    "objects within state_dicts": (SavesObjects, dict),
    "a callback": (Habit, lambda: {"callbacks": [Averages()]}),
    "ModelPruning": (Habit, pruning()),
    "ModelPruning that keeps its masks": (Habit, pruning(make_pruning_permanent=False)),
    "pruning by hand": (PrunesByHand, dict),
    "transforms and a sampler": (ChangesItsData, dict),
    "transforms in workers": (WithWorkers, dict),
    "reloaded loaders": (Curriculum, lambda: {"reload_dataloaders_every_n_epochs": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "make"), HABITS.values(), ids=HABITS)
def test_it_comes_back_and_nothing_is_named(tmp_path, capsys, model, make):
    fit_with_crashes(tmp_path / "whole", [], make, model)
    fit_with_crashes(tmp_path / "run", CRASHES, make, model)
    fit_with_crashes(tmp_path / "run", [], make, model)  # nothing is left to train
    assert_same_runs(tmp_path / "whole", tmp_path / "run")
    assert "Warning" not in capsys.readouterr().err


def test_what_cannot_be_saved_is_named_once_by_its_path(tmp_path, capsys):
    class Hides(Habit):
        def __init__(self):
            super().__init__()
            self.helper = SimpleNamespace(signs=itertools.cycle([1, 2]), act=torch.tanh)
            self.scores, self.constant = array.array("i"), array.array("i")

        def scale(self, x):
            self.helper.act = torch.sin
            self.scores.append(1)
            self.net[1].bias.register_hook(torch.neg)
            self.lock, self.where = threading.Lock(), x.device
            return next(self.helper.signs)

    trainer(tmp_path).fit(Hides())
    (said,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert said.count("module.") == 4
    names = "helper.signs", "helper.act", "scores", "net.1.bias"
    assert all(f"module.{name} (" in said for name in names)


def test_data_and_secrets_stay_out_of_the_checkpoint(tmp_path, capsys):
    class Cached(TensorDataset):
        def __getitem__(self, index):
            return self.cache.setdefault(index, super().__getitem__(index))

    class Data(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.rows, self.batches = Cached(torch.rand(500, 4), torch.rand(500, 1)), 0
            self.rows.cache = {}

        def train_dataloader(self):
            return DataLoader(self.rows, 250)

        def val_dataloader(self):
            self.held_out, self.x, self.api_key = table(9), torch.rand(9, 4), "a-made-up-Secret"
            return DataLoader(self.held_out, 9)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.batches += 1
            return batch

    trainer(tmp_path, num_sanity_val_steps=0).fit(Net(), Data())
    (found,) = load(tmp_path)["onward"]["found"]
    assert found["now"]["datamodule", "batches"] == 9
    assert not list(tensors_in(found)) and "made-up" not in repr(found)
    (said,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert "hold datamodule.rows.cache (a data set)." in said


def test_what_a_launch_sets_up_follows_that_launch(tmp_path):
    class SetsUp(Net):
        folder, factor = "first", 1

        def on_train_start(self):
            self.total, self.began = self.trainer.estimated_stepping_batches, time.time()
            self.logs, self.ends = Path(self.folder), self.current_epoch

    for epochs, folder in ((2, "first"), (3, "second"), (4, "third")):
        model, before = SetsUp(crash_at=(epochs - 1, 2)), time.time()
        model.folder, model.factor = folder, epochs
        with pytest.raises(Crash):
            trainer(tmp_path, max_epochs=epochs).fit(model, ckpt_path="last")
        assert (model.total, model.logs.name, model.factor) == (5 * epochs, folder, epochs)
        assert model.began >= before


def test_a_tensor_that_an_unseeded_script_makes_differently_is_named(tmp_path, capsys):
    class Projects(Net):
        def __init__(self, crash_at=None):
            super().__init__(crash_at)
            self.projection, self.table = np.random.default_rng().random(3), torch.ones(3)

    fit_with_crashes(tmp_path, [(1, 1)], model=Projects)
    assert "has made module.projection with other numbers" in capsys.readouterr().err


def test_a_clones_own_task_is_looked_into():
    assert is_open(type("Helper", (), {"__module__": "onward.tasks.mine.model"}))
    assert not is_open(Encoder)


def test_a_tensor_that_is_saved_anyway_is_written_once(tmp_path):
    class Declares(L.Callback):
        average = torch.zeros(100_000)

        def on_train_batch_end(self, *_):
            self.average = self.average + 1

        def state_dict(self):
            return {"average": self.average}

    trainer(tmp_path, max_epochs=1, callbacks=[Declares()]).fit(Net())
    assert 400_000 < (tmp_path / "checkpoints/last.ckpt").stat().st_size < 500_000


KEYS = st.integers() | st.text("abc<>", max_size=6) | st.tuples(st.booleans(), st.none())
LEAVES = (
    KEYS | st.floats() | arrays(scalar_dtypes(), (2, 3)) | st.builds(np.float32, st.integers(0, 9))
)
VALUES = st.recursive(
    LEAVES | st.sets(st.integers(), max_size=1),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(collections.OrderedDict, a=inner)
        | st.builds(SimpleNamespace, a=inner)
    ),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
def test_any_value_survives_a_checkpoint(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "value.pt"
    torch.save(Snapshots().take({"": Encoder({}).part(value, "x.y", False, 1e9, False)}), file)
    holder = SimpleNamespace()
    Decoder({}, torch.device("cpu")).set_part(holder, "y", torch.load(file)[""], "x")
    assert repr(holder.y) == repr(value)
