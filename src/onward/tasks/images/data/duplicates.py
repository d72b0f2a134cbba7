"""Finding pictures that look the same, without comparing every pair."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SIDE = 32
"""Of the grey thumbnails that are compared."""
MIN_SIDE = 24
"""Smaller pictures are too alike to judge."""
MIN_OUTLINE_LIKENESS = 0.9
DETAIL_LIKENESS_BY_RIVALS = ((1, 5), (0.65, 0.97))
ROUNDS = 24
NEIGHBOURS = 3
CHUNK = 1024
MEAN_DIFFERENCE, LARGEST_DIFFERENCE = 4, 48
"""Of 255. Resizing and recompressing stay within these; a second shot of one scene does not."""


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def look_alike(thumbnails: np.ndarray) -> list[list[int]]:
    """Groups of near duplicates: the same picture resized, recompressed or brightened.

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
    """Sorting by the signs of random projections puts similar pictures side by side: n log n."""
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
    return np.rint(detail * 512).clip(-127, 127).astype(np.int8)  # a kilobyte a picture


def _likeness(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    def cosines(some: np.ndarray) -> np.ndarray:
        return np.vecdot(*(_unit(details[side].astype(np.float32)) for side in some.T))

    return _in_chunks(cosines, pairs) if len(pairs) else np.zeros(0)


def _unit(values: np.ndarray) -> np.ndarray:
    """Rows of length 1. The floor shrinks those of blank pictures, so that they match nothing."""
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
