"""The decoder: an image file in, upright 8-bit RGB out. sensor.py adds deeper images."""

import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from onward.engine import console
from onward.engine.errors import OnwardError
from onward.tasks.images.data import memory


class PathLikeFile(Protocol):
    """A Path, or a file inside an archive or behind a URL."""

    def stat(self) -> os.stat_result: ...
    def open(self, mode: Any) -> Any: ...


Openable = str | os.PathLike[str] | PathLikeFile
Source = Openable | bytes | Image.Image | np.ndarray

MAX_PIXELS = 500_000_000  # for commands; in another program, that program's Pillow setting holds
TILE = 512  # wide and high: transparency and deep values are converted a tile at a time
BACKGROUND = (255, 255, 255)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TURNING = {"exif", "xmp"}  # where a JPEG may say which way is up
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


class UnreadableImage(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class NamedBytes(bytes):
    """An image from inside another file, with a name for messages."""

    name: str


def decode(source: Source, at_least: int | None = None) -> Image.Image:
    """`source` as upright RGB. A JPEG may come back reduced, but no side below `at_least`."""
    with opened(source) as image:
        if at_least and image is not source:
            image.draft(None, (at_least, at_least))
        with memory.room_for(image):
            image.load()
            is_plain = image.format == "JPEG" and image.mode == "RGB" and image is not source
            if is_plain and not image.info.keys() & TURNING:  # a small one would spend long below
                image.info = {}
                return image
            rgb = _rgb(image)
        # Copy only the orientation: exif_transpose fails on some odd values in other tags.
        with suppress(Exception):  # broken metadata says nothing about the pixels
            rgb.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        if image is not source:
            image.close()  # frees its pixels before turning makes another copy
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb


def is_image(source: Source) -> bool:
    """Whether `source` begins like an image. Only its header is read."""
    with suppress(UnreadableImage), opened(source):
        return True
    if isinstance(source, Image.Image | np.ndarray):
        return False
    with suppress(UnreadableImage), reading(source), open_stream(source) as stream:
        return stream.read(4) in TIFF_SIGNATURES  # Pillow does not open those with many bands
    return False


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The image with its header read. Damage, also in the block, is `UnreadableImage`."""
    with reading(source):
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, np.ndarray):
            yield Image.fromarray(source)
        else:
            with open_stream(source) as stream:
                yield identify(stream)


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Apply the limit on pixels, and turn what a decoder raises into its cause."""
    if console.owns_process and Image.MAX_IMAGE_PIXELS != MAX_PIXELS // 2:
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns there, and refuses at twice that
        warnings.filterwarnings("ignore", module=r"PIL\.")  # its warnings name no file
    try:
        yield
    except (UnreadableImage, OnwardError):
        raise
    except MemoryError as error:  # no fault of the file's, so it is never skipped as unreadable
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        raise OnwardError(
            f"There is not enough memory to decode {name or 'an image that was passed in'}.",
            "Scale it down or leave it out, or give the command more memory.",
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = (Image.MAX_IMAGE_PIXELS or 0) * (1 if isinstance(error, Warning) else 2)
        raise UnreadableImage(f"over the limit of {limit / 10**6:g} megapixels") from error
    except Exception as error:  # Pillow's readers raise nearly every type on damaged input
        raise UnreadableImage(f"cut short or damaged ({error})") from error


def open_stream(source: Openable | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open_file(source)


def open_file(path: Openable) -> BinaryIO:
    file = Path(path) if isinstance(path, str | os.PathLike) else path
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadableImage("not a regular file")
        return file.open("rb")
    except OSError as error:
        raise UnreadableImage(f"cannot be opened ({error.strerror})") from error


def identify(stream: BinaryIO) -> Image.Image:
    stream.seek(0)
    start = stream.read(16)
    if not start:
        raise UnreadableImage("empty file")
    try:
        return Image.open(stream, formats=FORMATS)
    except (UnidentifiedImageError, ValueError) as error:
        if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS:
            return _heif(stream)
        if start.startswith(PNG_SIGNATURE):
            return _png_without_metadata(stream)
        raise UnreadableImage("not an image, or its header is damaged") from error


def _heif(stream: BinaryIO) -> Image.Image:
    """Not by `Image.open`, which would need the format registered for the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadableImage('HEIC needs the heif extra: pip install -e ".[heif]"') from None
    stream.seek(0)
    image = HeifImageFile(stream)
    if Image.MAX_IMAGE_PIXELS and image.width * image.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


def _png_without_metadata(stream: BinaryIO) -> Image.Image:
    """Pillow gives up on a PNG with one bad comment or profile, though its pixels are sound."""
    stream.seek(len(PNG_SIGNATURE))
    kept = [PNG_SIGNATURE]
    while header := stream.read(8):
        body = stream.read(int.from_bytes(header[:4]) + 4)
        if header[4:] in PNG_PIXEL_CHUNKS:
            kept += [header, body]
    try:
        return Image.open(io.BytesIO(b"".join(kept)), formats=["PNG"])
    except UnidentifiedImageError as error:
        raise UnreadableImage("cut short or damaged (in the PNG header)") from error


def _rgb(image: Image.Image) -> Image.Image:
    levels = _levels(image) if image.mode.startswith(("I", "F")) else None
    if max(image.size) <= TILE or not (levels or image.has_transparency_data):
        rgb = _flattened(image, levels)
    else:
        rgb = Image.new("RGB", image.size)
        for corner, tile in _tiles(image):
            rgb.paste(_flattened(tile, levels), corner)
    rgb.info = {}  # drop the EXIF data, so that the result is never rotated twice
    return rgb


def _tiles(image: Image.Image) -> Iterator[tuple[tuple[int, int], Image.Image]]:
    for top in range(0, image.height, TILE):
        for left in range(0, image.width, TILE):
            right, bottom = min(left + TILE, image.width), min(top + TILE, image.height)
            yield (left, top), image.crop((left, top, right, bottom))


def _flattened(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if levels:
        image = _eight_bit(image, *levels)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _levels(image: Image.Image) -> tuple[float, float]:
    tiles = (_finite(np.asarray(tile)) for _, tile in _tiles(image))
    extremes = [float(extreme) for values in tiles for extreme in (values.min(), values.max())]
    return usual_range(min(extremes), max(extremes), image.mode == "F")


def usual_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """Black and white: the first usual range that holds every value, or else the image's own."""
    usual = (1, 255, 65535) if is_float else (65535,)
    return next(((0, top) for top in usual if low >= 0 and high <= top), (low, high))


def _finite(stored: np.ndarray) -> np.ndarray:
    return np.nan_to_num(stored.astype(np.float32), copy=False, nan=0, posinf=0, neginf=0)


def _eight_bit(image: Image.Image, low: float, high: float) -> Image.Image:
    stored = np.asarray(image)
    grey = np.rint((_finite(stored) - low) * (255 / (high - low or 1))).astype(np.uint8)
    if "transparency" not in image.info:
        return Image.fromarray(grey)
    alpha = np.where(stored == image.info["transparency"], 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))
