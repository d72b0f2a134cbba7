"""Finding near duplicates without comparing every pair.

Thumbnails show which images look alike, and a split keeps those together. Two files are called
the same image only once they also agree at a finer scale.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter, uniform_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from onward.engine.console import track
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.listing import ImageRecord, ImageStore, Listing
from onward.tasks.images.data.selection import with_digests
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
FINE_SIDE, WINDOW = 256, 10
"""In pixels: of the images in the finer comparison, and of the patches that it compares."""
FAINTEST_GRAIN, FAINTEST_MARK = 0.25, 8
"""Variances of a patch's fine detail, in grey levels. JPEG may have made anything fainter."""
MOST_UNRELATED = 0.07
"""The share of a copy's patches whose grain may be unrelated to the original's."""


class Candidate(NamedTuple):
    store: ImageStore
    name: str
    label: str
    thumbnail: np.ndarray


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
    alike = pairs[likeness > np.interp(rivals, *DETAIL_LIKENESS_BY_RIVALS)]
    return _groups(alike, len(thumbnails))


def copies(images: Sequence[ImageRecord], cache: ImageCache) -> list[list[ImageRecord]]:
    """The sets of files that hold one image, whatever their labels and however many they are."""
    joined = DisjointSet(image.digest for image in images)
    if cache.reader.typical.short_side >= MIN_SIDE:
        found = _candidates(_distinct(Listing(cache.reader.store, list(images))), cache)
        digests, is_confirmed = list(found), _confirmer(list(found.values()), cache)
        thumbnails = np.stack([one.thumbnail for one in found.values()])
        pairs = [p for group in look_alike(thumbnails) for p in _likeliest_pairs(group, thumbnails)]
        for i, j in track(pairs, "Comparing look-alikes", unit="pairs"):
            if not joined.connected(digests[i], digests[j]) and is_confirmed(i, j):
                joined.merge(digests[i], digests[j])
    sets: dict[int, list[ImageRecord]] = {}
    for image in images:
        sets.setdefault(joined[image.digest], []).append(image)
    return [files for files in sets.values() if len(files) > 1]


