import io
import os
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from onward.tasks.images.data import decode as decoding
from onward.tasks.images.data.decode import UnreadablePicture, decode
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.data.building import fitting, photo

ORANGE = (200, 120, 40)


def saved(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"])
def test_formats_are_recognised_by_content(tmp_path, kind):
    path = tmp_path / "picture.TXT"
    path.write_bytes(saved(Image.new("RGB", (20, 16), ORANGE), kind))
    picture = decode(path)
    assert (picture.mode, picture.size) == ("RGB", (20, 16))
    assert picture.getpixel((5, 5)) == pytest.approx(ORANGE, abs=4)


def test_heic_is_read_with_its_extra_and_names_it_without(monkeypatch):
    buffer = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64), ORANGE)).save(buffer)
    assert decode(buffer.getvalue()).getpixel((5, 5)) == pytest.approx(ORANGE, abs=5)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(decoding, "_has_heif", decoding._has_heif.__wrapped__)
    with pytest.raises(UnreadablePicture, match="heif extra"):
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
    picture = decode(saved(Image.fromarray(stored), kind, exif=exif))
    assert np.abs(np.asarray(picture) - upright.astype(int)).mean() < 6
    assert decode(picture).tobytes() == picture.tobytes()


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
    ("picture", "kind", "options", "expected"),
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
def test_colour_modes(picture, kind, options, expected):
    assert decode(saved(picture, kind, **options)).getpixel((0, 0)) == pytest.approx(
        expected, abs=1
    )


def test_floats_outside_every_usual_range_are_stretched():
    values = np.array([[-10, 0, np.nan, 40]], dtype=np.float32)
    picture = decode(saved(Image.fromarray(values), "TIFF"))
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 51, 51, 255]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a picture"),
        (saved(photo("cut"), "JPEG")[:-300], "cut short"),
        (saved(photo("cut"), "PNG")[:-300], "cut short"),
        (saved(photo("cut"), "PNG")[:20], "cut short"),
        (
            decoding.PNG_SIGNATURE
            + chunk(b"IHDR", struct.pack(">IIBBBBB", 25_000, 25_000, 8, 0, 0, 0, 0))
            + chunk(b"IDAT", b""),
            "500 megapixels",
        ),
    ],
    ids=["empty", "text", "jpeg", "png", "header", "huge"],
)
def test_unreadable_files_give_their_reason(content, reason):
    with pytest.raises(UnreadablePicture, match=reason):
        decode(content)


def test_missing_files_and_pipes_are_unreadable(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadablePicture, match="not a regular file"):
        decode(tmp_path / "pipe.jpg")
    with pytest.raises(UnreadablePicture, match="No such file"):
        decode(tmp_path / "gone.jpg")


def test_a_large_jpeg_is_decoded_reduced():
    assert decode(saved(photo("large", (800, 640)), "JPEG"), at_least=150).size == (200, 160)


@pytest.mark.parametrize("size", [(75, 48), (48, 101), (36, 36), (20, 13)])
def test_fit_is_torchvisions_resize_and_centre_crop(size):
    picture = photo("fit", size)
    steps = [v2.Resize(36, v2.InterpolationMode.BICUBIC), v2.CenterCrop(32), v2.PILToTensor()]
    expected = v2.Compose(steps)(picture)
    assert torch.equal(fitting().fit(picture), expected)
    assert torch.equal(fitting().load(saved(picture, "PNG")), expected)
    normalised = v2.Normalize(fitting().mean, fitting().std)(expected / 255)
    torch.testing.assert_close(fitting().normalize(expected[None])[0], normalised)


def test_a_thin_strip_is_not_enlarged_whole():
    strip = Image.new("RGB", (2_000_000, 1), ORANGE)
    assert fitting(224, 256).load(strip)[:, 0, 0].tolist() == list(ORANGE)


def test_preprocessing_survives_json():
    assert Preprocessing.from_dict(fitting().to_dict()) == fitting()
