"""A model's answer to each image, for report.html and for `eval report= predictions=`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.inference.answers import Value
from onward.inference.predictor import first_output, in_batches
from onward.task import Findings, Recorder
from onward.tasks.images.data.datasets import ImageDataset, ImageSplits
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.heat_maps import heat_maps
from onward.tasks.images.objectives import Objective
from onward.tasks.images.report.predictions import Outputs, Predictions, as_rows, sample
from onward.tasks.images.report.sections import (
    TEMPLATE,
    Heat,
    augmented,
    class_sections,
    dense_sections,
    standard_error,
)

SPLIT_NAMES = {"val": "validation", "test": "test"}
EXPLAINED_AT_ONCE = 4  # gradients take as much memory as training does


class Scorer:
    """Runs `model` on the images of a data module, outside any Trainer."""

    def __init__(self, data: Any, model: Any, device: torch.device) -> None:
        self.data, self.splits, self.model, self.device = data, data.splits, model, device
        own = getattr(model, "objective", None)  # which has the thresholds
        self.objective: Objective = own if isinstance(own, Objective) else self.splits.objective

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
        return Outputs.of(batches, places)

    def heat(self, images: list[Tensor]) -> Iterator[Tensor]:
        dtype = next(self.model.to(self.device).eval().parameters()).dtype
        for batch in in_batches(images, EXPLAINED_AT_ONCE):
            inputs = self.splits.normalize(torch.stack(batch).to(self.device)).to(dtype)
            yield from heat_maps(self.model, inputs, self.objective.evidence)


class Reporter(Callback):
    """The task's part of report.html. It remembers each validation, to spare the report a pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.by_step: dict[int, Predictions] = {}
        self._batches: list[Tensor] = []
        self._outputs: dict[int, Outputs] = {}

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if _are_logits(trainer, outputs, batch) and batch[1].ndim == 1:  # one class an image
            self._batches.append(as_rows(outputs, batch[1]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._batches:
            self.by_step[trainer.global_step] = Predictions.of(self._batches)
            self._batches = []

    def sections(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        """`model` has the weights of `step`."""
        scorer, sets = Scorer(data, model, self.device), data.splits.image_sets
        answers = (scorer.is_in_order("val") and self.by_step.get(step)) or self._scored(
            scorer, step
        )
        values = _sections(answers, scorer.objective, sets["val"], scorer.heat)
        about = {"template": TEMPLATE, "split": "validation", "step": step}
        return values | about | {"augmented": augmented(sets["train"])}

    def standard_errors(self, data: Any, model: Any, step: int) -> dict[str, float]:
        """That of an accuracy follows from the number of images, and needs no pass."""
        scorer = Scorer(data, model, self.device)
        if (objective := scorer.objective).problem == "multiclass":
            return {}
        count = effective_count(scorer.splits.selection.of("val"))
        try:
            error = standard_error(self._scored(scorer, step), objective, count)
        except Exception:  # the user's loader gives something else. The report says so
            return {}
        return {f"val/{objective.monitor}": error} if error else {}  # a perfect score never varies

    def _scored(self, scorer: Scorer, step: int) -> Outputs:
        if step not in self._outputs:
            self._outputs[step] = scorer.outputs("val", sample(scorer.splits.image_sets["val"]))
        return self._outputs[step]


class ImageRecorder(Recorder):
    """Keeps the outputs of the pass that scores, where one process makes them and returns them."""

    def __init__(self, data: Any, title: str) -> None:
        self.data, self.title = data, title
        self.batches: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.device = trainer.strategy.root_device

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if _are_logits(trainer, outputs, batch):
            self.batches["test" if trainer.testing else "val"].append((outputs.cpu(), batch[1]))

    on_test_batch_end = on_validation_batch_end

    def findings(self, model: Any, step: int) -> Findings:
        scorer, answers = Scorer(self.data, model, self.device), {}
        for split in filter(scorer.splits.image_sets.get, SPLIT_NAMES):
            places, kept = list(range(len(scorer.loader(split).dataset))), self.batches[split]  # type: ignore[arg-type]
            is_whole = scorer.is_in_order(split) and sum(len(t) for _, t in kept) == len(places)
            answers[split] = Outputs.of(kept, places) if is_whole else scorer.outputs(split, places)
        return findings_of(scorer.splits, self.title, answers, scorer.objective, scorer.heat, step)


def _are_logits(trainer: Any, outputs: Any, batch: Any) -> bool:
    """Of the whole batch: one of several ranks sees only its share."""
    if not isinstance(batch, tuple | list):
        return False
    shape = len(batch[1]), len(trainer.datamodule.splits.classes)
    is_whole = trainer.world_size == 1 and not trainer.sanity_checking
    return is_whole and getattr(outputs, "shape", None) == shape


def _sections(
    answers: Outputs | Predictions, objective: Objective, images: ImageDataset, heat: Heat
) -> dict[str, Any]:
    if isinstance(answers, Outputs):
        if objective.problem != "multiclass":
            return dense_sections(answers, objective, images, heat)
        answers = answers.as_predictions()
    return class_sections(answers, objective.classes, images, heat)


def findings_of(
    data: ImageSplits,
    title: str,
    by_split: dict[str, Outputs],
    objective: Objective,
    heat: Heat,
    step: int,
) -> Findings:
    sections, rows = [], list[list[Any]]()
    for split, answers in by_split.items():
        images = data.image_sets[split]
        values = _sections(answers, objective, images, heat)
        template = f"tasks/images/report/{objective.problem}.html"
        sections.append((template, values | {"split": SPLIT_NAMES[split], "step": step}))
        rows += _rows(answers, objective, images, split)
    middle = ["difference"] if objective.answer is Value else ["confidence", "correct"]
    header, skipped = ["path", "label", "predicted", *middle, "split"], data.selection.skipped
    if skipped:
        rows = [[*row, ""] for row in rows]
        rows += [[path, *[""] * len(header[1:]), why] for path, why in skipped.items()]
        header.append("error")
    page = {
        "template": "tasks/images/report/evaluation.html",
        "name": title,
        "sections": sections,
        "notes": [f"{len(skipped)} files cannot be used, and are not scored."] * bool(skipped),
    }
    return Findings(page, {"predictions": [header, *rows]})


def _rows(
    answers: Outputs, objective: Objective, images: ImageDataset, split: str
) -> Iterator[list[Any]]:
    for place, answer in enumerate(objective.decode(answers.outputs)):
        label = images.label_texts[place]
        if isinstance(answer, Value):
            numbers = float(label), answer.value, answer.value - float(label)
            cells: list[Any] = [float(f"{number:.7g}") for number in numbers]
        else:
            is_right = str(answer.label == label).lower()
            cells = [label, answer.label, round(answer.confidence, 4), is_right]
        yield [images.describe(place), *cells, split]
