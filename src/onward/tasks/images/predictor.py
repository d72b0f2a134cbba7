"""A trained classifier, ready to name pictures."""

import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from onward.engine.errors import UserError
from onward.inference.answers import Answer
from onward.inference.predictor import Forward, Item, Outcome, Predictor, in_batches
from onward.tasks.images.data.decode import Source, UnreadablePicture
from onward.tasks.images.heat_maps import heat_maps, on_whole_picture, overlaid
from onward.tasks.images.model.network import restore_network
from onward.tasks.images.objectives import Multiclass, Objective, stored_objective
from onward.tasks.images.preprocessing import STEPS as CROP_STEPS
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.references import References

OVERLAY_SIDE = 640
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
    references: References | None = None
    most_novel: float | None = None
    """A picture whose novelty is above this is not `known`."""

    restore = staticmethod(restore_network)

    @classmethod
    def around(cls, forward: Forward, description: dict[str, Any], device: torch.device) -> Self:
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        objective = stored_objective(description)
        classifier = cls(forward, description["classes"], preprocessing, device, objective)
        if references := description.get("references"):
            return replace(classifier, references=References.from_dict(references))
        return classifier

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
        self,
        images: Source | Iterable[Source],
        top_k: int = 1,
        batch_size: int = 32,
        reject: float | None = None,
    ) -> list[Any]:
        """One `answer` for each path, file content, PIL picture or (height, width, 3) array."""
        if min(top_k, batch_size) < 1:
            raise UserError("top_k and batch_size must be at least 1.", "Leave them out.")
        judge = self if reject is None else self.rejecting(reject)
        predictions: list[Answer] = []
        for batch, outcomes in judge.classify(in_batches(_each(images), batch_size), top_k):
            for picture, outcome in zip(batch, outcomes, strict=True):
                predictions.append(_readable(outcome, picture, len(predictions)))
        return predictions

    def embed(self, images: Source | Iterable[Source], batch_size: int = 32) -> np.ndarray:
        """What the head reads of each picture: float32, (pictures, features)."""
        if batch_size < 1:
            raise UserError("batch_size must be at least 1.", "Leave it out.")
        loaded = (_readable(self._load(p), p, place) for place, p in enumerate(_each(images)))
        parts = [self._with_features(torch.stack(b))[1] for b in in_batches(loaded, batch_size)]
        blank = torch.zeros(1, 3, *[self.preprocessing.size] * 2, dtype=torch.uint8)
        return torch.cat(parts or [self._with_features(blank)[1][:0]]).numpy()

    def explain(self, image: Source) -> np.ndarray:
        """The evidence for the answer at each pixel: float32, (height, width), from 0 to 1."""
        heat = self._heat(image)
        size = self.preprocessing.sensor.decode(image, at_least=sys.maxsize).size
        return on_whole_picture(heat, size, self.preprocessing)

    def overlay(self, file: Source) -> Image.Image:
        heat = self._heat(file)
        picture = self.preprocessing.sensor.decode(file, at_least=OVERLAY_SIDE).copy()
        picture.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
        return overlaid(picture, on_whole_picture(heat, picture.size, self.preprocessing))

    def rejecting(self, share: float) -> Self:
        if self.references is None:
            raise UserError(
                "reject= needs the features of training pictures, and this model has none. Only "
                "an ImageClassifier's validated checkpoints and their exports have them.",
                "Use ckpt_path=best. If that has none, train with model.weights=RUN "
                "model.references=2048.",
            )
        return replace(self, most_novel=self.references.threshold(share))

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
        return self.forward(self._as_input(pictures)).float().cpu()

    @torch.inference_mode()
    def _with_features(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        if not (with_features := getattr(self.forward, "with_features", None)):
            raise UserError(
                "This model gives no features: it is a module of your own, or an early "
                "TorchScript export.",
                "Call your module's own layers, or run `onward export` again.",
            )
        logits, features = with_features(self._as_input(pictures))
        return logits.float().cpu(), features.float().cpu()

    def _heat(self, image: Source) -> Tensor:
        inputs = self._as_input(_readable(self._load(image), image, 0)[None])
        return heat_maps(self.forward, inputs, self.objective.evidence)[0]

    def _as_input(self, pictures: Tensor) -> Tensor:
        images = self.preprocessing.normalize(pictures.to(self.device))
        return images.contiguous(memory_format=torch.channels_last)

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
        if self.references is None or self.most_novel is None:
            yield from self.objective.decode(self.logits(torch.stack(pictures)), top_k)
            return
        logits, features = self._with_features(torch.stack(pictures))
        known = (self.references.novelty(features) <= self.most_novel).tolist()
        for answer, is_known in zip(self.objective.decode(logits, top_k), known, strict=True):
            yield replace(answer, known=is_known)


def _each(images: Source | Iterable[Source]) -> Iterable[Source]:
    several_arrays = isinstance(images, np.ndarray) and images.ndim == 4
    single = isinstance(images, str | PathLike | bytes | Image.Image | np.ndarray)
    return [images] if single and not several_arrays else images  # type: ignore[list-item, return-value]


def _readable(outcome: Item | Exception, picture: Source, place: int) -> Item:
    if isinstance(outcome, Exception):
        name = picture if isinstance(picture, str | PathLike) else place
        raise UserError(
            f"Picture {name} cannot be read: {outcome}", "Repair it or leave it out."
        ) from outcome
    return outcome
