"""The decoder: a picture file in, upright 8-bit RGB out. sensor.py adds deeper pictures."""

import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from onward.engine import console
from onward.engine.errors import OnwardError
from onward.tasks.images.data import memory

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 500_000_000  # for commands; in another program, that program's Pillow setting holds
TILE = 512  # wide and high: transparency and deep values are converted a tile at a time
BACKGROUND = (255, 255, 255)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


class UnreadablePicture(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class NamedBytes(bytes):
    """A picture from inside another file, with a name for messages."""

    name: str


def decode(source: Source, at_least: int | None = None) -> Image.Image:
    """`source` as upright RGB. A JPEG may come back reduced, but no side below `at_least`."""
    with opened(source) as picture:
        if at_least and picture is not source:
            picture.draft(None, (at_least, at_least))
        with memory.room_for(picture):
            picture.load()
            rgb = _rgb(picture)
        # Copy only the orientation: exif_transpose fails on some odd values in other tags.
        with suppress(Exception):  # broken metadata says nothing about the pixels
            rgb.getexif()[ExifTags.Base.Orientation] = picture.getexif()[ExifTags.Base.Orientation]
        if picture is not source:
            picture.close()  # frees its pixels before turning makes another copy
        ImageOps.exif_transpose(rgb, in_place=True)
        return rgb


def is_picture(source: Source) -> bool:
    """Whether `source` begins like a picture. Only its header is read."""
    with suppress(UnreadablePicture), opened(source):
        return True
    if isinstance(source, Image.Image | np.ndarray):
        return False
    with suppress(UnreadablePicture), reading(source), open_stream(source) as stream:
        return stream.read(4) in TIFF_SIGNATURES  # Pillow does not open those with many bands
    return False


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The picture with its header read. Damage, also in the block, is `UnreadablePicture`."""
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
    except (UnreadablePicture, OnwardError):
        raise
    except MemoryError as error:  # no fault of the file's, so it is never skipped as unreadable
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        raise OnwardError(
            f"There is not enough memory to decode {name or 'a picture that was passed in'}.",
            "Scale it down or leave it out, or give the command more memory.",
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = (Image.MAX_IMAGE_PIXELS or 0) * (1 if isinstance(error, Warning) else 2)
        raise UnreadablePicture(f"over the limit of {limit / 10**6:g} megapixels") from error
    except Exception as error:  # Pillow's readers raise nearly every type on damaged input
        raise UnreadablePicture(f"cut short or damaged ({error})") from error


def open_stream(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open_file(source)


def open_file(path: str | os.PathLike[str]) -> io.BufferedReader:
    file = Path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadablePicture("not a regular file")
        return file.open("rb")
    except OSError as error:
        raise UnreadablePicture(f"cannot be opened ({error.strerror})") from error


def identify(stream: BinaryIO) -> Image.Image:
    stream.seek(0)
    start = stream.read(16)
    if not start:
        raise UnreadablePicture("empty file")
    try:
        return Image.open(stream, formats=FORMATS)
    except (UnidentifiedImageError, ValueError) as error:
        if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS:
            return _heif(stream)
        if start.startswith(PNG_SIGNATURE):
            return _png_without_metadata(stream)
        raise UnreadablePicture("not a picture, or its header is damaged") from error


def _heif(stream: BinaryIO) -> Image.Image:
    """Not by `Image.open`, which would need the format registered for the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadablePicture('HEIC needs the heif extra: pip install -e ".[heif]"') from None
    stream.seek(0)
    picture = HeifImageFile(stream)
    if Image.MAX_IMAGE_PIXELS and picture.width * picture.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return picture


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
        raise UnreadablePicture("cut short or damaged (in the PNG header)") from error


def _rgb(picture: Image.Image) -> Image.Image:
    levels = _levels(picture) if picture.mode.startswith(("I", "F")) else None
    if max(picture.size) <= TILE or not (levels or picture.has_transparency_data):
        rgb = _flattened(picture, levels)
    else:
        rgb = Image.new("RGB", picture.size)
        for corner, tile in _tiles(picture):
            rgb.paste(_flattened(tile, levels), corner)
    rgb.info = {}  # drop the EXIF data, so that the result is never rotated twice
    return rgb


def _tiles(picture: Image.Image) -> Iterator[tuple[tuple[int, int], Image.Image]]:
    for top in range(0, picture.height, TILE):
        for left in range(0, picture.width, TILE):
            right, bottom = min(left + TILE, picture.width), min(top + TILE, picture.height)
            yield (left, top), picture.crop((left, top, right, bottom))


def _flattened(picture: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if levels:
        picture = _eight_bit(picture, *levels)
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, BACKGROUND)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture.convert("RGB")


def _levels(picture: Image.Image) -> tuple[float, float]:
    tiles = (_finite(np.asarray(tile)) for _, tile in _tiles(picture))
    extremes = [float(extreme) for values in tiles for extreme in (values.min(), values.max())]
    return usual_range(min(extremes), max(extremes), picture.mode == "F")


def usual_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """Black and white: the first usual range that holds every value, or else the picture's own."""
    usual = (1, 255, 65535) if is_float else (65535,)
    return next(((0, top) for top in usual if low >= 0 and high <= top), (low, high))


def _finite(stored: np.ndarray) -> np.ndarray:
    return np.nan_to_num(stored.astype(np.float32), copy=False, nan=0, posinf=0, neginf=0)


def _eight_bit(picture: Image.Image, low: float, high: float) -> Image.Image:
    stored = np.asarray(picture)
    grey = np.rint((_finite(stored) - low) * (255 / (high - low or 1))).astype(np.uint8)
    if "transparency" not in picture.info:
        return Image.fromarray(grey)
    alpha = np.where(stored == picture.info["transparency"], 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))
