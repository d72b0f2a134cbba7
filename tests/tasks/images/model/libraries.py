"""Small real networks, and the models that people's own loops train."""

import timm
import torch
import transformers
from torchvision import models

from onward.tasks.images.model.network import Network

CLASSES = ["ant", "bee", "cat"]
SIZE = 32
VIT = {
    "model_type": "vit",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIZE,
    "patch_size": 8,
}
CONFIGS = {
    "timm": {"model": "test_resnet", "needs_size": False},
    "torchvision": {"model": "shufflenet_v2_x0_5"},
    "transformers": VIT,
}


def our_network(library="timm", classes=CLASSES, **changes):
    architecture = {"library": library, "name": library, "config": CONFIGS[library]}
    return Network(architecture | {"image_size": SIZE} | changes, len(classes)).eval()


def their_model(library="timm", class_count=3):
    """The library's own classifier, with every tensor away from its initial value."""
    if library == "timm":
        model = timm.create_model("test_resnet", num_classes=class_count)
    elif library == "torchvision":
        model = models.shufflenet_v2_x0_5(num_classes=class_count)
    else:
        config = transformers.AutoConfig.for_model(**VIT, num_labels=class_count)
        model = transformers.ViTForImageClassification(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.05)
    return model.eval()


def batch(count=2):
    return torch.randn(count, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))


def logits(model):
    with torch.no_grad():
        output = model(batch())
    return getattr(output, "logits", output)
