"""An image's stored values, in full: Pillow keeps 8 bits of a colour, and four bands at most."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageMode

from onward.tasks.images.data import decode, memory
from onward.tasks.images.data.decode import Source, UnreadableImage

PNG_16_BIT_BANDS = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # by depth and colour type
GDAL_NODATA = 42113


@dataclass(frozen=True)
class Raster:
    """What the header says. `values` decodes the rest."""

    width: int
    height: int
    bands: int
    dtype: np.dtype[Any]
    decoder: Callable[[], np.ndarray]
    colours: int
    """How many leading bands are grey (1) or RGB (3). It is 0 if the file does not say."""
    has_alpha: bool = False
    """The band after the colours is opacity."""
    is_plain: bool = False
    """It has 8 bits, and Pillow reads all of its bands."""
    is_negative: bool = False
    """The lowest value is white, as in some X-rays."""
    no_data: float = np.nan

    @property
    def is_deep(self) -> bool:
        return self.dtype != np.uint8

    @contextmanager
    def values(self) -> Iterator[np.ndarray]:
        """Upright, as (height, width, bands). Work on them in the block, which has the memory."""
        pixels, limit = self.width * self.height, Image.MAX_IMAGE_PIXELS
        if limit and pixels * max(self.bands / 4, 1) > 2 * limit:
            raise Image.DecompressionBombError
        with memory.room_for_pixels(pixels, self.bands * self.dtype.itemsize):
            yield np.atleast_3d(self.decoder())


@contextmanager
def opened_raster(source: Source) -> Iterator[Raster]:
    """Any image with its header read. Damage, also in the block, is `UnreadableImage`."""
    with decode.reading(source):
        if isinstance(source, np.ndarray):
            yield _of_array(source)
        elif isinstance(source, Image.Image):
            # Until Pillow has loaded the pixels, their file is open and nothing has changed them.
            stream = getattr(source, "tile", None) and getattr(source, "fp", None)
            yield (stream and source.tell() == 0 and _beyond_pillow(stream)) or _of_image(source)
        else:
            with decode.open_stream(source) as stream:
                yield _beyond_pillow(stream) or _of_image(decode.identify(stream))


def _beyond_pillow(stream: BinaryIO) -> Raster | None:
    stream.seek(0)
    start = stream.read(26)
    if start.startswith(decode.PNG_SIGNATURE) and start[24:] in PNG_16_BIT_BANDS:
        return _of_png(stream, PNG_16_BIT_BANDS[start[24:]])
    return _of_tiff(stream) if start.startswith(decode.TIFF_SIGNATURES) else None


def _of_array(array: np.ndarray) -> Raster:
    if array.ndim not in (2, 3) or array.dtype.kind not in "uif" or not array.size:
        raise UnreadableImage("an array must hold numbers, as (height, width, bands)")
    height, width, bands = np.atleast_3d(array).shape
    is_plain = array.dtype == np.uint8 and bands <= 4 and array.shape[2:] != (1,)
    has_alpha = is_plain and bands in (2, 4)  # as Pillow takes it
    colours = _colours(bands - has_alpha)
    return Raster(width, height, bands, array.dtype, lambda: array, colours, has_alpha, is_plain)


def _of_image(image: Image.Image) -> Raster:
    dtype = np.dtype(ImageMode.getmode(image.mode).typestr)
    is_plain, has_alpha = dtype.itemsize == 1, image.has_transparency_data
    colours = 1 if Image.getmodebase(image.mode) == "L" else 3

    def decoder() -> np.ndarray:
        image.load()
        mode = ("L" if colours == 1 else "RGB") + "A" * has_alpha
        values = np.asarray(image.convert(mode) if is_plain else image)
        if has_alpha and not is_plain:  # one value of a 16-bit grey PNG is clear
            opaque = values != image.info["transparency"]
            values = np.dstack([values, opaque * np.uint16(65535)])
        return _upright(values, _orientation(image))

    dtype = np.dtype(np.uint8) if is_plain else dtype
    return Raster(*image.size, colours + has_alpha, dtype, decoder, colours, has_alpha, is_plain)


def _of_png(stream: BinaryIO, bands: int) -> Raster:
    header = decode.identify(stream)
    colours, has_alpha = 1 if bands == 2 else 3, header.has_transparency_data

    def decoder() -> np.ndarray:
        orientation = _orientation(header) if "exif" in header.info else 1  # or Pillow decodes too
        stream.seek(0)
        return _upright(imagecodecs.png_decode(stream.read()), orientation)

    dtype = np.dtype(np.uint16)
    return Raster(*header.size, colours + has_alpha, dtype, decoder, colours, has_alpha)


def _of_tiff(stream: BinaryIO) -> Raster | None:
    """None if Pillow does as well, or better: it also converts palettes, CMYK and YCbCr."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile  # a server of JPEGs saves its memory

    stream.seek(0)
    # OME metadata could have tifffile open other files, which no digest or stamp would cover.
    series = TiffFile(stream, name="image", is_ome=False, is_mmstack=False).series[0]
    page, sizes = series.keyframe, series.shape
    kinds = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if page.photometric not in kinds or page.bitspersample < 8 or series.dtype.kind not in "uif":
        return None
    order = _rows_columns_bands(series.axes, sizes)
    height, width, bands = (*(sizes[axis] for axis in order), 1)[:3]
    alpha = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
    has_alpha = bands in (2, 4) and len(page.extrasamples) == 1 and page.extrasamples[0] in alpha
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    if series.dtype == np.uint8 and bands == (3 if is_rgb else 1) + has_alpha:
        with suppress(UnreadableImage):  # some compressions are new to Pillow
            decode.identify(stream)
            return None

    def decoder() -> np.ndarray:
        is_one_page = all(series.axes[axis] in "YXS" for axis in order)
        whole = page.asarray(maxworkers=1) if is_one_page else series.asarray(maxworkers=1)
        whole = whole.reshape((1,) * (len(sizes) - whole.ndim) + whole.shape)
        # Of times, depths and pages, only the first is used.
        others = [axis for axis in range(len(sizes)) if axis not in order]
        values = whole.transpose(*others, *order)[(0,) * len(others)]
        return _upright(values, page.tags.valueof(ExifTags.Base.Orientation))

    colours = 3 if is_rgb else _colours(bands - has_alpha)
    is_negative = page.photometric == PHOTOMETRIC.MINISWHITE and bands == 1
    no_data = page.nodata if GDAL_NODATA in page.tags else np.nan
    facts = colours, has_alpha, False, is_negative, no_data
    return Raster(width, height, bands, series.dtype, decoder, *facts)


def _rows_columns_bands(axes: str, sizes: tuple[int, ...]) -> list[int]:
    """Bands are a pixel's samples (S), or pages that the file calls channels (C)."""
    if axes == "QYX":  # an array that was saved with no word on its axes: bands are the fewest
        return [0, 1, 2] if sizes[2] < sizes[0] else [1, 2, 0]
    return [axes.index(axis) for axis in "YXSC" if axis in axes][:3]


def _colours(bands: int) -> int:
    return bands if bands in (1, 3) else 0


def _orientation(image: Image.Image) -> object:
    with suppress(Exception):  # broken metadata says nothing about the pixels
        return image.getexif()[ExifTags.Base.Orientation]
    return 1


def _upright(values: np.ndarray, orientation: object) -> np.ndarray:
    values = values[::-1] if orientation in (3, 4, 6, 7) else values
    values = values[:, ::-1] if orientation in (2, 3, 7, 8) else values
    return values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
