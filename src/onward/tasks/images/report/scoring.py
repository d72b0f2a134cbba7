"""A model's answer to each image, for report.html and for `eval report= predictions=`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from onward.engine.checkpoint.store import Store
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.run import Run
from onward.inference.predictor import first_output, in_batches
from onward.task import Findings, Recorder
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.heat_maps import heat_maps
from onward.tasks.images.objectives import Objective
from onward.tasks.images.objectives.multiclass import MOST_RANKED
from onward.tasks.images.report.evaluation import SCORED, Evaluation
from onward.tasks.images.report.predictions import MOST_IMAGES, Outputs, sample

EXPLAINED_AT_ONCE = 4  # gradients take as much memory as training does


class Scorer:
    """Runs `model` on the images of a data module, outside any Trainer."""

    def __init__(self, data: Any, model: Any, device: torch.device) -> None:
        self.data, self.splits, self.model, self.device = data, data.splits, model, device
        self.objective = objective_of(model, self.splits)

    def loader(self, split: str) -> DataLoader[Any]:
        loader = getattr(self.data, f"{split}_dataloader")()
        if len(loader.dataset) != len(self.splits.image_sets[split]):
            raise UserError(
                f"Your {split}_dataloader has other images than the split, so they have no names.",
                "Choose the images with data.labels or data.corrections instead.",
            )
        return loader

    def is_in_order(self, split: str) -> bool:
        """Only then does an output's place in a pass say which image it is for."""
        loader = self.loader(split)
        return isinstance(loader.sampler, SequentialSampler) and loader.batch_size is not None

    @torch.no_grad()
    def outputs(self, split: str, places: list[int]) -> Outputs:
        self.model.to(self.device).eval()
        own, data, batches = self.loader(split), self.data, []
        loader = DataLoader(own.dataset, 32, sampler=places, collate_fn=own.collate_fn)
        for batch in track(loader, "Scoring for the report", unit="batches"):
            batch = data.transfer_batch_to_device(batch, self.device, 0)
            images, labels, *_ = data.on_after_batch_transfer(batch, 0)
            batches.append((first_output(self.model(images)), labels))
        return Outputs.of(split, batches, places)

    def heat(self, images: list[Tensor]) -> Iterator[Tensor]:
        dtype = next(self.model.to(self.device).eval().parameters()).dtype
        for batch in in_batches(images, EXPLAINED_AT_ONCE):
            inputs = self.splits.normalize(torch.stack(batch).to(self.device)).to(dtype)
            yield from heat_maps(self.model, inputs, self.objective.evidence)


class Reporter(Callback):
    """Keeps the outputs of each validation that has a checkpoint, to spare the report a pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._validated: dict[int, Outputs] = {}
        self._batches: list[tuple[Tensor, Tensor]] = []
        self._scored: dict[int, Outputs] = {}

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if _are_logits(trainer, outputs, batch) and outputs.shape[1] <= MOST_RANKED:
            self._batches.append((outputs, batch[1]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            saved = Store(Run(Path(trainer.default_root_dir)).checkpoints).steps()
            kept = {*saved, max(self._validated, default=0)}  # which may still be being written
            self._validated = {step: v for step, v in self._validated.items() if step in kept}
            self._validated[trainer.global_step] = Outputs.of("val", self._batches)
            self._batches = []

    def outputs(self, scorer: Scorer, step: int, most: int | None = MOST_IMAGES) -> Outputs:
        """For the validation images. The scorer's model has the weights of `step`."""
        if step in self._validated and scorer.is_in_order("val"):
            return self._validated[step]
        places = sample(scorer.splits.image_sets["val"], most)
        if step not in self._scored or self._scored[step].places != places:
            self._scored[step] = scorer.outputs("val", places)
        return self._scored[step]


class ImageRecorder(Recorder):
    """Keeps the outputs of the pass that scores, where one process makes them and returns them."""

    def __init__(self, data: Any, evaluation: Evaluation) -> None:
        self.data, self.evaluation = data, evaluation
        self.batches: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.device = torch.device("cpu")

    def group_by(self, columns: str) -> None:
        self.evaluation.group_by(columns)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.device = trainer.strategy.root_device

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if _are_logits(trainer, outputs, batch):
            self.batches["test" if trainer.testing else "val"].append((outputs.cpu(), batch[1]))

    on_test_batch_end = on_validation_batch_end

    def findings(self, model: Any, step: int) -> Findings:
        scorer, pooled = Scorer(self.data, model, self.device), self.evaluation.out_of_fold
        answers = {"val": pooled} if pooled else {}
        for split in filter(scorer.splits.image_sets.get, SCORED):
            places, kept = list(range(len(scorer.loader(split).dataset))), self.batches[split]  # type: ignore[arg-type]
            is_whole = scorer.is_in_order(split) and sum(len(t) for _, t in kept) == len(places)
            answers[split] = Outputs.of(split, kept) if is_whole else scorer.outputs(split, places)
        return self.evaluation.findings(answers, scorer.objective, scorer.heat, step)


def objective_of(model: Any, splits: ImageSplits) -> Objective:
    """The model's own, which has the thresholds, if it has one."""
    own = getattr(model, "objective", None)
    return own if isinstance(own, Objective) else splits.objective


def _are_logits(trainer: Any, outputs: Any, batch: Any) -> bool:
    """Of the whole batch: one of several ranks sees only its share."""
    if not isinstance(batch, tuple | list):
        return False
    shape = len(batch[1]), len(trainer.datamodule.splits.classes)
    is_whole = trainer.world_size == 1 and not trainer.sanity_checking
    return is_whole and getattr(outputs, "shape", None) == shape
