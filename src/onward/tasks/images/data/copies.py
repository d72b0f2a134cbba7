"""Marking the near duplicates in a listing, so that a split keeps them on one side."""

from dataclasses import replace

import numpy as np

from onward.engine.console import track
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.duplicates import MIN_SIDE, SIDE, look_alike, thumbnail
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.preprocessing import Preprocessing


def with_originals(listing: Listing, cache: PictureCache) -> Listing:
    """`listing` has the digests from `cache`.

    The pictures are decoded again, at one fixed size: what counts as a copy must not depend on the
    model, or two models would be scored on different pictures.
    """
    reader, fit = cache.reader, cache.reader.preprocessing
    distinct = sorted({p.digest: p for p in listing.pictures}.values(), key=lambda p: p.digest)
    if reader.typical.short_side < MIN_SIDE:
        return listing
    tiny = Preprocessing(SIDE, SIDE, "bilinear", (), (), "squash", fit.levels, fit.bands)
    reader = replace(reader, preprocessing=tiny)
    pixels = PictureCache(replace(listing, pictures=distinct), reader, cache.limit)
    slots = track(range(len(distinct)), "Looking for duplicates")
    groups = look_alike(np.stack([thumbnail(pixels[slot]) for slot in slots]))
    originals = {distinct[i].digest: distinct[group[0]].digest for group in groups for i in group}
    pictures = [p._replace(original=originals.get(p.digest, 0)) for p in listing.pictures]
    return replace(listing, pictures=pictures)
