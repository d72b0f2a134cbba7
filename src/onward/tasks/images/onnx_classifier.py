"""What `onward.load` makes of an ONNX export: a Classifier that predicts without torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, Self

import numpy as np

from onward.config.settings import Recall
from onward.inference.answers import Answer, Labels, Prediction, Value
from onward.inference.onnx_program import OnnxProgram
from onward.inference.predictor import first_output
from onward.tasks.images import operating_point, standalone
from onward.tasks.images.image_model import ImageModel, no_features
from onward.tasks.images.preprocessing import Preprocessing

ANSWERS: dict[str, type[Answer]] = {
    "multiclass": Prediction,
    "multilabel": Labels,
    "regression": Value,
}


@dataclass(frozen=True, repr=False)
class OnnxClassifier(ImageModel):
    """Onward's decoder, and the arithmetic of the export's predict.py."""

    forward: OnnxProgram
    classes: list[str]
    preprocessing: Preprocessing
    description: dict[str, Any]
    references: standalone.References | None = None
    most_novel: float | None = None

    @classmethod
    def around(cls, forward: OnnxProgram, description: dict[str, Any]) -> Self:
        preprocessing = Preprocessing.from_dict(description["preprocessing"])
        kept = description.get("references")
        references = standalone.References(**kept) if kept else None
        return cls(forward, description["classes"], preprocessing, description, references)

    @property
    def decision(self) -> operating_point.Decision | None:
        return self.description.get("decision")

    @property
    def problem(self) -> str:
        return (self.description.get("objective") or {}).get("problem", "multiclass")

    @property
    def answer(self) -> type[Answer]:
        return ANSWERS[self.problem]

    def with_recall(self, recall: Recall) -> Self:
        if recall is None:
            return self
        shares = operating_point.wanted(recall, self.classes, self.problem)
        decision = operating_point.with_recall(self.decision, shares)
        return replace(self, description=self.description | {"decision": decision})

    def __getattr__(self, name: str) -> Any:
        """The rest of a Classifier, such as `logits` and `explain`, needs torch."""
        if name.startswith("_"):  # a notebook asks for many such names
            raise AttributeError(name)
        return getattr(self._in_torch, name)

    @cached_property
    def _in_torch(self) -> Any:
        torch, predictor = map(import_module, ("torch", "onward.tasks.images.predictor"))
        return predictor.Classifier.around(self.forward, self.description, torch.device("cpu"))

    def _features(self, pixels: np.ndarray) -> np.ndarray:
        if "module" in self.description["architecture"]:
            raise no_features()
        return self.forward.with_features(self._as_input(pixels))[1]

    def _answers(self, pixels: np.ndarray, top_k: int) -> Iterator[Answer]:
        if self.references is None or self.most_novel is None:
            outputs = first_output(self.forward(self._as_input(pixels)))
            known = [None] * len(pixels)
        else:
            outputs, features = self.forward.with_features(self._as_input(pixels))
            known = (self.references.novelty(features) <= self.most_novel).tolist()
        for output, is_known in zip(outputs, known, strict=True):
            yield self.answer(**standalone.answer(output, self.description, top_k), known=is_known)

    def _as_input(self, pixels: np.ndarray) -> np.ndarray:
        return standalone.normalized(pixels, self.description["preprocessing"])