def is_same(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two thumbnails that look alike may be of one image, equally bright."""
    difference = np.abs(one.astype(np.int16) - other)
    return bool(difference.mean() <= MEAN_DIFFERENCE and difference.max() <= LARGEST_DIFFERENCE)


def agree_in_detail(one: Image.Image, other: Image.Image) -> bool:
    """Patch by patch, as the edges that parts of one kind share would drown any overall measure.

    A copy may have lost some of the grain, but it has no grain of its own, and no mark.
    """
    size = min(one.width, other.width), min(one.height, other.height)
    dark, bright = sorted(
        (np.asarray(i.resize(size), np.float32) for i in (one, other)), key=np.mean
    )
    if (unclipped := bright < 250).any():  # brighten the darker one, clipping it in the same way
        low, high = dark[unclipped], bright[unclipped]
        dark = ((dark - low.mean()) * (high.std() + 1) / (low.std() + 1) + high.mean()).clip(0, 255)
    greys = (rgb @ np.array([0.299, 0.587, 0.114], np.float32) for rgb in (dark, bright))
    a, b = (gaussian_filter(grey, 0.7) - gaussian_filter(grey, 2) for grey in greys)
    aa, bb, ab = (uniform_filter(product, WINDOW) for product in (a * a, b * b, a * b))
    shared = np.minimum(aa, bb)
    unrelated = (shared > FAINTEST_GRAIN) & (ab < 0.3 * np.sqrt(np.abs(aa * bb)))
    # A mark is detail that only one has. Coarse resizing adds some at edges, and JPEG anywhere.
    marks = np.minimum(aa + bb - 2 * ab, np.abs(aa - bb)) > FAINTEST_MARK + 2 * shared
    return bool(unrelated.mean() <= MOST_UNRELATED and not marks.any())


def _confirmer(candidates: Sequence[Candidate], cache: ImageCache) -> Callable[[int, int], bool]:
    """`agree_in_detail` by place. Only the images that it is asked about are decoded."""
    sensor = cache.reader.preprocessing.sensor

    @lru_cache(256)
    def fine(place: int) -> Image.Image:
        store, name, *_ = candidates[place]
        image = sensor.decode(store.fetch(name), at_least=2 * FINE_SIDE)
        return image.resize((min(image.width, FINE_SIDE), min(image.height, FINE_SIDE)))

    @lru_cache(256)
    def is_confirmed(i: int, j: int) -> bool:
        try:
            return agree_in_detail(fine(i), fine(j)) if i < j else is_confirmed(j, i)
        except UnreadableImage:  # it has gone since its thumbnail was made
            return False

    return is_confirmed


def _likeliest_pairs(group: list[int], thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    """A few for each member, as a group may be huge: with the first, in case all are one image,
    and with those that differ from the group's usual look in the same way."""
    own = thumbnails[group].astype(np.float32)
    own = _unit((own - np.median(own, axis=0)).clip(-1, 1))

    def nearest(rows: np.ndarray) -> np.ndarray:
        count = min(NEIGHBOURS, len(group))  # the member itself is one of them
        return np.argpartition(rows @ own.T, -count)[:, -count:].copy()

    for member, partners in zip(group, _in_chunks(nearest, own).tolist(), strict=True):
        yield from ((member, group[partner]) for partner in (0, *partners))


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
    """`listing` has its digests. An image's twins may also be in the `others`.

    The images are decoded again, at one fixed size: what counts as a copy must not depend on the
    model, or two models would be scored on different images.
    """
    if cache.reader.typical.short_side < MIN_SIDE:
        return listing
    found = _candidates(_distinct(listing), cache)
    for other in others:
        found |= {
            d: one for d, one in _candidates(with_digests(other), cache).items() if d not in found
        }
    digests, (_, _, labels, thumbnails) = list(found), zip(*found.values(), strict=True)
    originals, twins, is_confirmed = {}, {}, _confirmer(list(found.values()), cache)
    for group in track(look_alike(np.stack(thumbnails)), "Comparing look-alikes", unit="sets"):
        for i in group:
            originals[digests[i]] = digests[group[0]]
            # With another label, a small difference is what the model is there to see.
            rivals = [j for j in group[:MOST_TWINS] if j != i and labels[j] == labels[i]]
            same = (
                j for j in rivals if is_same(thumbnails[i], thumbnails[j]) and is_confirmed(i, j)
            )
            twins[digests[i]] = tuple(digests[j] for j in same) if len(group) <= MOST_TWINS else ()
    images = [
        p._replace(original=originals[p.digest], twins=twins[p.digest]) if p.digest in twins else p
        for p in listing.images
    ]
    return replace(listing, images=images)


def look_alikes_of(known: Listing, others: Listing, cache: ImageCache) -> set[int]:
    """The digests of those `others` that may be copies of a `known` image."""
    if not known.images or cache.reader.typical.short_side < MIN_SIDE:
        return set()
    ours, theirs = (_candidates(_distinct(listing), cache) for listing in (known, others))
    digests, candidates = zip(*(ours | theirs).items(), strict=True)
    groups = look_alike(np.stack([one.thumbnail for one in candidates]))
    sets = ({digests[place] for place in group} for group in groups)
    return {digest for alike in sets if not alike.isdisjoint(ours) for digest in alike}


def _distinct(listing: Listing) -> Listing:
    """In the order of the listing, which is the one that its store reads quickest."""
    last = {image.digest: image for image in listing.images}
    return replace(listing, images=[p for p in listing.images if last[p.digest] is p])


def _candidates(listing: Listing, cache: ImageCache) -> dict[int, Candidate]:
    """The readable images, in the order of their digests."""
    fit, images = cache.reader.preprocessing, listing.images
    tiny = THUMBNAILS.with_options("squash", fit.levels, fit.bands)
    reader = replace(cache.reader, store=listing.store, preprocessing=tiny)
    pixels = ImageCache(reader, (image.digest for image in images), cache.limit)
    found: dict[int, Candidate] = {}

    def add(image: ImageRecord, own: np.ndarray) -> None:
        found[image.digest] = Candidate(listing.store, image.name, image.label, thumbnail(own))

    problems = pixels.fill(images, add)  # at once, as the cache may have no room for them
    for image in track(images, "Looking for duplicates", unit="images"):
        if image.digest not in found and image.name not in problems:
            add(image, pixels[image])
    return {digest: found[digest] for digest in sorted(found)}
