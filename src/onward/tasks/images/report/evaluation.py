"""From a model's answers on held-out images to its verdict, its tables and its page."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from onward.engine.intervals import is_whole
from onward.engine.secrets import redact
from onward.inference.answers import Value
from onward.task import Conclusion, Findings, Metrics
from onward.tasks.images import operating_point
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.cross_validation import pooled_outputs
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.objectives import Objective
from onward.tasks.images.report import verdict
from onward.tasks.images.report.breakdown import Breakdown, Column, columns_named
from onward.tasks.images.report.predictions import Outputs
from onward.tasks.images.report.sections import Heat, sections_of

SCORED = ("val", "test")


class Evaluation:
    """A model that was trained on all folds has the folds' answers in the place of validation."""

    def __init__(self, splits: ImageSplits, config: ImageDataConfig, run: Path | None) -> None:
        self.splits, self.selection, self.config, self.run = splits, splits.selection, config, run
        self.by: dict[str, Column] = {}

    @cached_property
    def out_of_fold(self) -> Outputs | None:
        return pooled_outputs(self.run, self.splits) if self.run else None

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The label table's others, under their own headers."""
        group = header if isinstance(header := self.config.data.columns.group, str) else "group"
        return {group if h == "group" else h: cells for h, cells in self.selection.columns.items()}

    def group_by(self, columns: str) -> None:
        self.by = columns_named(columns, self.selection, self.columns)

    def images(self, split: str) -> list[ImageRecord]:
        if split == "val" and self.out_of_fold:
            return self.images_of(self.out_of_fold)
        return list(self.selection.of(split))

    def images_of(self, answers: Outputs) -> list[ImageRecord]:
        images = self.selection.of(answers.split)
        return [images[place] for place in answers.places]

    def name(self, split: str) -> str:
        """As it reads before "images"."""
        if split == "test":
            return "test"
        if self.selection.is_other:
            return "new"
        return "out-of-fold" if self.out_of_fold else "validation"

    def conclusion(self, objective: Objective, metrics: Metrics) -> Conclusion:
        facts: dict[str, Any] = {}
        if answers := self.out_of_fold:
            top_k = self.config.to_tree().get("model.top_k")
            pooled = objective.score(answers.outputs, answers.targets, top_k)
            metrics = dict(sorted((f"val/{name}", v) for name, v in pooled.items())) | metrics
            facts["effective_counts"] = {s: effective_count(self.images(s)) for s in SCORED}
        lines, paragraphs = [], [verdict.purpose(objective)]
        for split in SCORED:
            if sentences := self._sentences(objective, metrics, split):
                rest = " ".join(sentences[1:])  # the console has the score already
                lines.append(f"On the {self.name(split)} images, {rest[0].lower()}{rest[1:]}")
                paragraphs.append(" ".join(sentences))
        promises = operating_point.in_words(objective.decision)
        facts["verdict"] = [*paragraphs, *promises, self._source()]
        facts["operating_point"] = operating_point.operating_points(objective.decision)
        if objective.decision:
            before, after = objective.decision["calibration_error"]
            temperature = objective.decision["temperature"]
            facts["calibration"] = {"temperature": temperature, "before": before, "after": after}
        if self.out_of_fold:
            lines.insert(0, "The val/ scores pool what the folds answered in training.")
        is_own = not self.selection.is_other
        lines += [*promises, *(verdict.calibration(objective) if is_own else ())]
        return Conclusion(metrics, lines, facts, is_other_data=not is_own)

    def findings(
        self, by_split: dict[str, Outputs], objective: Objective, heat: Heat, step: int
    ) -> Findings:
        sections, lines, by = [], [], dict[str, dict[str, dict[str, float]]]()
        for split, answers in by_split.items():
            images = self.images_of(answers)
            found = [Breakdown.of(*pair, images, answers, objective) for pair in self.by.items()]
            for one in found:
                lines.append(f"\n{self.name(split).capitalize()} images:\n{one.printed()}")
                for part in one.parts:
                    scores = by.setdefault(one.column, {}).setdefault(part.value, {})
                    scores |= {f"{split}/{name}": v for name, v in one.numbers(part).items()}
            values = self.sections(split, answers, objective, heat, step) | {"breakdowns": found}
            sections.append((f"tasks/images/report/{objective.problem}.html", values))
        skipped = self.selection.skipped
        page = {
            "template": "tasks/images/report/evaluation.html",
            "name": self.config.data.root or "The run's data",
            "sections": sections,
            "weakest": [one.verdict() for one in sections[-1][1]["breakdowns"]],
            "notes": [f"{len(skipped)} files cannot be used, and are not scored."] * bool(skipped),
        }
        tables = {"predictions": self.predictions(by_split, objective)}
        return Findings(page, tables, "\n".join(lines), {"by": by} if by else {})

    def sections(
        self, split: str, answers: Outputs, objective: Objective, heat: Heat, step: int
    ) -> dict[str, Any]:
        """A heat map of today's model would not explain the answer of a fold's."""
        is_pooled, images = answers is self.out_of_fold, self.splits.image_sets[answers.split]
        values = sections_of(answers, objective, images, None if is_pooled else heat)
        subject = "Cross-validation" if is_pooled else f"The checkpoint of step {step:,}"
        total = len(self.images(split))
        return values | {"subject": subject, "split": self.name(split), "total": total}

    def predictions(self, by_split: dict[str, Outputs], objective: Objective) -> list[list[Any]]:
        middle = ["difference"] if objective.answer is Value else ["confidence", "correct"]
        own, skipped = ["path", "label", "predicted", *middle, "split"], self.selection.skipped
        header = own + [f"source {h}" if h in (*own, "error") else h for h in self.columns]
        rows = [row for pair in by_split.items() for row in self._rows(*pair, objective)]
        if not skipped:
            return [header, *rows]
        unread = [[path, *[""] * len(header[1:]), why] for path, why in skipped.items()]
        return [[*header, "error"], *([*row, ""] for row in rows), *unread]

    def _rows(self, split: str, answers: Outputs, objective: Objective) -> Iterator[list[Any]]:
        describe, images = self.splits.image_sets[answers.split].describe, self.images_of(answers)
        decoded = objective.decode(answers.outputs)
        for place, image, answer in zip(answers.places, images, decoded, strict=True):
            if isinstance(answer, Value):
                numbers = float(image.label), answer.value, answer.value - float(image.label)
                cells: list[Any] = [float(f"{number:.7g}") for number in numbers]
            else:
                is_right = str(answer.label == image.label).lower()
                cells = [image.label, answer.label, round(answer.confidence, 4), is_right]
            others = (column.get(image.name, "") for column in self.columns.values())
            yield [describe(place), *cells, split, *others]

    def _sentences(self, objective: Objective, metrics: Metrics, split: str) -> list[str]:
        """None if the scores are of only a part of the split, or a module has other ones."""
        prefix = f"{split}/"
        scores = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
        limit, images = getattr(self.config.trainer, f"limit_{split}_batches"), self.images(split)
        needed = [f"recall/{name}" for name in objective.classes if not objective.scale]
        needed.append(verdict.HEADLINE[objective.problem])
        if not (images and is_whole(limit) and scores.keys() >= set(needed)):
            return []
        is_new = split == "test" or self.selection.is_other
        sentences = [
            verdict.how_right(objective, scores, images, f"{self.name(split)} images"),
            verdict.baseline(objective, images),
            verdict.weakest(objective, scores, images),
            *(verdict.promises_checked(objective, scores, images) if is_new else ()),
        ]
        return list(filter(None, sentences))

    def _source(self) -> str:
        data, selection = self.config.data, self.selection
        folder = redact(
            data.root or self.splits.image_sets["train"].cache.reader.store.describe("")
        )
        is_built_in = not (data.root or data.labels)
        name = data.dataset or ("digits" if is_built_in else Path(folder).resolve().name)
        if selection.is_other:
            return f"The new images are those of the data set {name} that it was not trained on."
        learnt = f"It learnt from {self.splits.train_count:,} images of the data set {name}."
        if self.out_of_fold:
            held = f"Each out-of-fold answer is from one of {data.folds} models like it, "
            held += "which was trained without that image."
        elif self.config.trainer.limit_val_batches == 0:
            held = "It was not validated."
        else:
            held = "It did not learn from the validation images, but they chose its checkpoint."
        tested = ["The test images played no part in it."] * bool(selection.of("test"))
        apart = [f"Images are grouped by {selection.grouped_by}."] * bool(selection.grouped_by)
        return " ".join([learnt, held, *tested, *apart])
