"""A trained classifier, ready to name images."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from onward.config.settings import Recall
from onward.inference.answers import Answer
from onward.inference.predictor import Forward, Predictor
from onward.tasks.images.data.decode import Source
from onward.tasks.images.heat_maps import heat_maps, on_whole_image, overlaid
from onward.tasks.images.image_model import ImageModel, no_features
from onward.tasks.images.inputs import as_source
from onward.tasks.images.model.network import restore_network
from onward.tasks.images.objectives import Multiclass, Objective, stored_objective
from onward.tasks.images.operating_point import Decision
from onward.tasks.images.preprocessing import STEPS as CROP_STEPS
from onward.tasks.images.preprocessing import Preprocessing, memory_format
from onward.tasks.images.standalone import References

OVERLAY_SIDE = 640
LAST_STEP = "Stack as float32 (batch, 3, size, size)."
STEPS = (*CROP_STEPS, f"{LAST_STEP} {Multiclass.output}")
DECISION_STEPS = (
    "For calibrated probabilities, divide the logits by `decision.temperature` before the softmax "
    "or the sigmoid.",
    "A class in `decision.thresholds` is given exactly if its calibrated probability is at least "
    "its entry there.",
)


@dataclass(frozen=True, repr=False)
class Classifier(ImageModel, Predictor):
    STEPS = STEPS
    SCRIPT = Path(__file__).with_name("standalone.py")
    forward: Forward
    classes: list[str]
    preprocessing: Preprocessing
    device: torch.device
    objective: Objective = None  # type: ignore[assignment]
    references: References | None = None
    most_novel: float | None = None
    """An image whose novelty is above this is not `known`."""

    @staticmethod
    def restore(description: dict[str, Any], state_dict: dict[str, Tensor]) -> nn.Module:
        if "module" not in description["architecture"]:
            return restore_network(description, state_dict)
        from onward.tasks.images.model.own_forward import restore_module  # it imports Lightning

        return restore_module(description, state_dict)

    @classmethod
    def around(cls, forward: Forward, description: dict[str, Any], device: torch.device) -> Self:
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        objective = stored_objective(description)
        objective.decision = description.get("decision")
        classifier = cls(forward, description["classes"], preprocessing, device, objective)
        if references := description.get("references"):
            return replace(classifier, references=References(**references))
        return classifier

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """What `onward.load` makes of an ONNX export counts as one too."""
        return (cls is Classifier and issubclass(other, ImageModel)) or NotImplemented

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", self.objective or Multiclass(self.classes))

    @property
    def answer(self) -> type[Answer]:
        return self.objective.answer

    @property
    def decision(self) -> Decision | None:
        return self.objective.decision

    def with_recall(self, recall: Recall) -> Self:
        if recall is None:
            return self
        (objective := copy.deepcopy(self.objective)).aim_at(recall)
        objective.decide(self.decision)
        return replace(self, objective=objective)

    @classmethod
    def steps(cls, description: dict[str, Any]) -> tuple[str, ...]:
        steps = Preprocessing.from_dict(description["preprocessing"]).steps()
        is_square = isinstance(description["preprocessing"]["size"], int)
        last = LAST_STEP if is_square else LAST_STEP.replace("size, size", "height, width")
        decided = DECISION_STEPS if description.get("decision") else ()
        return (*steps, f"{last} {stored_objective(description).output}", *decided)

    @classmethod
    def as_trained(
        cls, description: dict[str, Any], state_dict: dict[str, Tensor]
    ) -> dict[str, Any]:
        objective = stored_objective(description)
        objective.load_state_dict({k: state_dict[f"objective.{k}"] for k in objective.state_dict()})
        objective.aim_at(description.get("recall"))
        objective.decide(description.get("decision"))
        return description | objective.description() | {"decision": objective.decision}

    def example(self, count: int) -> Tensor:
        """Smooth blotches, which tell networks apart better than noise: pooling evens noise out."""
        coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
        smooth = functional.interpolate(coarse, self.preprocessing.shape, mode="bilinear")
        return self.preprocessing.normalize((smooth * 255).to(torch.uint8)).contiguous()

    def explain(self, image: Source) -> np.ndarray:
        """The evidence for the answer at each pixel: float32, (height, width), from 0 to 1."""
        heat = self._heat(image)
        sensor = self.preprocessing.sensor
        size = sensor.decode(as_source(image, sensor), at_least=sys.maxsize).size
        return on_whole_image(heat, size, self.preprocessing)

    def overlay(self, file: Source) -> Image.Image:
        heat = self._heat(file)
        image = self.preprocessing.sensor.decode(file, at_least=OVERLAY_SIDE).copy()
        image.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
        return overlaid(image, on_whole_image(heat, image.size, self.preprocessing))

    @torch.inference_mode()
    def logits(self, images: Tensor) -> Tensor:
        """From a uint8 batch that `preprocessing` has cut to size."""
        return self.checked_forward(self._as_input(images)).float().cpu()

    @torch.inference_mode()
    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if not (with_features := getattr(self.forward, "with_features", None)):
            raise no_features()
        outputs, features = with_features(self._as_input(images))
        return self.logits_in(outputs, len(images)).float().cpu(), features.float().cpu()

    def heat(self, images: Tensor) -> Tensor:
        """A map for each image of a uint8 batch."""
        return heat_maps(self.forward, self._as_input(images), self.objective.evidence)

    def _heat(self, image: Source) -> Tensor:
        return self.heat(_as_batch(self.pixels(image)[None]))[0]

    def _as_input(self, images: Tensor) -> Tensor:
        batch = self.preprocessing.normalize(images.to(self.device))
        return batch.contiguous(memory_format=memory_format())

    def _features(self, pixels: np.ndarray) -> np.ndarray:
        return self.logits_and_features(_as_batch(pixels))[1].numpy()

    def _answers(self, pixels: np.ndarray, top_k: int) -> Iterator[Answer]:
        if self.references is None or self.most_novel is None:
            yield from self.objective.decode(self.logits(_as_batch(pixels)), top_k)
            return
        logits, features = self.logits_and_features(_as_batch(pixels))
        known = (self.references.novelty(features.numpy()) <= self.most_novel).tolist()
        for answer, is_known in zip(self.objective.decode(logits, top_k), known, strict=True):
            yield replace(answer, known=is_known)


def _as_batch(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).movedim(-1, 1)
