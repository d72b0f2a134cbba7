"""Telling whether a picture is like those that a model was trained on, from its features."""

import base64
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from onward.engine.errors import UserError

NEIGHBOURS = 5
CONTRAST = 2 / 3  # 0 judges by the distance alone, and 1 only by how it compares with other classes


@dataclass(frozen=True)
class References:
    """The features of some training pictures, and how novel validation pictures are beside them."""

    features: Tensor
    """int8, a row for each picture. Only a row's direction counts."""
    counts: list[int]
    """The rows of each class, in order. Without one class a picture, there is one count."""
    familiar: list[float]
    """The `novelty` of validation pictures, from the lowest."""

    @classmethod
    def of(cls, features: Tensor, groups: Tensor, validation: Tensor) -> Self:
        rows = features.float().nan_to_num()[groups.argsort(stable=True)]
        rows = (127 * rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-12)).round()
        references = cls(rows.to(torch.int8), groups.unique(return_counts=True)[1].tolist(), [])
        return replace(references, familiar=references.novelty(validation).sort().values.tolist())

    def novelty(self, features: Tensor) -> Tensor:
        """High for a picture that is far from its nearest class, and about as far from the next."""
        own = features[:, -self.features.shape[1] :]  # the backbone's output follows the taps
        distances = (1 - normalize(own.float().nan_to_num()) @ self._directions.T).clamp(min=1e-6)
        by_class = [
            part.topk(min(NEIGHBOURS, part.shape[1]), largest=False).values.mean(1)
            for part in distances.split(self.counts, dim=1)
        ]
        if len(by_class) == 1:
            return by_class[0]
        nearest, second = torch.stack(by_class).topk(2, dim=0, largest=False).values
        return nearest / second**CONTRAST

    def threshold(self, share: float) -> float:
        """The novelty that at most `share` of familiar pictures exceed (split conformal)."""
        if not 0 < share < 1:
            raise UserError(f"reject={share} is not a share between 0 and 1.", "Try reject=0.05.")
        count = len(self.familiar)
        place = math.ceil(round((count + 1) * (1 - share), 9))
        if place > count:
            raise UserError(
                f"reject={share} cannot be calibrated on {count} validation pictures.",
                f"Use reject={math.ceil(1e4 / (count + 1)) / 1e4} or more, or validate on more.",
            )
        return self.familiar[max(place, 1) - 1]

    def to_dict(self) -> dict[str, Any]:
        features = base64.b64encode(self.features.contiguous().numpy().tobytes()).decode()
        return {"features": features, "counts": self.counts, "familiar": self.familiar}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        flat = torch.frombuffer(bytearray(base64.b64decode(values["features"])), dtype=torch.int8)
        return cls(flat.view(sum(values["counts"]), -1), values["counts"], values["familiar"])

    @cached_property
    def _directions(self) -> Tensor:
        return normalize(self.features.float())
