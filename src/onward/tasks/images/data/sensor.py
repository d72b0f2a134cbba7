"""From a sensor's values to 8-bit RGB: which bands, and which values are black and white."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onward.tasks.images.data.decode import TILE, Source, UnreadableImage, decode, usual_range
from onward.tasks.images.data.rasters import Raster, opened_raster

BANDS_KEY = "data.bands"


@dataclass(frozen=True)
class Sensor:
    """With neither setting, images are read by Pillow alone."""

    levels: tuple[float, ...] | None = None
    """Black and white, for images of more than 8 bits. None finds them for each image."""
    bands: tuple[int, ...] | None = None
    """Those for red, green and blue, counted from 1."""

    def __bool__(self) -> bool:
        return bool(self.levels or self.bands)

    def decode(self, source: Source, at_least: int | None = None) -> Image.Image:
        """`source` as upright RGB. A JPEG may come back reduced, but no side below `at_least`."""
        if self:
            with opened_raster(source) as raster:
                if self.bands or not raster.is_plain:
                    return self._rgb(raster)
        try:
            return decode(source, at_least)
        except UnreadableImage as error:
            raise (not self and self._missing_setting(source)) or error from error.__cause__

    def chosen(self, raster: Raster) -> list[int]:
        """The indices of the bands that make the image: one for grey, or three."""
        count = f"has {raster.bands} band{'s' * (raster.bands > 1)}"
        if self.bands and raster.bands == 1 and self.bands == (1, 2, 3):
            return [0]  # a grey image among coloured ones
        if self.bands and max(self.bands) > raster.bands:
            raise UnreadableImage(f"{count}, and {BANDS_KEY} asks for band {max(self.bands)}")
        if self.bands:
            return [band - 1 for band in self.bands]
        if not raster.colours:
            raise UnreadableImage(f"{count}, and {BANDS_KEY} does not say which to use")
        return list(range(raster.colours))

    def _missing_setting(self, source: Source) -> UnreadableImage | None:
        """Why Pillow cannot read an image that is sound."""
        with suppress(UnreadableImage), opened_raster(source) as raster:
            try:
                self.chosen(raster)
            except UnreadableImage as error:
                return error
            with raster.values():
                return UnreadableImage(f"holds {raster.dtype} values, which need data.levels")
        return None

    def _rgb(self, raster: Raster) -> Image.Image:
        chosen = self.chosen(raster)
        with raster.values() as values:
            black, white = self._levels(raster, values, chosen)
            rgb = np.empty((*values.shape[:2], 3), np.uint8)
            step = 1 + TILE**2 // values.shape[1]  # rows at a time, as floats take 8 bytes each
            for top in range(0, len(values), step):
                rows = values[top : top + step]
                shades = (measured(raster, rows[..., chosen]).clip(black, white) - black) / (
                    white - black or 1
                )
                shades = np.nan_to_num(1 - shades if raster.is_negative else shades)
                if raster.has_alpha and not self.bands:
                    shades = 1 - (1 - shades) * opacity(raster, rows)[..., None]
                rgb[top : top + step] = np.rint(shades * 255)
            return Image.fromarray(rgb)

    def _levels(self, raster: Raster, values: np.ndarray, chosen: list[int]) -> tuple[float, ...]:
        if not raster.is_deep:
            return (0, 255)
        if self.levels:
            return self.levels
        own = np.nan_to_num(measured(raster, values[..., chosen]), copy=False, posinf=0, neginf=0)
        return usual_range(own.min(), own.max(), raster.dtype.kind == "f")


def measured(raster: Raster, values: np.ndarray) -> np.ndarray:
    """As floats, with NaN where the file says that there is no data."""
    return np.where(values == raster.no_data, np.nan, values.astype(np.float64))


def opacity(raster: Raster, values: np.ndarray) -> np.ndarray:
    """From 0 to 1, for a raster that has alpha."""
    opaque = 1 if raster.dtype.kind == "f" else np.iinfo(raster.dtype).max
    return np.nan_to_num(values[..., raster.colours] / opaque).clip(0, 1)
