"""Images of more than 8 bits or 3 bands, and images that are far from square."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import SPLITS
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.data.building import build, fitting, plain_pixels, write_classes

NOISE = np.random.default_rng(0)


def write_tiffs(root, values, **options):
    """`values(kind)` makes an image of the class `kind`, which is 0 or 1."""
    for kind in (0, 1):
        (root / str(kind)).mkdir(parents=True)
        for number in range(6):
            tifffile.imwrite(root / f"{kind}/{number}.tif", values(kind), **options)
    return root


def class_means(data):
    pixels, labels = plain_pixels(data), np.asarray(data.datasets["train"].labels)
    return [pixels[labels == kind].mean((0, 2, 3)) for kind in (0, 1)]


@pytest.mark.parametrize(("shape", "photometric"), [((24, 24, 3), "rgb"), ((24, 24), "minisblack")])
@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32"])
def test_a_narrow_range_survives_by_one_scale_for_the_set(root, shape, photometric, dtype):
    def values(kind):
        return (NOISE.integers(780, 880, shape) + 110 * kind).astype(dtype)

    data = build(write_tiffs(root, values, photometric=photometric))
    dark, bright = class_means(data)
    assert (bright - dark > 100).all()
    stored = Preprocessing.from_dict(data.description()["preprocessing"])
    first = data.selection.of("train")[0]
    assert (stored.load(root / first.name).numpy() == plain_pixels(data)[0]).all()


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_thirteen_bands_ask_for_a_choice_which_is_then_followed(root, planar):
    def values(kind):
        bands = NOISE.integers(700, 900, (24, 24, 13)).astype("uint16")
        bands[..., 3] += 1000 * kind
        return bands if planar == "contig" else bands.transpose(2, 0, 1)

    write_tiffs(root, values, photometric="minisblack", planarconfig=planar)
    with pytest.raises(UserError, match=r"13 bands(?s:.*)data.bands"):
        build(root)
    dark, bright = class_means(build(root, bands=[4, 3, 2]))
    assert (abs(bright - dark) > 100).tolist() == [True, False, False]
    with pytest.raises(UserError, match="13"):
        build(root, bands=[14, 3, 2])


def infrared(opacity):
    def values(kind):
        colour = np.array([200 * kind, 50, 50, opacity(kind)])
        return (NOISE.integers(0, 20, (24, 24, 4)) + colour).clip(0, 255).astype("uint8")

    return values


def test_infrared_is_not_taken_for_opacity(root):
    write_tiffs(
        root, infrared(lambda kind: 180 * kind), photometric="rgb", extrasamples=["unassalpha"]
    )
    dark, bright = class_means(build(root))
    assert (bright - dark).round(-1).tolist() == [200, 0, 0]
    assert class_means(build(root, bands=None))[0].min() > 240


def test_a_band_that_is_opacity_in_half_of_the_images_is_asked_about(root):
    write_tiffs(
        root, infrared(lambda kind: 255 * kind), photometric="rgb", extrasamples=["unassalpha"]
    )
    with pytest.raises(UserError, match=r"(?s)data.bands=\[1,2,3\].*data.bands=null"):
        build(root)


def test_flat_images_are_pointed_out(root, said):
    build(write_tiffs(root, lambda kind: NOISE.integers(3, 5, (24, 24), "uint8") + kind))
    assert "nearly flat" in said.text


def test_ordinary_photos_get_no_warning(root, said):
    build(write_classes(root, cat=4, dog=4))
    assert not [record for record in said.records if record.levelname == "WARNING"]


def write_strips(root):
    """Grey, but for a red end and a blue end."""
    strip = np.full((40, 160, 3), 100, "uint8")
    strip[:, :20], strip[:, -20:] = (255, 0, 0), (0, 0, 255)
    for name in (f"{split}/{kind}/{n}.png" for split in SPLITS for kind in "ab" for n in "01"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        strip[:, 60:100] = NOISE.integers(50, 150, (40, 40, 1))  # or they would be copies
        Image.fromarray(strip).save(root / name)
    return root


def has_both_ends(image):
    return bool(image[0].max() > 200 and image[2].max() > 200)


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_pad_and_squash_keep_the_ends_in_training_and_prediction(root, fit):
    whole = fit != "crop"
    data = build(write_strips(root), preprocessing=fitting(32, 32), fit=fit, augment="standard")
    stored = Preprocessing.from_dict(data.description()["preprocessing"])
    seen = [data.datasets["val"][0][0], stored.load(root / "val/a/0.png")]
    assert (seen[0] == seen[1]).all()
    seen += [data.datasets["train"][0][0] for _ in range(20)]
    assert set(map(has_both_ends, seen)) == {whole}
    assert stored.share_seen(40, 160) == pytest.approx(1 if whole else 0.25)
