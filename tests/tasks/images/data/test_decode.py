import io
import os
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from onward.engine import console
from onward.engine.resume.loader import worker_options
from onward.tasks.images.data import decode as decoding
from onward.tasks.images.data.decode import UnreadableImage, decode
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.data.building import fitting, photo

ORANGE = (200, 120, 40)


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"])
def test_formats_are_recognised_by_content(tmp_path, kind):
    path = tmp_path / "image.TXT"
    path.write_bytes(saved(Image.new("RGB", (20, 16), ORANGE), kind))
    image = decode(path)
    assert (image.mode, image.size) == ("RGB", (20, 16))
    assert image.getpixel((5, 5)) == pytest.approx(ORANGE, abs=4)


def test_heic_is_read_with_its_extra_and_names_it_without(monkeypatch):
    buffer = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64), ORANGE)).save(buffer)
    assert decode(buffer.getvalue()).getpixel((5, 5)) == pytest.approx(ORANGE, abs=5)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match="heif extra"):
        decode(buffer.getvalue())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(kind, orientation):
    upright = np.asarray(photo("turn", (64, 48)).convert("L").convert("RGB"))
    stored = upright.transpose(1, 0, 2) if orientation > 4 else upright
    stored = stored[::-1] if orientation in (3, 4, 6, 7) else stored
    stored = stored[:, ::-1] if orientation in (2, 3, 7, 8) else stored
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = decode(saved(Image.fromarray(stored), kind, exif=exif))
    assert np.abs(np.asarray(image) - upright.astype(int)).mean() < 6
    assert decode(image).tobytes() == image.tobytes()


def test_an_odd_tag_does_not_stop_the_rotation_and_the_callers_image_stays():
    tags = struct.pack(">HHIHH", 0x112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4)  # XResolution is text
    image = Image.open(io.BytesIO(saved(Image.new("RGB", (8, 4)), "JPEG", exif=exif)))
    assert (decode(image).size, image.size, image.getexif()[0x112]) == ((4, 8), (8, 4), 6)


def test_broken_metadata_is_tolerated():
    plain = Image.new("RGB", (8, 8), ORANGE)
    png = saved(plain, "PNG")
    bad_comment = chunk(b"tEXt", b"Comment\0hello")[:-4] + b"oops"
    for content in (
        saved(plain, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xffnonsense"),
        saved(plain, "JPEG", exif=b"Exif\0\0nonsense"),
        png[:33] + bad_comment + png[33:],
        png[:33] + chunk(b"eXIf", b"nonsense") + png[33:],
    ):
        assert decode(content).getpixel((0, 0)) == pytest.approx(ORANGE, abs=3)


@pytest.mark.parametrize(
    ("image", "kind", "options", "expected"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("L", (8, 8), 77), "PNG", {}, (77, 77, 77)),
        (Image.new("1", (8, 8), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("P", (8, 8), ORANGE), "PNG", {}, ORANGE),
        (Image.new("P", (8, 8), ORANGE), "GIF", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "PNG", {}, (127, 127, 127)),
        (Image.new("I;16", (8, 8), 257 * 100), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16", (8, 8), 900), "PNG", {"transparency": 900}, (255, 255, 255)),
        (Image.new("I;16B", (8, 8), 257 * 100), "TIFF", {}, (100, 100, 100)),
        (Image.new("F", (8, 8), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("F", (8, 8), 90.0), "TIFF", {}, (90, 90, 90)),
    ],
)
def test_colour_modes(image, kind, options, expected):
    assert decode(saved(image, kind, **options)).getpixel((0, 0)) == pytest.approx(expected, abs=1)


def test_floats_outside_every_usual_range_are_stretched():
    values = np.array([[-10, 0, np.nan, 40]], dtype=np.float32)
    image = decode(saved(Image.fromarray(values), "TIFF"))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 51, 255]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (saved(photo("cut"), "JPEG")[:-300], "cut short"),
        (saved(photo("cut"), "PNG")[:-300], "cut short"),
        (saved(photo("cut"), "PNG")[:20], "cut short"),
    ],
    ids=["empty", "text", "jpeg", "png", "header"],
)
def test_unreadable_files_give_their_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content)


