"""A Hugging Face backbone gets what its own processor would give it."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from onward.engine.errors import UserError
from onward.tasks.images.model.backbones.processor import imitate
from onward.tasks.images.model.network import Network
from onward.tasks.images.preprocessing import Preprocessing
from tests.tasks.images.model.hugging_face import TRANSFORMER, new_task, save_model

COLOURS = np.random.default_rng(0).integers(0, 256, (4, 4, 3), dtype=np.uint8)
PHOTO = Image.fromarray(COLOURS).resize((150, 150), Image.Resampling.BICUBIC)
SQUARE = {"height": 64, "width": 64}
CROPPED = {"size": {"shortest_edge": 72}, "crop_size": SQUARE}
VIT = TRANSFORMER | {"intermediate_size": 16, "patch_size": 16}
MAE = VIT | {"model_type": "vit_mae", "image_size": 64}
SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4}
MODELS = {
    "EfficientNet": (
        {"model_type": "efficientnet", "width_coefficient": 0.1, "depth_coefficient": 0.1}
        | {"hidden_dim": 128},
        ("EfficientNet", {"size": SQUARE, "include_top": True}),
    ),
    "MobileViT": (
        {"model_type": "mobilevit", "hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
        ("MobileViT", CROPPED),
    ),
    "ViT-MAE": (MAE, ("ViT", {"size": SQUARE})),
    "NaFlex": (
        VIT | {"model_type": "siglip2_vision_model", "num_patches": 16},
        ("Siglip2", {"max_num_patches": 16}),
    ),
}


def processor_of(kind, options):
    return getattr(transformers, f"{kind}ImageProcessor")(**options)


@pytest.mark.parametrize("name", MODELS)
def test_features_are_those_of_the_librarys_own_pipeline(tmp_path, images, name):
    config, processor = MODELS[name][0], processor_of(*MODELS[name][1])
    model = save_model(tmp_path, config, processor)
    model.config.mask_ratio = 0.0

    def theirs(image):
        output = model(**processor(images=image, return_tensors="pt"))
        return output.last_hidden_state[:, 0] if name == "ViT-MAE" else output.pooler_output

    words = (f"model.name={tmp_path}", "data.image_size=64", "finetune=partial")
    builder = new_task(images, *words).builder
    assert (builder.prefix is None) == (name == "MobileViT")  # whose blocks see several rows
    network, preprocessing = builder.network.eval(), builder.spec.preprocessing
    batch = preprocessing.normalize(torch.stack([preprocessing.fit(PHOTO)] * 3))
    *taps, ours = network.feature_parts(batch)

    # Resizers round differently, by far less than an image in other colours differs.
    wrong = (theirs(Image.merge("RGB", PHOTO.split()[::-1])) - theirs(PHOTO)).norm()
    assert (ours[0] - theirs(PHOTO)).norm() < 0.05 * wrong
    assert taps and all(len(tap) == 3 for tap in taps)
    assert torch.equal(network(batch), network(batch))


def test_each_images_taps_are_its_own_where_a_block_sees_it_as_several_rows(tmp_path, images):
    config, processor = MODELS["MobileViT"]
    save_model(tmp_path, config, processor_of(*processor))
    words = (f"model.name={tmp_path}", "data.image_size=64", "model.taps=20")
    network, batch = new_task(images, *words).builder.network.eval(), torch.rand(3, 3, 64, 64)
    assert any(".transformer." in tap for tap in network.taps)
    alone = torch.cat([network.features(image[None]) for image in batch])
    torch.testing.assert_close(network.features(batch), alone, rtol=1e-3, atol=1e-3)


def test_a_stored_masked_autoencoder_keeps_its_mask_and_says_so(caplog):
    stored = {"library": "transformers", "name": "mae", "image_size": 64}
    network = Network(stored | {"config": MAE | {"mask_ratio": 0.75}}, 3).eval()
    batch = torch.rand(2, 3, 64, 64)
    assert not torch.equal(network(batch), network(batch))
    assert "75% of each image hidden" in caplog.text


def test_the_usual_size_gives_way_to_one_that_the_backbone_takes(tmp_path, images):
    processor = transformers.ViTImageProcessor()
    save_model(tmp_path / "swin", SWIN, processor)
    save_model(tmp_path / "vit", VIT | {"model_type": "vit"}, processor)
    tasks = [new_task(images, f"model.name={tmp_path / name}") for name in ("swin", "vit")]
    assert [task.config.data.image_size for task in tasks] == [224, 64]


@pytest.mark.parametrize(
    ("kind", "options", "size", "resize"),
    [
        ("Bit", {"size": {"shortest_edge": 256}}, 224, 256),  # DINOv2's
        ("ConvNext", {"size": {"shortest_edge": 224}}, 224, 256),
        ("ConvNext", {"size": {"shortest_edge": 384}}, 384, 384),  # it ignores crop_pct here
        ("Levit", {}, 224, 256),  # which no setting states
    ],
)
def test_the_crop_is_the_processors_and_its_numbers_are_not_rounded(kind, options, size, resize):
    processor = processor_of(kind, options)
    stated = tuple(processor.image_mean), tuple(processor.image_std)
    assert imitate(kind, processor, 224) == (Preprocessing(size, resize, "bicubic", *stated), False)


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        ("Bit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}, "it pads images"),
        ("Vivit", {}, "one array of pixels an image"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(kind, options, said):
    with pytest.raises(UserError, match=rf"(?s){said}.*model\.backbone"):
        imitate(kind, processor_of(kind, options), 224)
