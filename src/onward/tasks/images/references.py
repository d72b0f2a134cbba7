"""Telling whether an image is like those that a model was trained on, from its features."""

import base64
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from onward.engine.errors import UserError

NEIGHBOURS = 3
CONTRAST = 2 / 3  # 0 judges by the distance alone, and 1 only by how it compares with other classes
KERNEL_WIDTH = 1 / 3.5  # of the median distance between two references
PENALTY = 0.1
MEMBERSHIP = 2  # its weight beside the logarithm of the remoteness
ROUNDING = 1e-3  # so the image that sets a threshold is known on every runtime


@dataclass(frozen=True)
class References:
    """The features of some training images, and how novel validation images are beside them."""

    features: Tensor
    """int8, a row for each image. Only a row's direction counts."""
    counts: list[int]
    """The rows of each class, in order. Without one class an image, there is one count."""
    familiar: list[float]
    """The `novelty` of validation images, from the lowest."""

    @classmethod
    def of(cls, features: Tensor, groups: Tensor, validation: Tensor) -> Self:
        rows = features.float().nan_to_num()[groups.argsort(stable=True)]
        rows = (127 * rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-12)).round()
        references = cls(rows.to(torch.int8), groups.unique(return_counts=True)[1].tolist(), [])
        return replace(references, familiar=references.novelty(validation).sort().values.tolist())

    def novelty(self, features: Tensor) -> Tensor:
        """Two opinions, each of which sees unknown classes that the other misses."""
        own = features[:, -self.features.shape[1] :]  # the backbone's output follows the taps
        distances = self._distances(normalize(own.float().nan_to_num().double()))
        return self._remoteness(distances).log() - MEMBERSHIP * self._membership(distances)

    def threshold(self, share: float) -> float:
        """The novelty that at most `share` of familiar images exceed (split conformal)."""
        if not 0 < share < 1:
            raise UserError(f"reject={share} is not a share between 0 and 1.", "Try reject=0.05.")
        count = len(self.familiar)
        place = math.ceil(round((count + 1) * (1 - share), 9))
        if place > count:
            raise UserError(
                f"reject={share} cannot be calibrated on {count} validation images.",
                f"Use reject={math.ceil(1e4 / (count + 1)) / 1e4} or more, or validate on more.",
            )
        return self.familiar[max(place, 1) - 1] + ROUNDING

    def to_dict(self) -> dict[str, Any]:
        features = base64.b64encode(self.features.contiguous().numpy().tobytes()).decode()
        return {"features": features, "counts": self.counts, "familiar": self.familiar}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        flat = torch.frombuffer(bytearray(base64.b64decode(values["features"])), dtype=torch.int8)
        return cls(flat.view(sum(values["counts"]), -1), values["counts"], values["familiar"])

    def _remoteness(self, distances: Tensor) -> Tensor:
        """High for an image that is far from its nearest class, and about as far from the rest."""
        by_class = torch.stack(
            [
                part.topk(min(NEIGHBOURS, part.shape[1]), largest=False).values.mean(1)
                for part in distances.split(self.counts, dim=1)
            ]
        )
        nearest = by_class.amin(0)
        if len(by_class) == 1:
            return nearest
        return nearest / ((by_class.sum(0) - nearest) / (len(by_class) - 1)) ** CONTRAST

    def _membership(self, distances: Tensor) -> Tensor:
        """Kernel ridge regression: about 1 amid a class, less between two, and 0 far from all."""
        width, weights = self._kernel_ridge
        return ((-distances / width).exp() @ weights).amax(1)

    def _distances(self, directions: Tensor) -> Tensor:
        """From float64, as float32 would round away those between very similar images."""
        return (1 - directions @ self._directions.T).float().clamp(min=1e-6)

    @cached_property
    def _kernel_ridge(self) -> tuple[Tensor, Tensor]:
        distances = self._distances(self._directions)
        width = (KERNEL_WIDTH * distances.median()).clamp(min=1e-4)  # above float32's rounding
        kernel = (-distances / width).exp() + PENALTY * torch.eye(len(distances))
        classes = torch.eye(len(self.counts)).repeat_interleave(torch.tensor(self.counts), dim=0)
        return width, torch.linalg.solve(kernel, classes)

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self.features.double())
