"""An nn.Module of the user's own, built from `model.backbone`."""

from typing import Any

from torch import Tensor, nn

from onward.config import build as components
from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import BackboneSpec
from onward.tasks.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, Size


def look_up(name: str) -> BackboneSpec:
    return BackboneSpec(
        {}, Preprocessing(224, 256, "bilinear", IMAGENET_MEAN, IMAGENET_STD), stride=8
    )


def build(name: str, config: dict[str, Any], size: Size, pretrained: bool) -> nn.Module:
    """With `pretrained`, its constructor is taken to load trained weights."""
    backbone = components.build(config, "model.backbone", {"image_size": size})
    if not isinstance(backbone, nn.Module):
        raise UserError(f"model.backbone={name} is not an nn.Module.", "Name a class that is one.")
    return backbone


def features(backbone: nn.Module, images: Tensor) -> Tensor:
    output = backbone(images.contiguous())  # not channels-last, which breaks `.view`
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        raise UserError(
            f"{type(backbone).__name__} does not return one tensor of features.",
            "Return (batch, features), (batch, tokens, features) or a channels-first feature map.",
        )
    return output if output.ndim == 2 else output.mean(1 if output.ndim == 3 else (2, 3))
