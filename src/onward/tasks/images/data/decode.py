"""The one decoder: any picture file in, upright 8-bit RGB out."""

import functools
import io
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 500_000_000
BACKGROUND = (255, 255, 255)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses at twice its setting. Its warnings are about size or metadata, and name no file.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnreadablePicture(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def decode(source: Source, at_least: int | None = None) -> Image.Image:
    """`source` as upright RGB. A JPEG may come back reduced, but no side below `at_least`."""
    with opened(source) as picture:
        if at_least and picture is not source:
            picture.draft(None, (at_least, at_least))
        picture.load()
        turn = _turn(picture)
        rgb = _rgb(picture)
        return rgb if turn is None else rgb.transpose(turn)


def is_picture(source: Source) -> bool:
    """Whether `source` begins like a picture. Only its header is read."""
    try:
        with opened(source):
            return True
    except UnreadablePicture:
        return False


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """The picture with its header read. Any failure, also in the block, is `UnreadablePicture`."""
    try:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, np.ndarray):
            yield Image.fromarray(source)
        else:
            with io.BytesIO(source) if isinstance(source, bytes) else open_file(source) as stream:
                yield _identify(stream)
    except UnreadablePicture:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(f"over the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError:
        raise  # no fault of the file's
    except Exception as error:  # Pillow's readers raise nearly every type on damaged input
        raise UnreadablePicture(f"cut short or damaged ({error})") from error


def open_file(path: str | os.PathLike[str]) -> io.BufferedReader:
    file = Path(path)
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe would wait for ever
            raise UnreadablePicture("not a regular file")
        return file.open("rb")
    except OSError as error:
        raise UnreadablePicture(f"cannot be opened ({error.strerror})") from error


def _identify(stream: BinaryIO) -> Image.Image:
    start = stream.read(16)
    if not start:
        raise UnreadablePicture("empty file")
    heif = start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS
    try:
        return Image.open(stream, formats=(*FORMATS, "HEIF") if heif and _has_heif() else FORMATS)
    except (UnidentifiedImageError, ValueError) as error:
        if heif and not _has_heif():
            raise UnreadablePicture('HEIC needs the heif extra: pip install -e ".[heif]"') from None
        if start.startswith(PNG_SIGNATURE):
            return _png_without_metadata(stream)
        raise UnreadablePicture("not a picture, or its header is damaged") from error


@functools.cache
def _has_heif() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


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


def _turn(picture: Image.Image) -> Image.Transpose | None:
    try:
        return TO_UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata says nothing about the pixels
        return None


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bit(picture)
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, BACKGROUND)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    rgb = picture.convert("RGB")
    rgb.info = {}  # or decoding the result would turn it a second time
    return rgb


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Scale by the first usual range that holds every value, or else stretch to the full range."""
    stored = np.asarray(picture)
    values = np.nan_to_num(stored.astype(np.float32), nan=0, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    usual = (1, 255, 65535) if picture.mode == "F" else (65535,)
    low, high = next(((0, top) for top in usual if low >= 0 and high <= top), (low, high))
    grey = np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8)
    if "transparency" not in picture.info:
        return Image.fromarray(grey)
    alpha = np.where(stored == picture.info["transparency"], 0, 255).astype(np.uint8)
    return Image.fromarray(np.dstack([grey, alpha]))
