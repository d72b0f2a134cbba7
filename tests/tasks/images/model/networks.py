"""Networks with random weights that need no download."""

import torch

from onward.tasks.images.model.backbones import library, library_name
from onward.tasks.images.model.freezing import FreezeSchedule, first_epochs
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import Network

SIZE = 32
TRANSFORMER = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4, "patch_size": 8}
HUGGING_FACE = {
    "hf/dinov2": {"model_type": "dinov2", "image_size": 64} | TRANSFORMER,
    "hf/vit": {"model_type": "vit", "image_size": 64, "intermediate_size": 32} | TRANSFORMER,
    "hf/resnet": {
        "model_type": "resnet",
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [2, 2],
    },
}
NAMES = [
    "small_cnn",
    "timm/test_resnet",
    "timm/test_vit",
    "timm/test_convnext",
    "torchvision/mobilenet_v3_small",
    *HUGGING_FACE,
]


def make_network(name="small_cnn", taps=0, size=SIZE, classes=3, **extras):
    source = library_name(name)
    config = HUGGING_FACE.get(name) or library(source).look_up(name).config
    torch.manual_seed(0)
    architecture = {"library": source, "name": name, "config": config, "image_size": size}
    network = Network(architecture | {"taps": taps} | extras, classes)
    with torch.no_grad():  # some blocks start as the identity, which would hide a skipped one
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return network


def make_plan(network, strategy, blocks=1, **options):
    if strategy == "lora":
        network.add_lora(rank=2, alpha=4)
    layers = [layer.name for layer in divide(network.backbone)]
    fixed = {name for name, p in network.backbone.named_parameters() if not p.requires_grad}
    return FreezeSchedule(first_epochs(strategy, layers, blocks, 1, 1), fixed=fixed, **options)


def random_images(count=4, size=SIZE):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(1))


def copy_state(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def changed_keys(before, after):
    return {key for key in before if not torch.equal(before[key], after[key])}
