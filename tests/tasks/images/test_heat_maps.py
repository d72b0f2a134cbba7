"""Heat maps, on images whose class is decided by one patch in a known place."""

import numpy as np
import pytest
import timm
import torch
from torch.nn.functional import cross_entropy

from onward.tasks.images.heat_maps import heat_maps, on_whole_image
from onward.tasks.images.objectives import Multiclass
from onward.tasks.images.preprocessing import Preprocessing

SIZE, PATCH = 32, 8
CHEQUER = torch.tensor([[2.0, -2.0], [-2.0, 2.0]]).repeat(PATCH // 2, PATCH // 2)
SMALL = {"num_classes": 4, "img_size": SIZE, "patch_size": 4, "embed_dim": 24}
MODELS = {
    "convolutional": lambda: timm.create_model(
        "resnet10t", num_classes=4, channels=(8, 8, 16, 16), output_stride=8
    ),
    "transformer": lambda: timm.models.VisionTransformer(
        **SMALL, depth=3, num_heads=2, reg_tokens=2
    ),
    "windowed": lambda: timm.models.SwinTransformer(
        **SMALL, depths=(2, 2), num_heads=(2, 2), window_size=4
    ),
}


def patched(count, classes=3):
    """Noise with a red, green or blue patch, and with a chequered one that decides nothing."""
    images, labels = 0.3 * torch.randn(count, 3, SIZE, SIZE), torch.randint(classes, (count,))
    masks = torch.zeros(count, SIZE, SIZE, dtype=torch.bool)
    for image, label, mask in zip(images, labels, masks, strict=True):
        (top, left), (y, x) = torch.randint(SIZE - PATCH + 1, (2, 2))
        image[:, y : y + PATCH, x : x + PATCH] += CHEQUER
        if label < 3:
            colour = 3 * torch.eye(3)[label] - 1
            image[:, top : top + PATCH, left : left + PATCH] = colour[:, None, None]
        mask[max(top - 2, 0) : top + PATCH + 2, max(left - 2, 0) : left + PATCH + 2] = True
    return images, labels, masks


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    torch.manual_seed(0)
    model = MODELS[request.param]()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(150):
        images, labels, _ = patched(16, classes=4)  # or one colour could be told by absence
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize("is_program", [False, True])
def test_the_hottest_place_is_on_the_patch_that_decides(model, is_program):
    torch.manual_seed(1)
    images, labels, masks = patched(20 if is_program else 100)  # covering is slow
    assert (model(images).argmax(1) == labels).float().mean() >= 0.95
    forward = model.forward if is_program else model
    heat = heat_maps(forward, images, Multiclass(["red", "green", "blue", "none"]).evidence)
    assert (heat.amax((1, 2)) == 1).all()
    hits = masks.flatten(1).gather(1, heat.flatten(1).argmax(1, keepdim=True))
    assert hits.float().mean() >= 0.85  # chance would give 0.15
    assert heat[masks].mean() > 3 * heat[~masks].mean()


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
@pytest.mark.parametrize("size", [(300, 120), (120, 300)])
def test_a_map_lies_where_its_pixels_came_from(fit, size):
    fitting = Preprocessing(56, 64, "bilinear", (), ()).with_options(fit, None, None)
    image = np.zeros((size[1], size[0], 3), np.uint8)
    y, x = size[1] // 2 - 40, size[0] // 2 + 10
    image[y : y + 30, x : x + 30] = 255
    heat = on_whole_image((fitting.load(image)[0] > 190).float(), size, fitting)
    assert heat.shape == image.shape[:2]
    assert np.argwhere(heat > 0.5).mean(0) == pytest.approx([y + 14.5, x + 14.5], abs=3)
