"""A trained classifier, ready to name pictures."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from onward.engine.errors import UserError
from onward.inference.formats import Forward
from onward.tasks.images.data.decode import Source, UnreadablePicture
from onward.tasks.images.preprocessing import Preprocessing

Picture = Source | np.ndarray
Item = TypeVar("Item")


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    top: list[tuple[str, float]]
    """The `top_k` likeliest classes with their probabilities, `label` first."""


Outcome = Prediction | UnreadablePicture


@dataclass(frozen=True, repr=False)
class Classifier:
    forward: Forward
    classes: list[str]
    preprocessing: Preprocessing
    device: torch.device

    def predict(
        self, images: Picture | Iterable[Picture], top_k: int = 1, batch_size: int = 32
    ) -> list[Prediction]:
        """One prediction for each path, file content, PIL picture or (height, width, 3) array."""
        if min(top_k, batch_size) < 1:
            raise UserError("top_k and batch_size must be at least 1.", "Leave them out.")
        several_arrays = isinstance(images, np.ndarray) and images.ndim == 4
        single = isinstance(images, str | PathLike | bytes | Image.Image | np.ndarray)
        pictures: Iterable[Picture] = [images] if single and not several_arrays else images  # type: ignore[list-item, assignment]
        predictions: list[Prediction] = []
        for batch, outcomes in self.classify(in_batches(pictures, batch_size), top_k):
            for picture, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, UnreadablePicture):
                    name = picture if isinstance(picture, str | PathLike) else len(predictions)
                    raise UserError(
                        f"Picture {name} cannot be read: {outcome}", "Repair it or leave it out."
                    ) from outcome
                predictions.append(outcome)
        return predictions

    def classify(
        self, batches: Iterable[list[Picture]], top_k: int = 1
    ) -> Iterator[tuple[list[Picture], list[Outcome]]]:
        """Each batch with its outcomes. The next batch is decoded while this one is scored."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoding = ((b, [pool.submit(self._load, picture) for picture in b]) for b in batches)
            current = next(decoding, None)
            while current is not None:
                (batch, loads), current = current, next(decoding, None)
                yield batch, self._outcomes(loads, top_k)

    @torch.inference_mode()
    def logits(self, pictures: Tensor) -> Tensor:
        """From a uint8 batch that `preprocessing` has cut to size."""
        images = self.preprocessing.normalize(pictures.to(self.device))
        return self.forward(images.contiguous(memory_format=torch.channels_last)).float().cpu()

    def _load(self, picture: Picture) -> Tensor | UnreadablePicture:
        if isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8:
                return UnreadablePicture(f"an array must be uint8, not {picture.dtype}")
            picture = Image.fromarray(picture)
        if not isinstance(picture, str | PathLike | bytes | Image.Image):
            return UnreadablePicture(f"a {type(picture).__name__} is not a path, bytes or picture")
        try:
            return self.preprocessing.load(picture)
        except UnreadablePicture as reason:
            return reason

    def _outcomes(
        self, loads: list[Future[Tensor | UnreadablePicture]], top_k: int
    ) -> list[Outcome]:
        loaded = [load.result() for load in loads]
        predictions = self._predictions(
            [item for item in loaded if isinstance(item, Tensor)], top_k
        )
        return [next(predictions) if isinstance(item, Tensor) else item for item in loaded]

    def _predictions(self, pictures: list[Tensor], top_k: int) -> Iterator[Prediction]:
        best = self.logits(torch.stack(pictures)).softmax(1).topk(min(top_k, len(self.classes)))
        for indices, chances in zip(best.indices.tolist(), best.values.tolist(), strict=True):
            top = [(self.classes[i], chance) for i, chance in zip(indices, chances, strict=True)]
            yield Prediction(*top[0], top)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
