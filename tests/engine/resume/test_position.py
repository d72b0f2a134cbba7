"""Which samples a rank gets next."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from onward.engine.errors import UserError
from onward.engine.hardware.world import World
from onward.engine.resume.loader import TrainingLoader
from onward.engine.resume.position import Position, micro_batch_size, share

TEN = list(range(10))


def batches(loader, seed=0, epoch=0, done=0):
    trainer = SimpleNamespace(seed=seed, current_epoch=epoch, world=World(), overfit_batches=0)
    trainer.split_batches, trainer.use_distributed_sampler = False, True
    trainer.training, trainer.lightning_module = True, SimpleNamespace(_current_fx_name=None)
    trainer.fit_loop = SimpleNamespace(_combined_loader=None)
    (wrapper := TrainingLoader(loader, trainer, Position(epoch, done))).draw_epoch()
    return [batch.tolist() for batch in wrapper]


def test_a_short_last_batch_stays_short_unless_it_is_dropped():
    assert batches(DataLoader(TEN, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert batches(DataLoader(TEN, 4, drop_last=True)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(UserError, match="drop_last"):
        batches(DataLoader(TEN[:3], 4, drop_last=True))


@pytest.mark.parametrize("count", [1, 5, 9])
def test_ranks_get_the_shares_of_a_distributed_sampler(count):
    for rank in range(3):
        stock = DistributedSampler(range(count), 3, rank, shuffle=False)
        assert share(list(range(count)), rank, 3) == list(stock)
        assert share(list(range(count)), rank, 3, done=3 * (count > 3)) == list(stock)[count > 3 :]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle": True},
        {"batch_size": 2, "shuffle": True, "generator": torch.Generator()},
        {"batch_size": 2, "sampler": WeightedRandomSampler([1.0] * 10, 10)},
        {"batch_size": 2, "sampler": DistributedSampler(TEN, num_replicas=1, rank=0)},
        {"batch_sampler": BatchSampler(RandomSampler(TEN, generator=torch.Generator()), 2, False)},
    ],
)
def test_any_sampler_is_a_function_of_seed_and_epoch(options):
    loader = DataLoader(TEN, **options)
    epoch = batches(loader, seed=0, epoch=1)
    assert len(epoch) == 5
    assert epoch != batches(loader, seed=0, epoch=2)
    assert epoch != batches(loader, seed=1, epoch=1)
    assert epoch[3:] == batches(loader, seed=0, epoch=1, done=6)


def test_another_batch_size_continues_at_the_same_sample():
    assert batches(DataLoader(TEN, 3), done=4) == [[4, 5, 6], [7, 8, 9]]


def test_an_indivisible_batch_is_refused_with_the_nearest_sizes():
    assert micro_batch_size(48, shares=6) == 8
    with pytest.raises(UserError, match=r"batch_size=40 or data\.batch_size=50"):
        micro_batch_size(48, shares=10)
