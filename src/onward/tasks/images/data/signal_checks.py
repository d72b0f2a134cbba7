"""What decoding takes from the images, said before any training is spent on them."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onward.engine.errors import UserError
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.levels import spread
from onward.tasks.images.data.listing import ImageRecord, Listing, Question
from onward.tasks.images.data.rasters import Raster, opened_raster
from onward.tasks.images.data.sensor import BANDS_KEY, opacity
from onward.tasks.images.data.sources import Answer, asked
from onward.tasks.images.preprocessing import PADDING

log = logging.getLogger(__name__)
SAMPLE = 64
NOTABLE = 0.03  # of the sample: one class among thirty
FLAT = 4  # of 255, from a channel's lowest value to its highest
CHOOSE = "Choose red, green and blue, counted from 1, such as data.bands=[1,2,3]."


def require_bands(
    listing: Listing, problems: dict[str, str], tried: int, max_skipped: float
) -> None:
    """Such images are sound, so the advice to repair or remove them would be wrong."""
    names = [name for name, reason in problems.items() if BANDS_KEY in reason]
    if len(names) > max_skipped * tried or 0 < len(names) == tried:
        raise UserError(
            f"{len(names)} of {tried} images cannot be turned into three colours: "
            f"{listing.store.describe(names[0])} {problems[names[0]]}.",
            CHOOSE,
        )


def usual_bands(listing: Listing) -> list[int] | None:
    """The colours alone, if the band after them only passes for opacity, as infrared may."""
    solid, faint, colours = 0, list[str](), 3
    for name in spread([image.name for image in listing.images], SAMPLE):
        with suppress(UnreadableImage), opened_raster(listing.store.fetch(name)) as raster:
            if raster.has_alpha:
                with raster.values() as values:
                    step = 1 + min(values.shape[:2]) // 256
                    alpha = opacity(raster, values[::step, ::step])
                # A cut-out is solid somewhere, and a blank image is blank either way.
                if np.mean(alpha > 0.98) >= 0.005:
                    solid += 1
                elif alpha.any() and np.ptp(values[::step, ::step, : raster.colours]):
                    faint, colours = [*faint, name], raster.colours
    bands = [1, 2, 3] if colours == 3 else [1, 1, 1]
    if len(faint) <= NOTABLE * solid or len(faint) > solid:
        return bands if len(faint) > solid else None
    cause = (
        f"Band {colours + 1} of {listing.store.describe(faint[0])} is nowhere opaque, so it may be "
        "a measurement, such as infrared. In other images it looks like opacity."
    )
    answers: list[Answer] = [
        ("For the colours alone", {BANDS_KEY: bands}),
        ("For opacity", {BANDS_KEY: None}),
    ]
    raise asked(Question(cause, "Say which with data.bands."), answers)


def warn_of_lost_signal(
    used: Sequence[ImageRecord], cache: ImageCache, has_typed_levels: bool
) -> None:
    store, sensor = cache.reader.store, cache.reader.preprocessing.sensor
    chosen = set(sample := spread([image.name for image in used], SAMPLE))
    images = {image.name: image for image in used if image.name in chosen}
    found: dict[tuple[str, str], list[str]] = {}
    depths: Counter[bool] = Counter()
    for name in sample:
        with suppress(UnreadableImage), opened_raster(store.fetch(name)) as raster:
            depths[raster.is_deep] += 1
            if finding := _finding(cache, images[name], raster):
                found.setdefault(finding, []).append(name)
    for (what, fix), names in found.items():
        if len(names) >= NOTABLE * len(sample):
            counts, example = (len(names), len(sample)), store.describe(names[0])
            log.warning("%d of %d sampled images %s, such as %s. %s", *counts, what, example, fix)
    if sensor.levels and depths[True]:
        log.info("Pixel values from %g to %g become black to white (data.levels).", *sensor.levels)
    elif has_typed_levels:
        log.warning("data.levels is for images of more than 8 bits, and none was seen.")


def _finding(cache: ImageCache, image: ImageRecord, raster: Raster) -> tuple[str, str] | None:
    """What is wrong with one image, and the fix."""
    preprocessing = cache.reader.preprocessing
    if (
        raster.bands > raster.colours + raster.has_alpha
        and raster.colours
        and not preprocessing.bands
    ):
        return f"have {raster.bands} bands, of which only the first three are used", CHOOSE
    pixels = cache[image].reshape(-1, 3)
    if preprocessing.fit_mode == "pad":
        pixels = pixels[(pixels != PADDING).any(axis=1)]
    if len(pixels) > 1 and max(np.ptp(channel) for channel in pixels.T) > FLAT:
        return None
    fix = "Give the values that hold the signal as data.levels=[BLACK,WHITE]."
    return "are nearly flat once decoded", fix if raster.is_deep else "Remove any that are blank."
