"""Pictures that are far from all the others, whatever their labels."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from onward.tasks.images.review.features import BATCH, Features

NEIGHBOURS = 5
MOST_COMPARED = 8192
FENCE = 1.5  # interquartile ranges above the third quartile, as in a box plot


def outliers(features: Features, originals: list[int]) -> list[tuple[int, float]]:
    """Places and distances, the farthest first. Copies share an original, and count as one."""
    firsts = {original: place for place, original in reversed(list(enumerate(originals)))}
    if len(firsts) <= 2 * NEIGHBOURS:
        return []
    first_copies = torch.tensor([firsts[original] for original in originals])
    order = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(0))
    compared = first_copies.unique()[order[:MOST_COMPARED]]

    def directions(batch: Tensor) -> Tensor:
        return normalize(batch[:, -features.widths[-1] :])

    others, parts = torch.cat([*map(directions, features.batches(compared))]), []
    batches = features.batches(torch.arange(len(originals)))
    for batch, own in zip(batches, first_copies.split(BATCH), strict=True):
        apart = (1 - directions(batch) @ others.T).where(own[:, None] != compared, torch.inf)
        parts.append(apart.topk(NEIGHBOURS, largest=False).values.mean(1))
    distances = torch.cat(parts)
    low, high = distances[compared].quantile(torch.tensor([0.25, 0.75]))
    places = distances.argsort(descending=True, stable=True)
    places = places[distances[places] > high + FENCE * (high - low)]
    return list(zip(places.tolist(), distances[places].tolist(), strict=True))
