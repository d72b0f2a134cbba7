"""What decoding and cropping take from the images, said before any training is spent on them."""

import logging
from collections import Counter
from contextlib import suppress

import numpy as np

from onward.engine.errors import UserError
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.levels import spread
from onward.tasks.images.data.rasters import Raster, opened_raster
from onward.tasks.images.data.sensor import BANDS_KEY, opacity
from onward.tasks.images.preprocessing import PADDING

log = logging.getLogger(__name__)
SAMPLE = 64
NOTABLE = 0.03  # of the sample: one class among thirty
FLAT = 4  # of 255, from a channel's lowest value to its highest
LONG = 1.6  # photos of 4:3 and 3:2 do best when cropped
CHOOSE = "Choose red, green and blue, counted from 1, such as data.bands=[1,2,3]."


def require_bands(cache: ImageCache, max_skipped: float) -> None:
    """Such images are sound, so the advice to repair or remove them would be wrong."""
    slots = [slot for slot, reason in cache.problems.items() if BANDS_KEY in reason]
    if len(slots) > max_skipped * len(cache.names) or 0 < len(slots) == len(cache.names):
        example = cache.reader.store.describe(cache.names[slots[0]])
        raise UserError(
            f"{len(slots)} of {len(cache.names)} images cannot be turned into three colours: "
            f"{example} {cache.problems[slots[0]]}.",
            CHOOSE,
        )


def warn_of_cropping(cache: ImageCache) -> None:
    fit, (short, long, _) = cache.reader.preprocessing, cache.reader.typical
    if fit.fit_mode == "crop" and long > LONG * short:
        log.warning(
            "Cropping to a square discards %d%% of a typical image (sides of %d and %d px). If "
            "its ends matter, keep all of it with data.fit=pad or data.fit=squash.",
            round(100 - 100 * short / long * (fit.size / fit.resize) ** 2),
            long,
            short,
        )


def warn_of_lost_signal(cache: ImageCache, has_typed_levels: bool) -> None:
    store, sensor = cache.reader.store, cache.reader.preprocessing.sensor
    slots = {name: slot for slot, name in enumerate(cache.names) if slot not in cache.problems}
    sample = spread(list(slots), SAMPLE)
    found: dict[tuple[str, str], list[str]] = {}
    depths: Counter[bool] = Counter()
    for name in sample:
        with suppress(UnreadableImage), opened_raster(store.fetch(name)) as raster:
            depths[raster.is_deep] += 1
            if finding := _finding(cache, slots[name], raster):
                found.setdefault(finding, []).append(name)
    for (what, fix), names in found.items():
        if len(names) >= NOTABLE * len(sample):
            counts, example = (len(names), len(sample)), store.describe(names[0])
            log.warning("%d of %d sampled images %s, such as %s. %s", *counts, what, example, fix)
    if sensor.levels and depths[True]:
        log.info("Pixel values from %g to %g become black to white (data.levels).", *sensor.levels)
    elif has_typed_levels:
        log.warning("data.levels is for images of more than 8 bits, and none was seen.")


def _finding(cache: ImageCache, slot: int, raster: Raster) -> tuple[str, str] | None:
    """What is wrong with one image, and the fix."""
    preprocessing = cache.reader.preprocessing
    if raster.has_alpha and not preprocessing.bands:
        with raster.values() as values:
            step = 1 + min(values.shape[:2]) // 256
            # A cut-out is solid somewhere. A band that only passes for opacity seldom is.
            if np.mean(opacity(raster, values[::step, ::step]) > 0.9) < 0.005:
                bands = "[1,2,3]" if raster.colours == 3 else "[1,1,1]"
                return "are nearly transparent, or nowhere opaque, and fade to white", (
                    f"If band {raster.bands} is not opacity (infrared, say), keep the colours "
                    f"with data.bands={bands}."
                )
    elif raster.bands > raster.colours > 0 and not preprocessing.bands:
        return f"have {raster.bands} bands, of which only the first three are used", CHOOSE
    pixels = cache[slot].reshape(-1, 3)
    if preprocessing.fit_mode == "pad":
        pixels = pixels[(pixels != PADDING).any(axis=1)]
    if len(pixels) > 1 and max(np.ptp(channel) for channel in pixels.T) > FLAT:
        return None
    fix = "Give the values that hold the signal as data.levels=[BLACK,WHITE]."
    return "are nearly flat once decoded", fix if raster.is_deep else "Remove any that are blank."
