"""A trained classifier, ready to name pictures."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from onward.engine.errors import UserError
from onward.inference.answers import Answer
from onward.inference.predictor import Forward, Outcome, Predictor, in_batches
from onward.tasks.images.data.decode import Source, UnreadablePicture
from onward.tasks.images.model.network import restore_network
from onward.tasks.images.objectives import Multiclass, Objective, stored_objective
from onward.tasks.images.preprocessing import STEPS as CROP_STEPS
from onward.tasks.images.preprocessing import Preprocessing

LAST_STEP = "Stack as float32 (batch, 3, size, size)."
STEPS = (*CROP_STEPS, f"{LAST_STEP} {Multiclass.output}")


@dataclass(frozen=True, repr=False)
class Classifier(Predictor):
    STEPS = STEPS
    forward: Forward
    classes: list[str]
    preprocessing: Preprocessing
    device: torch.device
    objective: Objective = None  # type: ignore[assignment]

    restore = staticmethod(restore_network)

    @classmethod
    def around(cls, forward: Forward, description: dict[str, Any], device: torch.device) -> Self:
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        objective = stored_objective(description)
        return cls(forward, description["classes"], preprocessing, device, objective)

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", self.objective or Multiclass(self.classes))

    @property
    def answer(self) -> type[Answer]:
        return self.objective.answer

    @classmethod
    def steps(cls, description: dict[str, Any]) -> tuple[str, ...]:
        steps = Preprocessing.from_dict(description["preprocessing"]).steps()
        return (*steps, f"{LAST_STEP} {stored_objective(description).output}")

    @classmethod
    def as_trained(
        cls, description: dict[str, Any], state_dict: dict[str, Tensor]
    ) -> dict[str, Any]:
        objective = stored_objective(description)
        objective.load_state_dict({k: state_dict[f"objective.{k}"] for k in objective.state_dict()})
        return description | objective.description()

    def example(self, count: int) -> Tensor:
        """Smooth blotches, which tell networks apart better than noise: pooling evens noise out."""
        coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
        smooth = functional.interpolate(coarse, self.preprocessing.size, mode="bilinear")
        return self.preprocessing.normalize((smooth * 255).to(torch.uint8)).contiguous()

    def predict(
        self, images: Source | Iterable[Source], top_k: int = 1, batch_size: int = 32
    ) -> list[Any]:
        """One `answer` for each path, file content, PIL picture or (height, width, 3) array."""
        if min(top_k, batch_size) < 1:
            raise UserError("top_k and batch_size must be at least 1.", "Leave them out.")
        several_arrays = isinstance(images, np.ndarray) and images.ndim == 4
        single = isinstance(images, str | PathLike | bytes | Image.Image | np.ndarray)
        pictures: Iterable[Source] = [images] if single and not several_arrays else images  # type: ignore[list-item, assignment]
        predictions: list[Answer] = []
        for batch, outcomes in self.classify(in_batches(pictures, batch_size), top_k):
            for picture, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    name = picture if isinstance(picture, str | PathLike) else len(predictions)
                    raise UserError(
                        f"Picture {name} cannot be read: {outcome}", "Repair it or leave it out."
                    ) from outcome
                predictions.append(outcome)
        return predictions

    def classify(
        self, batches: Iterable[list[Source]], top_k: int = 1
    ) -> Iterator[tuple[list[Source], list[Outcome]]]:
        """Each batch with its outcomes. The next batch is decoded while this one is scored."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            decoding = ((batch, pool.map(self._load, batch)) for batch in batches)
            current = next(decoding, None)
            while current is not None:
                (batch, loads), current = current, next(decoding, None)
                yield batch, self._outcomes(list(loads), top_k)

    @torch.inference_mode()
    def logits(self, pictures: Tensor) -> Tensor:
        """From a uint8 batch that `preprocessing` has cut to size."""
        images = self.preprocessing.normalize(pictures.to(self.device))
        return self.forward(images.contiguous(memory_format=torch.channels_last)).float().cpu()

    def _load(self, picture: Source) -> Tensor | UnreadablePicture:
        if isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8 and not self.preprocessing.levels:
                return UnreadablePicture(f"an array must be uint8, not {picture.dtype}")
        elif not isinstance(picture, str | PathLike | bytes | Image.Image):
            return UnreadablePicture(f"a {type(picture).__name__} is not a path, bytes or picture")
        try:
            return self.preprocessing.load(picture)
        except UnreadablePicture as reason:
            return reason

    def _outcomes(self, loaded: list[Tensor | UnreadablePicture], top_k: int) -> list[Outcome]:
        pictures = [item for item in loaded if isinstance(item, Tensor)]
        predictions = self._predictions(pictures, top_k)
        return [next(predictions) if isinstance(item, Tensor) else item for item in loaded]

    def _predictions(self, pictures: list[Tensor], top_k: int) -> Iterator[Answer]:
        yield from self.objective.decode(self.logits(torch.stack(pictures)), top_k)
