import pytest

from onward.tasks.images import defaults
from onward.tasks.images.defaults import BACKBONE, Situation
from onward.tasks.images.model.backbones import BackboneSpec
from onward.tasks.images.preprocessing import Preprocessing

DINOV2 = BackboneSpec({}, Preprocessing(224, 256, "bicubic", (0.5,) * 3, (0.5,) * 3), stride=14)


@pytest.mark.parametrize(
    ("problem", "count", "size", "crop"),
    [
        ("multiclass", 100, 224, 0.875),
        ("multiclass", 2000, 112, 0.875),
        ("multilabel", 2000, 224, 1),
        ("regression", 2000, 224, 1),
        ("regression", 8000, 112, 1),
    ],
)
def test_labels_and_amounts_get_more_pixels_and_no_margin(problem, count, size, crop):
    situation = Situation(count, 500, "cpu", problem=problem)
    assert defaults.image_size(situation, BACKBONE, DINOV2, trained=True) == size
    assert defaults.crop(situation, DINOV2, size) == crop
    assert defaults.tap_spread(situation, BACKBONE) == (problem == "regression")
