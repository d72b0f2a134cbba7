"""`teacher=RUN`: beside the labels, a student learns what the teacher sees in each training batch.

A teacher is sure of its own training images, so its logits say little more than their labels do.
Its features say more, and differ for every crop of an image.
"""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.stored import cannot_continue, with_defaults
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, missing_path
from onward.engine.text import some
from onward.inference.answers import Value
from onward.inference.loading import predictor_name, predictor_of, trained_network
from onward.tasks.images import defaults
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.augment import resized
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.history import RECORD
from onward.tasks.images.data.listing import ImageRecord, Listing
from onward.tasks.images.data.unlabeled import unlabeled_images
from onward.tasks.images.model.encoding import Encoder
from onward.tasks.images.model.network import PROJECTION, Network
from onward.tasks.images.review.features import encoder_for, features_of

WEIGHT = 5.0  # of the features' loss, against that of the labels
IMAGES_FOR_THE_MEAN = 128


class Projection(nn.Linear):
    """From the student's features to the teacher's, less their mean. No export has it."""

    mean: Tensor

    def __init__(self, student_width: int, teacher_width: int) -> None:
        super().__init__(student_width, teacher_width)
        self.register_buffer("mean", torch.zeros(teacher_width))

    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        likeness = nn.functional.cosine_similarity(self(student), teacher - self.mean)
        return (1 - likeness).mean()


class Teacher:
    def __init__(self, config: ImageConfig, splits: ImageSplits, listing: Listing) -> None:
        """`listing` is that of the student's data."""
        self.config, self.splits = config, splits
        if not Path(path := str(config.teacher)).exists():
            raise missing_path("teacher", Path(path))
        checkpoint = open_checkpoint(path)
        network = predictor_name(checkpoint) and trained_network(checkpoint)
        if not isinstance(network, Network):
            raise UserError(
                f"{path} cannot teach: it is no image classifier, or has a `forward` of its own.",
                "Give teacher= a run of Onward's ImageClassifier.",
            )
        kind, description = predictor_of(checkpoint)
        predictor: Any = kind.around(network, description, network.device)
        self.network, self.predictor, objective = network, predictor, predictor.objective
        if (objective.classes, objective.problem) != (splits.classes, splits.objective.problem):
            raise UserError(
                f"The teacher knows {some(objective.classes)}, and the data has "
                f"{some(splits.classes)}.",
                "Give data.root the data that the teacher was trained on.",
            )
        own = ImageConfig.parse(with_defaults(checkpoint.settings, ImageConfig))
        self.own_config = own.updated({"trainer.accelerator": config.trainer.accelerator})
        self.unlabeled = self._label(listing) if config.data.unlabeled else []

    def teach(self, model: Any, is_new: bool) -> None:
        """Add the features' loss to the module's own, so that any edited copy can be taught."""
        own_step, projection = model.training_step, model.get_submodule(PROJECTION)
        if is_new:
            images = self.splits.image_sets["train"]
            places = range(0, len(images), -(-len(images) // IMAGES_FOR_THE_MEAN))
            batches = torch.stack(list(map(images.plain, places))).split(self.encoder.chunk)
            projection.mean.copy_(torch.cat(list(map(self.features, batches))).mean(0))

        def training_step(batch: Any, batch_idx: int) -> Any:
            seen: list[Tensor] = []  # the images, after any mixup, and then their features

            def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
                seen.append(inputs[0])

            network = model.network
            with (
                network.register_forward_pre_hook(note),
                network.head.register_forward_pre_hook(note),
            ):
                output = own_step(batch, batch_idx)
            if len(seen) < 2:
                raise UserError(
                    "teacher= needs a training_step that calls `self.network(images)`.",
                    "Call it there or in `forward`, or leave teacher= out.",
                )
            images, features, *_ = seen
            wanted = self.features(self.splits.preprocessing.as_pixels(images.detach()))
            loss = WEIGHT * projection.loss(features, wanted.to(features))
            if isinstance(output, dict):
                return output | {"loss": output["loss"] + loss}
            return output + loss

        vars(model)["training_step"] = training_step

    def features(self, pixels: Tensor) -> Tensor:
        """Its backbone's output for a uint8 batch, on the CPU."""
        images = [resized(image, self.encoder.preprocessing.size) for image in pixels.cpu()]
        return self.encoder.encode(images, training=True)[:, -self.network.widths[-1] :]

    @cached_property
    def encoder(self) -> Encoder:
        own, name = self.predictor.preprocessing, self.network.architecture["name"]
        size = defaults.teaching_size(name, own.size, self.splits.preprocessing.size)
        return encoder_for(self.own_config, self.network, own.at(size, 1.0))

    @cached_property
    def description(self) -> dict[str, Any]:
        """For checkpoints. The digest stands for its weights and for the unlabeled images."""
        digest = hashlib.sha256(repr([(p.name, p.digest) for p in self.unlabeled]).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        width, count = self.network.widths[-1], len(self.unlabeled)
        return {"width": width, "unlabeled": count, "digest": digest.hexdigest()[:32]}

    def record(self) -> dict[str, Any]:
        """For the student's description. No later score may count an unlabeled image."""
        history = self.splits.selection.history.plus(self.unlabeled)
        return {"teacher": self.description, RECORD: history.packed()}

    @torch.no_grad()
    def _label(self, labelled: Listing) -> list[ImageRecord]:
        """Add the unlabeled images to the training set. It reads them in its own way."""
        images, cache = unlabeled_images(self.config.data, self.splits, labelled)
        (own_cache := cache.at(self.predictor.preprocessing)).warm(images)
        features = features_of(self.own_config, self.network, own_cache, images)
        labels = [
            repr(answer.value) if isinstance(answer, Value) else answer.label
            for rows in features.batches(torch.arange(len(images)))
            for answer in self.predictor.objective.decode(
                self.network.logits(rows.to(self.network.device)).cpu()
            )
        ]
        images = [image._replace(label=text) for image, text in zip(images, labels, strict=True)]
        self.splits.train_also_on(images, cache)
        return images


def require_same_teacher(
    config: ImageConfig, stored: dict[str, Any] | None, teacher: Teacher | None
) -> None:
    """`stored` is the description of the checkpoint that is resumed."""
    if not stored or (was := stored.get("teacher")) == (now := teacher and teacher.description):
        return
    if not (was and now and was["width"] == now["width"]):
        raise cannot_continue("the teacher")
    if not config.allow_data_change:
        raise UserError(
            f"The teacher in {config.teacher}, or the images of data.unlabeled, are not those that "
            "this run began with.",
            "Put them back, give teacher= the checkpoint that was its best then, or add "
            "allow_data_change=true.",
        )
