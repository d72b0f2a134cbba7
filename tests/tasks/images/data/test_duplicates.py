import numpy as np

from onward.tasks.images.data.duplicates import look_alike, thumbnail
from tests.tasks.images.data.building import photo


def test_copies_are_found_among_thousands():
    originals = np.stack([thumbnail(np.asarray(photo(n))) for n in range(2000)])
    noise = np.random.default_rng(0).normal(0, 1, originals[:20].shape)
    copies = (originals[:20] * 0.9 + noise).clip(0, 255).astype(np.uint8)
    assert look_alike(np.concatenate([originals, copies])) == [[n, 2000 + n] for n in range(20)]
