"""Finding near duplicates without comparing every pair, so that a split keeps them together."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from onward.engine.console import track
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.preprocessing import Preprocessing

SIDE = 32
"""Of the grey thumbnails that are compared."""
THUMBNAILS = Preprocessing(SIDE, SIDE, "bilinear", (), ())
MIN_SIDE = 24
"""Smaller images are too alike to judge."""
MIN_OUTLINE_LIKENESS = 0.9
DETAIL_LIKENESS_BY_RIVALS = ((1, 5), (0.65, 0.97))
ROUNDS = 24
NEIGHBOURS = 3
CHUNK = 1024
MEAN_DIFFERENCE, LARGEST_DIFFERENCE = 4, 48
"""Of 255. Resizing and recompressing stay within these; a second shot of one scene does not."""
MOST_TWINS = 6
"""A larger set of look-alikes shows a scene, as from a fixed camera, and not one image."""


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def look_alike(thumbnails: np.ndarray) -> list[list[int]]:
    """Groups of near duplicates: the same image resized, recompressed or brightened.

    Two skies or two shirts may share an outline; only copies share their fine detail too.
    """
    if len(thumbnails) < 2:
        return []
    pairs = _similar_outlines(_in_chunks(_outlines, thumbnails))
    likeness = _likeness(_in_chunks(_details, thumbnails), pairs)
    # Many similar outlines suggest a common pose, as in a catalogue, so the threshold rises.
    rivals = np.bincount(pairs.ravel())[pairs].max(axis=1, initial=0)
    copies = pairs[likeness > np.interp(rivals, *DETAIL_LIKENESS_BY_RIVALS)]
    return _groups(copies, len(thumbnails))


def is_same(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two thumbnails that look alike are of one image."""
    difference = np.abs(one.astype(np.int16) - other)
    return bool(difference.mean() <= MEAN_DIFFERENCE and difference.max() <= LARGEST_DIFFERENCE)


def _similar_outlines(outlines: np.ndarray) -> np.ndarray:
    """Sorting by the signs of random projections puts similar images side by side: n log n."""
    generator, found = np.random.default_rng(0), []
    for _ in range(ROUNDS):
        directions = generator.standard_normal((outlines.shape[1], 64), dtype=np.float32)
        codes = np.packbits(outlines @ directions > 0, axis=1).view(">u8")[:, 0]
        order = np.argsort(codes, kind="stable")
        ordered = outlines[order]
        for gap in range(1, NEIGHBOURS + 1):
            close = np.vecdot(ordered[:-gap], ordered[gap:]) > MIN_OUTLINE_LIKENESS
            first, second = np.sort([order[:-gap][close], order[gap:][close]], axis=0)
            found.append(first * len(outlines) + second)
    return np.stack(np.divmod(np.unique(np.concatenate(found)), len(outlines)), axis=1)


def _outlines(thumbnails: np.ndarray) -> np.ndarray:
    """The lowest frequencies, evened out so that a common gradient does not drown the rest."""
    low = dctn(thumbnails.astype(np.float32), axes=(1, 2), norm="ortho")[:, :8, :8]
    return _unit(low * np.hypot(*np.indices((8, 8), dtype=np.float32)))


def _details(thumbnails: np.ndarray) -> np.ndarray:
    detail = _unit(np.diff(np.diff(thumbnails.astype(np.float32), axis=1), axis=2))
    return np.rint(detail * 512).clip(-127, 127).astype(np.int8)  # a kilobyte an image


def _likeness(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    def cosines(some: np.ndarray) -> np.ndarray:
        return np.vecdot(*(_unit(details[side].astype(np.float32)) for side in some.T))

    return _in_chunks(cosines, pairs) if len(pairs) else np.zeros(0)


def _unit(values: np.ndarray) -> np.ndarray:
    """Rows of length 1. The floor shrinks those of blank images, so that they match nothing."""
    rows = values.reshape(len(values), -1)
    return rows / np.sqrt(np.vecdot(rows, rows) + 16)[:, None]


def _groups(pairs: np.ndarray, count: int) -> list[list[int]]:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, component = connected_components(links, directed=False)
    groups: dict[int, list[int]] = {}
    for member in np.unique(pairs).tolist():
        groups.setdefault(component[member], []).append(member)
    return list(groups.values())


def _in_chunks(work: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([work(rows[at : at + CHUNK]) for at in range(0, len(rows), CHUNK)])


def with_originals(listing: Listing, cache: ImageCache, *others: Listing) -> Listing:
    """`listing` has the digests from `cache`. An image's twins may also be in the `others`.

    The images are decoded again, at one fixed size: what counts as a copy must not depend on the
    model, or two models would be scored on different images.
    """
    if cache.reader.typical.short_side < MIN_SIDE:
        return listing
    distinct = sorted({p.digest: p for p in listing.images}.values(), key=lambda p: p.digest)
    found = _thumbnails(replace(listing, images=distinct), cache)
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
    images = [
        p._replace(original=originals[p.digest], twins=twins[p.digest]) if p.digest in twins else p
        for p in listing.images
    ]
    return replace(listing, images=images)


def _thumbnails(listing: Listing, cache: ImageCache) -> dict[int, tuple[str, np.ndarray]]:
    """Each readable image's label and thumbnail, by its digest."""
    fit = cache.reader.preprocessing
    tiny = THUMBNAILS.with_options("squash", fit.levels, fit.bands)
    reader = replace(cache.reader, store=listing.store, preprocessing=tiny)
    pixels = ImageCache(listing, reader, cache.limit)
    digests = track(pixels.index["digest"].tolist(), "Looking for duplicates", unit="images")
    return {
        digest: (listing.images[slot].label, thumbnail(pixels[slot]))
        for slot, digest in enumerate(digests)
        if slot not in pixels.problems
    }