def png_header(side):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return decoding.PNG_SIGNATURE + header + chunk(b"IDAT", b"")


def test_a_command_takes_500_megapixels_quietly_and_no_more(monkeypatch, recwarn):
    monkeypatch.setattr(console, "owns_process", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert decoding.is_image(png_header(22_360)) and not recwarn
    with pytest.raises(UnreadableImage, match="limit of 500 megapixels"):
        decode(png_header(22_361))


@pytest.mark.parametrize(("action", "limit"), [("ignore", 6), ("error", 3)])
def test_a_host_keeps_its_own_limit(monkeypatch, action, limit):
    monkeypatch.setattr(console, "owns_process", False)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3_000_000)
    with warnings.catch_warnings(action=action), pytest.raises(UnreadableImage) as caught:
        decode(png_header(2500 if action == "ignore" else 2000))
    assert caught.value.reason == f"over the limit of {limit} megapixels"


def test_heic_obeys_the_limit_and_registers_no_format(monkeypatch):
    buffer = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64))).save(buffer)
    assert decode(buffer.getvalue()).size == (64, 64) and "HEIF" not in Image.OPEN
    with pytest.raises(UnreadableImage, match="damaged"):
        decode(buffer.getvalue()[:40])
    monkeypatch.setattr(console, "owns_process", False)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(UnreadableImage, match=r"0\.002 megapixels"):
        decode(buffer.getvalue())


def test_importing_and_decoding_change_nothing_in_a_host():
    script = """
import warnings, numpy
from PIL import Image
def state(): return Image.MAX_IMAGE_PIXELS, list(warnings.filters)
before = state()
from onward.tasks.images.data.decode import decode
decode(Image.new("RGB", (2, 2)))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


class Limit(torch.utils.data.Dataset):
    """The limit that is in force where a sample is decoded."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        decode(Image.new("RGB", (2, 2)))
        return 2 * Image.MAX_IMAGE_PIXELS


@pytest.mark.slow
def test_a_commands_spawned_worker_has_the_commands_limit(monkeypatch):
    monkeypatch.setattr(console, "owns_process", True)
    loader = DataLoader(Limit(), num_workers=1, multiprocessing_context="spawn")
    assert list(DataLoader(Limit(), None, **worker_options(loader))) == [decoding.MAX_PIXELS]


def test_missing_files_and_pipes_are_unreadable(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableImage, match="not a regular file"):
        decode(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadableImage, match="No such file"):
        decode(tmp_path / "gone.jpg")


def test_a_large_jpeg_is_decoded_reduced():
    assert decode(saved(photo("large", (800, 640)), "JPEG"), at_least=150).size == (200, 160)


@pytest.mark.parametrize("size", [(75, 48), (48, 101), (36, 36), (20, 13)])
def test_fit_is_torchvisions_resize_and_centre_crop(size):
    image = photo("fit", size)
    steps = [v2.Resize(36, v2.InterpolationMode.BICUBIC), v2.CenterCrop(32), v2.PILToTensor()]
    expected = v2.Compose(steps)(image)
    assert torch.equal(fitting().fit(image), expected)
    assert torch.equal(fitting().load(saved(image, "PNG")), expected)
    normalised = v2.Normalize(fitting().mean, fitting().std)(expected / 255)
    torch.testing.assert_close(fitting().normalize(expected[None])[0], normalised)


def test_a_thin_strip_is_not_enlarged_whole():
    strip = Image.new("RGB", (2_000_000, 1), ORANGE)
    assert fitting(224, 256).load(strip)[:, 0, 0].tolist() == list(ORANGE)


def test_preprocessing_survives_json():
    assert Preprocessing.from_dict(fitting().to_dict()) == fitting()
