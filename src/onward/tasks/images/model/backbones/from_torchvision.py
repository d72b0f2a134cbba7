"""`torchvision/ARCHITECTURE` or `torchvision/ARCHITECTURE.WEIGHTS`."""

from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from onward.engine.errors import require_choice
from onward.tasks.images.model.backbones import BackboneSpec, fetching, small_cnn
from onward.tasks.images.preprocessing import Preprocessing, Size


def look_up(name: str) -> BackboneSpec:
    full_name, _, tag = name.partition(".")
    classifiers = [f"torchvision/{model}" for model in models.list_models(models)]
    require_choice("model.name", full_name, classifiers)
    model = full_name.removeprefix("torchvision/")
    choices = models.get_model_weights(model).__members__
    tag = tag.upper() or "DEFAULT"
    require_choice("model.name", f"{full_name}.{tag}", [f"{full_name}.{key}" for key in choices])
    expected = choices[tag].transforms()
    preprocessing = Preprocessing(
        expected.crop_size[0],
        expected.resize_size[0],
        expected.interpolation.value,
        tuple(expected.mean),
        tuple(expected.std),
    )
    config = {"model": model, "weights": choices[tag].name}
    return BackboneSpec(config, preprocessing, stride=32, fixed_size=True)


def build(name: str, config: dict[str, Any], size: Size, pretrained: bool) -> nn.Module:
    architecture = config["model"]
    if pretrained:
        weights = models.get_model_weights(architecture)[config["weights"]]
        with fetching(name, "TORCH_HOME"):
            model = models.get_model(architecture, weights=weights)
    else:
        model = models.get_model(architecture)
    if (
        isinstance(model, models.VisionTransformer)
        and isinstance(size, int)
        and model.image_size != size
    ):
        state = interpolate_embeddings(size, model.patch_size, model.state_dict())
        model = models.get_model(architecture, image_size=size)
        model.load_state_dict(state)
    _remove_classifiers(model)
    return model


def _remove_classifiers(model: Any) -> None:
    if hasattr(model, "aux_logits"):  # the Inception family has side heads
        model.aux_logits, model.transform_input = False, True
        for name in [name for name, _ in model.named_children() if "aux" in name.lower()]:
            setattr(model, name, None)
    layers = [n for n, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    model.set_submodule(layers[-1], nn.Identity())


features = small_cnn.features
