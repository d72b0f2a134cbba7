import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from onward.tasks.images.checks import audit
from onward.tasks.images.data.duplicates import agree_in_detail, copies, look_alike, thumbnail
from tests.tasks.images.data.building import build, names, photo, write_classes
from tests.tasks.images.data.solar_cells import cell


def test_copies_are_found_among_thousands():
    originals = np.stack([thumbnail(np.asarray(photo(n))) for n in range(2000)])
    noise = np.random.default_rng(0).normal(0, 1, originals[:20].shape)
    copies = (originals[:20] * 0.9 + noise).clip(0, 255).astype(np.uint8)
    assert look_alike(np.concatenate([originals, copies])) == [[n, 2000 + n] for n in range(20)]


def saved_again(image, side=300, quality=75):
    image.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


@pytest.mark.parametrize(
    ("other", "is_copy"),
    [
        (lambda: saved_again(cell(0), quality=50), True),
        (lambda: saved_again(cell(0), side=120), True),
        (lambda: ImageEnhance.Brightness(cell(0)).enhance(1.6), True),
        (lambda: cell(1), False),
        (lambda: saved_again(cell(1), side=200), False),
        (lambda: cell(0, is_cracked=True), False),
    ],
)
def test_a_copy_has_the_same_grain_and_no_crack(other, is_copy):
    assert agree_in_detail(cell(0).convert("RGB"), other().convert("RGB")) == is_copy


def test_parts_that_look_alike_are_kept_together_but_not_called_copies(tmp_path):
    write_classes(tmp_path, ["train", "val"], sound=3, cracked=3)
    cell(0, grain=3).save(tmp_path / "train/sound/cell.png")
    cell(1, grain=3).save(tmp_path / "val/sound/another.png")
    cell(2, is_cracked=True, grain=3).save(tmp_path / "val/cracked/third.png")
    saved_again(cell(0, grain=3), side=200).save(tmp_path / "val/sound/copy.jpg")
    data = build(tmp_path)
    images = data.selection.images
    assert list(Counter(p.original for p in images if p.original).values()) == [4]
    assert [image.name for image in images if image.is_unscored] == ["val/sound/copy.jpg"]
    assert "val/sound/another.png" in names(data, "val")
    (found,) = copies(images, data.image_sets["train"].cache)
    assert [image.name for image in found] == ["train/sound/cell.png", "val/sound/copy.jpg"]
    (leak,) = (finding for finding in audit(data) if finding.severity != "ok")
    assert sorted(leak.paths) == [str(tmp_path / image.name) for image in found]
