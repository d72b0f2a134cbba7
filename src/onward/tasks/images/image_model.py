"""From images to answers, in batches, for a network that runs in torch or in onnxruntime."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Self

import numpy as np

from onward.config.settings import Recall
from onward.engine.errors import UserError
from onward.inference.answers import Answer
from onward.inference.onnx_program import usual_threads
from onward.inference.predictor import Item, Outcome, TooLarge, in_batches
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.inputs import as_source, each_image, pixel_count
from onward.tasks.images.operating_point import Decision, in_words
from onward.tasks.images.preprocessing import Preprocessing
from onward.tasks.images.standalone import References


@dataclass(frozen=True)
class Fitted:
    """An image that is decoded and cut to size: uint8, HWC."""

    pixels: np.ndarray


class ImageModel(ABC):
    preprocessing: Preprocessing
    references: References | None

    def predict(
        self, images: Any, top_k: int = 1, batch_size: int = 32, reject: float | None = None
    ) -> list[Any]:
        """One answer for each image.

        An image is a path, a file's bytes, a PIL image, a (height, width, 3) array or a
        (3, height, width) tensor. A folder, a batch or a list stands for all that it holds.
        """
        if min(top_k, batch_size) < 1:
            raise UserError("top_k and batch_size must be at least 1.", "Leave them out.")
        judge = self if reject is None else self.rejecting(reject)
        answers: list[Answer] = []
        for batch, outcomes in judge.classify(in_batches(each_image(images), batch_size), top_k):
            for image, outcome in zip(batch, outcomes, strict=True):
                answer = _readable(outcome, image, len(answers))
                answers.append(replace(answer, path=_path(image)))
        return answers

    def embed(self, images: Any, batch_size: int = 32) -> np.ndarray:
        """What the head reads of each image: float32, (images, features)."""
        if batch_size < 1:
            raise UserError("batch_size must be at least 1.", "Leave it out.")
        loaded = (self.pixels(p, place) for place, p in enumerate(each_image(images)))
        parts = [self._features(np.stack(batch)) for batch in in_batches(loaded, batch_size)]
        blank = np.zeros((1, *self.preprocessing.shape, 3), np.uint8)
        return np.concatenate(parts or [self._features(blank)[:0]])

    def classify(
        self, batches: Iterable[list[Any]], top_k: int = 1
    ) -> Iterator[tuple[list[Any], list[Outcome]]]:
        """Each batch with its outcomes. The next batch is decoded while this one is scored."""
        with ThreadPoolExecutor(usual_threads()) as pool:
            decoding = ((batch, pool.map(self._load, batch)) for batch in batches)
            current = next(decoding, None)
            while current is not None:
                (batch, loads), current = current, next(decoding, None)
                yield batch, self._outcomes(list(loads), top_k)

    def prepare(self, content: bytes, most_pixels: int) -> Fitted | Exception:
        if (count := pixel_count(content)) > most_pixels:
            return TooLarge(f"{count / 1e6:.1f} megapixels; the limit is {most_pixels / 1e6:g}")
        return self._load(content)

    def pixels(self, image: Any, place: int = 0) -> np.ndarray:
        """The pixels that the model sees: uint8, HWC."""
        return _readable(self._load(image), image, place).pixels

    def rejecting(self, share: float) -> Self:
        if self.references is None:
            raise UserError(
                "reject= needs the features of training images, and this model has none. An "
                "ImageClassifier's validated checkpoints have them, and so do their exports, "
                "except for programs with your own `forward`.",
                "Use ckpt_path=best, or a safetensors export. If that has none, train with "
                "model.weights=RUN model.references=2048.",
            )
        try:
            return replace(self, most_novel=self.references.threshold(share))  # type: ignore[type-var]
        except ValueError as error:
            raise UserError(str(error), "Change it, or validate on more images.") from None

    def operating_point(self) -> list[str]:
        return in_words(self.decision)

    @property
    @abstractmethod
    def decision(self) -> Decision | None: ...

    @abstractmethod
    def with_recall(self, recall: Recall) -> Self:
        """The same model, with the thresholds for `recall`. None keeps those that it has."""

    @abstractmethod
    def _answers(self, pixels: np.ndarray, top_k: int) -> Iterator[Answer]:
        """For a uint8 batch, channels last."""

    @abstractmethod
    def _features(self, pixels: np.ndarray) -> np.ndarray: ...

    def _load(self, image: Any) -> Fitted | UnreadableImage:
        if isinstance(image, Fitted):
            return image
        try:
            reduced = self.preprocessing.reduced(as_source(image, self.preprocessing.sensor))
        except UnreadableImage as reason:
            return reason
        return Fitted(self.preprocessing.pixels(reduced))

    def _outcomes(self, loaded: list[Fitted | UnreadableImage], top_k: int) -> list[Outcome]:
        pixels = [item.pixels for item in loaded if isinstance(item, Fitted)]
        answers = self._answers(np.stack(pixels), top_k) if pixels else iter(())
        return [next(answers) if isinstance(item, Fitted) else item for item in loaded]


def no_features() -> UserError:
    return UserError(
        "This model gives no features: it is a module of your own, a program with your `forward`, "
        "or an early TorchScript export.",
        "Use its checkpoint or a safetensors export, or call your module's own layers.",
    )


def _path(image: Any) -> str | None:
    return fspath(image) if isinstance(image, str | PathLike) else None


def _readable(outcome: Item | Exception, image: Any, place: int) -> Item:
    if isinstance(outcome, Exception):
        raise UserError(
            f"Image {_path(image) or place} cannot be read: {outcome}",
            "Repair it or leave it out.",
        ) from outcome
    return outcome
