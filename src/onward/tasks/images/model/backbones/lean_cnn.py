"""A network for images of about 28 pixels that learns in few epochs and few operations."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from onward.tasks.images.model.backbones import BackboneSpec, small_cnn
from onward.tasks.images.preprocessing import Size
from onward.tasks.images.standalone import sides

STAGES = [[32], [32, 64], [64, 96]]
HIDDEN = 192


class LeanCNN(nn.Module):
    """Ends in a linear layer over all places: on centred images, a mean learns more slowly."""

    def __init__(self, stages: list[list[int]], hidden: int, size: Size) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        narrow = 3
        for widths in stages:
            for place, wide in enumerate(widths, start=1):
                self.layers.append(_layer(narrow, wide, halve=place == len(widths)))
                narrow = wide
        places = math.prod(math.ceil(side / 2 ** len(stages)) for side in sides(size))
        self.linear = nn.Linear(narrow * places, hidden, bias=False)
        self.norm = nn.LayerNorm(hidden)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.linear(self.layers(images).flatten(1))).relu()


def _layer(narrow: int, wide: int, halve: bool) -> nn.Sequential:
    """Pooling comes first, which leaves the norm and the activation a quarter of the work."""
    return nn.Sequential(
        nn.Conv2d(narrow, wide, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
    )


def look_up(name: str) -> BackboneSpec:
    return replace(small_cnn.look_up(name), config={"stages": STAGES, "hidden": HIDDEN})


def build(name: str, config: dict[str, Any], size: Size, pretrained: bool) -> nn.Module:
    small_cnn.refuse_pretrained(name, pretrained)
    return LeanCNN(config["stages"], config["hidden"], size)


features = small_cnn.features
