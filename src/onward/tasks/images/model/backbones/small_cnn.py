"""A small convolutional network for training from scratch on small images."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import BackboneSpec
from onward.tasks.images.preprocessing import Preprocessing, Size

WIDTHS = (32, 64, 128)


class SmallCNN(nn.Module):
    """Stages of two convolutions, each stage at half the resolution of the one before."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.stages = nn.Sequential(_stage(3, widths[0], halve=False))
        for narrow, wide in pairwise(widths):
            self.stages.append(_stage(narrow, wide, halve=True))

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images).mean((2, 3))


def _stage(narrow: int, wide: int, halve: bool) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            pool=nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),
            conv1=nn.Conv2d(narrow, wide, 3, padding=1, bias=False),
            norm1=nn.BatchNorm2d(wide),
            act1=nn.ReLU(inplace=True),
            conv2=nn.Conv2d(wide, wide, 3, padding=1, bias=False),
            norm2=nn.BatchNorm2d(wide),
            act2=nn.ReLU(inplace=True),
        )
    )


def look_up(name: str) -> BackboneSpec:
    preprocessing = Preprocessing(32, 32, "bilinear", (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))
    return BackboneSpec({"widths": list(WIDTHS)}, preprocessing, stride=4)


def build(name: str, config: dict[str, Any], size: Size, pretrained: bool) -> nn.Module:
    refuse_pretrained(name, pretrained)
    return SmallCNN(config["widths"])


def refuse_pretrained(name: str, pretrained: bool) -> None:
    if pretrained:
        raise UserError(
            f"{name} has no pretrained weights.",
            "Leave model.pretrained out, or choose model=resnet18 or model=dinov2_small.",
        )


def features(backbone: nn.Module, images: Tensor) -> Tensor:
    return backbone(images)
