import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from onward.engine.resume.position import draw
from onward.tasks.images.data.block_shuffle import BlockShuffle
from onward.tasks.images.model.shortcuts import data_obstacle
from tests.tasks.images.data.building import data_module, write_shards

COUNT, BLOCK, BATCH = 40_000, 100, 50
BLOCKS = np.arange(COUNT) // BLOCK
LAYOUTS = {
    "mixed": np.random.default_rng(0).integers(10, size=COUNT),
    "sorted": np.arange(COUNT) // 4000,
    "uneven": np.searchsorted([130, 700, 3000, 12_000], np.arange(COUNT)),
}


def order(labels, seed=0, epoch=0):
    return np.array(draw(BlockShuffle(RandomSampler(labels), BLOCKS, list(labels)), seed, epoch))


def unevenness(labels):
    """Chi-squared of the classes in windows of ten batches, which is about 1 in a full shuffle."""
    windows = torch.nn.functional.one_hot(torch.tensor(labels).view(-1, 10 * BATCH)).sum(1).numpy()
    expected = windows.mean(0)
    return ((windows - expected) ** 2 / expected).mean()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_few_blocks_are_read_at_a_time_and_the_classes_are_mixed(layout):
    drawn = order(labels := LAYOUTS[layout])
    assert sorted(drawn) == list(range(COUNT))
    open_blocks = [len(set(window)) for window in BLOCKS[drawn].reshape(-1, 200)]
    assert np.mean(open_blocks) < (12 if layout == "mixed" else 24)
    assert unevenness(labels[drawn]) < 1.5


def test_the_order_follows_from_the_seed_and_the_epoch():
    labels = LAYOUTS["sorted"]
    assert np.array_equal(order(labels), order(labels))
    for other in (order(labels, seed=1), order(labels, epoch=1)):
        assert np.mean(BLOCKS[other] == BLOCKS[order(labels)]) < 0.02


def test_a_balanced_draw_stays_balanced_throughout():
    labels = LAYOUTS["uneven"]
    sampler = WeightedRandomSampler(1 / np.bincount(labels)[labels], COUNT)
    drawn = labels[draw(BlockShuffle(sampler, BLOCKS, list(labels)), 0, 0)]
    assert min(np.bincount(part, minlength=5).min() for part in drawn.reshape(20, -1)) > 100


def test_shards_are_read_by_blocks_and_keep_the_feature_cache_and_the_fitted_head(root):
    data = data_module(write_shards(root))
    assert isinstance(data.train_dataloader().sampler, BlockShuffle)
    assert data_obstacle(data) is None
