"""`data.levels=auto`: one black and one white for a whole set, measured on a sample of it."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onward.engine.console import track
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.data.rasters import opened_raster
from onward.tasks.images.data.sensor import Sensor, measured

SAMPLE = 128  # images
PIXELS = 4096  # of each
TAIL = 0.001
FULL_RANGE = [0, 65535]


def spread(names: Sequence[str], count: int = SAMPLE) -> list[str]:
    """An even sample. TIFFs get one of their own, so that a few among many JPEGs are seen."""
    tiffs = [name for name in names if name.lower().endswith((".tif", ".tiff"))]
    samples = (group[:: math.ceil(len(group) / count) or 1] for group in (names, tiffs))
    return list(dict.fromkeys(name for sample in samples for name in sample))


def measure_levels(listing: Listing, sensor: Sensor) -> list[float] | None:
    """None for ordinary 8-bit images. The test split has no say."""
    names = [image.name for image in listing.images if image.split != "test"]
    samples, extremes, kinds = [], [], set()
    for name in track(spread(names), "Measuring levels", unit="images"):
        with suppress(UnreadableImage), opened_raster(listing.store.fetch(name)) as raster:
            kinds.add("plain" if raster.is_plain else raster.dtype.kind)
            if raster.is_deep:
                chosen, step = (
                    sensor.chosen(raster),
                    1 + int(max(raster.width, raster.height) / 1024),
                )
                with raster.values() as stored:
                    values = measured(raster, stored[::step, ::step, chosen])
                if (values := values[np.isfinite(values)]).size:
                    # Drawn at random, as every n-th value could fall on one column or one band.
                    samples.append(np.random.default_rng(0).choice(values, PIXELS))
                    extremes.append((values.min(), values.max()))
    if not samples:
        return list(FULL_RANGE) if kinds - {"plain"} else None
    black, white = _bulk(np.concatenate(samples), np.array(extremes))
    for top in (1, 255, 65535) if "f" in kinds else (255, 65535):
        # Images that fill a usual range keep it, and so look like their 8-bit copies.
        is_filled = white > top / 4 if "plain" in kinds else white - black > top / 2
        if black >= 0 and white <= top and (is_filled or black == white):
            return [0, top]
    if black == white:  # there is no signal, which a warning will say
        return [black - abs(black), black + abs(black)]
    return [int(level) if level.is_integer() else level for level in (black, white)]


def _bulk(values: np.ndarray, extremes: np.ndarray) -> tuple[float, float]:
    """The range of nearly all values. `extremes` has each image's lowest and highest."""
    distinct = np.unique(values)
    if len(distinct) > 16:
        # A value far from all others stands for "no data", or comes from a stuck pixel.
        reach = distinct[-2] - distinct[1]
        values = values[(values >= distinct[1] - reach) & (values <= distinct[-2] + reach)]
    low, high = np.quantile(values, [TAIL, 1 - TAIL], method="nearest")
    if low == high:
        return float(extremes.min()), float(extremes.max())
    # Small spots that many images have are signal. They get room to stand out from the rest.
    darkest, brightest = (
        np.quantile(extremes[:, side], share, method="nearest")
        for side, share in enumerate((0.25, 0.75))
    )
    room = (high - low) / 2
    return float(np.clip(darkest, low - room, low)), float(np.clip(brightest, high, high + room))
