"""Marking the near duplicates in a listing, so that a split keeps them on one side."""

from dataclasses import replace

import numpy as np

from onward.engine.console import track
from onward.tasks.images.data.cache import PictureCache
from onward.tasks.images.data.duplicates import MIN_SIDE, SIDE, is_same, look_alike, thumbnail
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.preprocessing import Preprocessing

MOST_TWINS = 6
"""A larger set of look-alikes shows a scene, as from a fixed camera, and not one image."""


def with_originals(listing: Listing, cache: PictureCache, *others: Listing) -> Listing:
    """`listing` has the digests from `cache`. An image's twins may also be in the `others`.

    The pictures are decoded again, at one fixed size: what counts as a copy must not depend on the
    model, or two models would be scored on different pictures.
    """
    if cache.reader.typical.short_side < MIN_SIDE:
        return listing
    distinct = sorted({p.digest: p for p in listing.pictures}.values(), key=lambda p: p.digest)
    found = _thumbnails(replace(listing, pictures=distinct), cache)
    for other in others:
        found |= {d: known for d, known in _thumbnails(other, cache).items() if d not in found}
    digests, (labels, thumbnails) = list(found), zip(*found.values(), strict=True)
    originals, twins = {}, {}
    for group in look_alike(np.stack(thumbnails)):
        for i in group:
            originals[digests[i]] = digests[group[0]]
            # With another label, a small difference is what the model is there to see.
            rivals = [j for j in group[:MOST_TWINS] if j != i and labels[j] == labels[i]]
            same = [digests[j] for j in rivals if is_same(thumbnails[i], thumbnails[j])]
            twins[digests[i]] = tuple(same) if len(group) <= MOST_TWINS else ()
    pictures = [
        p._replace(original=originals[p.digest], twins=twins[p.digest]) if p.digest in twins else p
        for p in listing.pictures
    ]
    return replace(listing, pictures=pictures)


def _thumbnails(listing: Listing, cache: PictureCache) -> dict[int, tuple[str, np.ndarray]]:
    """Each readable image's label and thumbnail, by its digest."""
    fit = cache.reader.preprocessing
    tiny = Preprocessing(SIDE, SIDE, "bilinear", (), (), "squash", fit.levels, fit.bands)
    reader = replace(cache.reader, store=listing.store, preprocessing=tiny)
    pixels = PictureCache(listing, reader, cache.limit)
    digests = track(pixels.index["digest"].tolist(), "Looking for duplicates")
    return {
        digest: (listing.pictures[slot].label, thumbnail(pixels[slot]))
        for slot, digest in enumerate(digests)
        if slot not in pixels.problems
    }
