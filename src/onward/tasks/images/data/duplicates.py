"""Finding pictures that look the same, without comparing every pair."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SIDE = 32
"""Of the grey thumbnails that are compared. Smaller pictures are too alike to judge."""
MIN_CORRELATION = 0.985
MIN_DETAIL_CORRELATION = 0.9
ROUNDS = 16
NEIGHBOURS = 4
CHUNK = 4096


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def look_alike(thumbnails: np.ndarray) -> list[list[int]]:
    """Groups of near duplicates: the same picture resized, recompressed or brightened.

    Sorting by the signs of random projections puts similar pictures side by side, so only
    neighbours are compared, over several rounds: n log n in all.
    """
    count = len(thumbnails)
    if count < 2:
        return []
    outlines = np.concatenate([_outlines(thumbnails[part]) for part in _chunks(count)])
    generator, pairs = np.random.default_rng(0), set()
    for _ in range(ROUNDS):
        directions = generator.standard_normal((outlines.shape[1], 64), dtype=np.float32)
        codes = np.packbits(outlines @ directions > 0, axis=1).view(">u8")[:, 0]
        order = np.argsort(codes, kind="stable")
        for distance in range(1, NEIGHBOURS + 1):
            first, second = order[:-distance], order[distance:]
            close = np.bitwise_count(codes[first] ^ codes[second]) <= 8
            pairs.update(zip(first[close].tolist(), second[close].tolist(), strict=True))
    candidates = np.array(sorted(pairs), dtype=np.int64).reshape(-1, 2)
    alike = [c[_alike(thumbnails[c])] for c in (candidates[p] for p in _chunks(len(candidates)))]
    return _groups(np.concatenate([candidates[:0], *alike]), count)


def _outlines(thumbnails: np.ndarray) -> np.ndarray:
    """The lowest frequencies, evened out so that a common gradient does not drown the rest."""
    low = dctn(thumbnails.astype(np.float32), axes=(1, 2), norm="ortho")[:, :8, :8]
    weights = np.hypot(*np.indices((8, 8))).astype(np.float32)
    return (low * weights).reshape(len(low), -1)


def _alike(pairs: np.ndarray) -> np.ndarray:
    """Two skies or two trousers share an outline; only copies share their fine detail too."""
    values = pairs.astype(np.float32)
    detail = np.diff(np.diff(values, axis=-1), axis=-2)
    return (_correlation(values) > MIN_CORRELATION) & (
        _correlation(detail) > MIN_DETAIL_CORRELATION
    )


def _correlation(pairs: np.ndarray) -> np.ndarray:
    flat = pairs.reshape(len(pairs), 2, -1)
    flat = flat - flat.mean(axis=-1, keepdims=True)
    # The added 1 a pixel keeps nearly blank pictures from matching by their rounding.
    energy = np.square(flat).sum(axis=-1) + flat.shape[-1] * 0.25
    return (flat[:, 0] * flat[:, 1]).sum(axis=-1) / np.sqrt(energy.prod(axis=-1))


def _groups(pairs: np.ndarray, count: int) -> list[list[int]]:
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    _, component = connected_components(links, directed=False)
    groups: dict[int, list[int]] = {}
    for member in np.unique(pairs).tolist():
        groups.setdefault(component[member], []).append(member)
    return list(groups.values())


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK) for start in range(0, count, CHUNK))
