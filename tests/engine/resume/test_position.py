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
from onward.engine.resume.position import global_batches, micro_batch_size

TEN = list(range(10))


def test_the_last_batch_is_filled_from_the_start_of_the_epoch():
    assert global_batches(DataLoader(TEN, 4), 0, 0) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]


def test_drop_last_is_obeyed_unless_nothing_would_be_left():
    assert global_batches(DataLoader(TEN, 4, drop_last=True), 0, 0) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert global_batches(DataLoader(TEN[:3], 4, drop_last=True), 0, 0) == [[0, 1, 2, 0]]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle": True},
        {"batch_size": 2, "shuffle": True, "generator": torch.Generator()},
        {"batch_size": 2, "sampler": WeightedRandomSampler([1.0] * 10, 10)},
        {"batch_size": 2, "sampler": DistributedSampler(TEN, num_replicas=2, rank=1)},
        {"batch_sampler": BatchSampler(RandomSampler(TEN, generator=torch.Generator()), 2, False)},
    ],
)
def test_any_sampler_is_a_function_of_seed_and_epoch(options):
    loader = DataLoader(TEN, **options)
    epoch = global_batches(loader, seed=0, epoch=1)
    assert len(epoch) == 5
    assert epoch != global_batches(loader, seed=0, epoch=2)
    assert epoch != global_batches(loader, seed=1, epoch=1)
    assert epoch[3:] == global_batches(loader, seed=0, epoch=1, done=6)


def test_another_batch_size_continues_at_the_same_sample():
    assert global_batches(DataLoader(TEN, 3), 0, 0, done=4) == [[4, 5, 6], [7, 8, 9]]


def test_an_indivisible_batch_is_refused_with_the_nearest_sizes():
    assert [micro_batch_size(48, ranks, 1) for ranks in (1, 2, 3, 4, 6, 8)] == [
        48,
        24,
        16,
        12,
        8,
        6,
    ]
    with pytest.raises(UserError, match=r"batch_size=40 or data\.batch_size=50"):
        micro_batch_size(48, ranks=5, accumulation=2)
