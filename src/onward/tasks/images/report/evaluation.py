"""`eval report= predictions=`: the model's answer to every picture that is scored."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning import LightningModule, Trainer
from torch import Tensor

from onward.inference.answers import Value
from onward.task import Findings, Recorder
from onward.tasks.images.data.datamodule import ImageData, PictureSet
from onward.tasks.images.objectives import Objective
from onward.tasks.images.report.dense import dense_sections
from onward.tasks.images.report.predictions import Outputs, outputs_of
from onward.tasks.images.report.sections import Heat, class_sections, heat_of, objective_of

SPLIT_NAMES = {"val": "validation", "test": "test"}


class PictureRecorder(Recorder):
    """Keeps the outputs of the pass that scores, where one process makes them and returns them."""

    def __init__(self, data: ImageData, title: str) -> None:
        self.data, self.title = data, title
        self.batches: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.device = trainer.strategy.root_device

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_logits = getattr(outputs, "shape", None) == (len(batch[1]), len(self.data.classes))
        if trainer.world_size == 1 and is_logits:
            self.batches["test" if trainer.testing else "val"].append((outputs.cpu(), batch[1]))

    on_test_batch_end = on_validation_batch_end

    def findings(self, model: Any, step: int) -> Findings:
        data = self.data
        answers = {s: self._answers(model, s) for s in filter(data.picture_sets.get, SPLIT_NAMES)}
        objective, heat = objective_of(model, data), heat_of(model, data, self.device)
        return findings_of(data, self.title, answers, objective, heat, step)

    def _answers(self, model: LightningModule, split: str) -> Outputs:
        places, kept = list(range(len(self.data.picture_sets[split]))), self.batches[split]
        if sum(len(targets) for _, targets in kept) == len(places):
            return Outputs.of(kept, places)
        return Outputs.of(outputs_of(model, self.data, self.device, places, split), places)


def findings_of(
    data: ImageData,
    title: str,
    by_split: dict[str, Outputs],
    objective: Objective,
    heat: Heat,
    step: int,
) -> Findings:
    sections, rows = [], list[list[Any]]()
    for split, answers in by_split.items():
        pictures = data.picture_sets[split]
        if objective.problem == "multiclass":
            values = class_sections(answers.as_predictions(), data.classes, pictures, heat)
        else:
            values = dense_sections(answers, objective, pictures, heat)
        template = f"tasks/images/report/{objective.problem}.html"
        sections.append((template, values | {"split": SPLIT_NAMES[split], "step": step}))
        rows += _rows(answers, objective, pictures, split)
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
    answers: Outputs, objective: Objective, pictures: PictureSet, split: str
) -> Iterator[list[Any]]:
    for place, answer in enumerate(objective.decode(answers.outputs)):
        label = pictures.label_texts[place]
        if isinstance(answer, Value):
            numbers = float(label), answer.value, answer.value - float(label)
            cells: list[Any] = [float(f"{number:.7g}") for number in numbers]
        else:
            is_right = str(answer.label == label).lower()
            cells = [label, answer.label, round(answer.confidence, 4), is_right]
        yield [pictures.describe(place), *cells, split]
