import importlib
import os
import subprocess
import sys

import pytest
import torch
import torchvision
import transformers
from PIL import Image

from onward.engine import console
from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import library, library_name
from onward.tasks.images.model.network import Network
from tests.tasks.images.model.networks import make_network, random_images

PHOTO = Image.merge(
    "RGB", [Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), q) for q in (9, 30, 99)]
)


def pretrained(name, size=None):
    source = library_name(name)
    card = library(source).look_up(name)
    architecture = {"library": source, "name": name, "config": card.config}
    architecture["image_size"] = size or card.preprocessing.size
    return Network(architecture, 3, pretrained=True).eval(), card.preprocessing


def test_torchvision_weights_come_from_its_cache_with_their_own_transforms(tmp_path, monkeypatch):
    weights = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V2  # resizes to 232, not 256
    original = torchvision.models.mobilenet_v2().eval()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), tmp_path / "hub/checkpoints" / weights.url.split("/")[-1])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    network, preprocessing = pretrained("torchvision/mobilenet_v2")

    torch.testing.assert_close(
        network.backbone.features.state_dict(), original.features.state_dict()
    )
    ours = preprocessing.normalize(preprocessing.fit(PHOTO))
    torch.testing.assert_close(ours, weights.transforms()(PHOTO))
    assert network.head.in_features == 1280
    older = library("torchvision").look_up("torchvision/mobilenet_v2.IMAGENET1K_V1")
    assert (preprocessing.resize, older.preprocessing.resize) == (232, 256)


def test_a_damaged_torchvision_file_is_explained(tmp_path, monkeypatch):
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    (tmp_path / "hub/checkpoints" / url.split("/")[-1]).write_bytes(b"cut")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(UserError, match=r"(?s)Could not load.*TORCH_HOME"):
        pretrained("torchvision/squeezenet1_1")


@pytest.fixture
def saved_vit(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        intermediate_size=16,
        image_size=32,
        patch_size=8,
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3], resample=3
    ).save_pretrained(tmp_path)
    return model


def test_a_hugging_face_model_gives_what_its_own_classifier_reads(tmp_path, saved_vit):
    network, preprocessing = pretrained(str(tmp_path))
    logits = saved_vit.classifier(network.features(random_images()))
    torch.testing.assert_close(logits, saved_vit(random_images()).logits)
    assert (preprocessing.size, preprocessing.resize) == (32, 32)
    assert (preprocessing.mean, preprocessing.interpolation) == ((0.1, 0.2, 0.3), "bicubic")
    assert pretrained(str(tmp_path), size=48)[0](random_images(size=48)).shape == (4, 3)


def test_a_file_that_lacks_weights_is_refused(tmp_path, saved_vit):
    saved_vit.config.num_hidden_layers = 3
    saved_vit.config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="holds no weights for 16 tensors"):
        pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("timm/resnet18.a1_in1", "timm/resnet18.a1_in1k"),
        ("timm/resnet18x", "timm/resnet18"),
        ("torchvision/resnett50", "torchvision/resnet50"),
        ("torchvision/resnet50.IMAGENET1K_V", "torchvision/resnet50.IMAGENET1K_V2"),
    ],
)
def test_a_mistyped_name_gets_the_nearest(name, nearest):
    with pytest.raises(UserError, match=rf"Did you mean {nearest}\?"):
        library(library_name(name)).look_up(name)


def test_images_too_small_for_the_backbone_are_refused():
    with pytest.raises(UserError, match=r"(?s)8 px.*data\.image_size"):
        make_network("torchvision/squeezenet1_1", size=8)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["resnet18", "dinov2_small"])
def test_a_failed_download_says_what_to_do_and_trains_nothing(model, images, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", "from onward.cli import main; raise SystemExit(main())"]
    command += ["train", f"model={model}", f"data.root={images}"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "Could not load the pretrained model" in done.stderr and "model.weights" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.slow
def test_dinov2_is_preprocessed_as_its_own_processor_does():
    name = "facebook/dinov2-small"
    network, preprocessing = pretrained(name)
    theirs = transformers.AutoImageProcessor.from_pretrained(name)(PHOTO, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**theirs).pooler_output
    ours = network.features(preprocessing.normalize(preprocessing.fit(PHOTO))[None])
    assert torch.cosine_similarity(ours, expected).item() > 0.99


@pytest.mark.parametrize("in_command", [False, True])
def test_transformers_is_silenced_in_a_command_only(monkeypatch, in_command):
    import transformers

    calls = []
    for name in ("set_verbosity_error", "disable_progress_bar"):
        monkeypatch.setattr(transformers.logging, name, lambda: calls.append(1))
    monkeypatch.setattr(console, "owns_process", in_command)
    source = importlib.reload(library("transformers"))
    config = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 8}
    source.build("tiny", config, 32, pretrained=False)
    assert len(calls) == 2 * in_command
