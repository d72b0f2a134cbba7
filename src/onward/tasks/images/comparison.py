"""`onward compare`: which images a second model fixes and breaks, and whether that is noise."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.stats import binomtest, wilcoxon

from onward.engine.console import silenced, track
from onward.engine.errors import UserError
from onward.engine.text import some, table
from onward.inference.answers import Value
from onward.inference.predictor import in_batches
from onward.task import Context, Findings, Rival
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.datasets import ImageDataset, TrainTransform
from onward.tasks.images.data.duplicates import with_originals
from onward.tasks.images.data.history import EarlierRun
from onward.tasks.images.data.listing import ImageRecord, Listing
from onward.tasks.images.data.preparing import DataStats, decoded
from onward.tasks.images.data.selection import by_known
from onward.tasks.images.holdout import BATCH_SIZE
from onward.tasks.images.report.sections import gallery

NOISE = 0.05  # the p-value from which a difference may be chance
MOST_SHOWN = 60  # of the fixed images, and of the broken ones


@dataclass(frozen=True)
class Answers:
    model: str
    pixels: ImageDataset
    said: list[str]
    errors: list[float]
    """1 for a wrong answer. For a number, how far it is off."""
    scores: dict[str, float]


class Reader:
    """The data as one of the models sees it."""

    def __init__(self, config: ImageDataConfig, stats: DataStats, rival: Rival) -> None:
        self.name, self.predictor, fit = rival.name, rival.predictor, rival.predictor.preprocessing
        stats = replace(stats, levels=fit.levels, bands=fit.bands)
        data = config.updated({"data.fit": fit.fit_mode}).data
        self.listing, self.cache = decoded(data, stats, fit)

    def answers(self, names: list[str]) -> Answers:
        objective, by_name = self.predictor.objective, {p.name: p for p in self.listing.images}
        images = [by_name[name] for name in names]
        pixels = ImageDataset(images, objective.classes, self.cache, TrainTransform(), objective)
        plain = map(pixels.plain, track(range(len(images)), "Scoring", unit="images"))
        batches = map(torch.stack, in_batches(plain, BATCH_SIZE))
        outputs = torch.cat(list(map(self.predictor.logits, batches)))
        said, errors = [], []
        for image, answer in zip(images, objective.decode(outputs), strict=True):
            if isinstance(answer, Value):
                said.append(f"{answer.value:.4g}")
                errors.append(abs(answer.value - float(image.label)))
            else:
                said.append(answer.label or "no label")
                errors.append(float(answer.label != image.label))
        scores = objective.score(outputs, torch.as_tensor(pixels.labels), None)
        overall = {name: score for name, score in scores.items() if "/" not in name}
        return Answers(self.name, pixels, said, errors, overall)


def compare(config: ImageDataConfig, context: Context, *rivals: Rival) -> Findings:
    problem, other = (rival.predictor.objective.problem for rival in rivals)
    if problem != other:
        raise UserError(f"A is a {problem} model, and B a {other} one.", "Compare two of one kind.")
    config = config.updated({"data.problem": problem})
    stats = DataStats.of_run(config, context)
    readers = [Reader(config, stats, rivals[0])]
    with silenced():  # it has been said what is wrong with the files
        readers.append(Reader(config, stats, rivals[1]))
    images, notes = _unseen(readers, rivals)
    a, b = (reader.answers([image.name for image in images]) for reader in readers)
    gains = [before - after for before, after in zip(a.errors, b.errors, strict=True)]
    order = sorted(range(len(images)), key=lambda place: -abs(gains[place]))
    fixed, broken = ([place for place in order if sign * gains[place] > 0] for sign in (1, -1))
    p_value, lead = p_value_of(images, gains, problem == "regression")
    count = f"B fixes {len(fixed)} and breaks {len(broken)}"
    if problem == "regression":
        count = f"B is nearer on {len(fixed)} and farther on {len(broken)}"
    noise = "That is within noise"
    if p_value < NOISE:
        noise = f"{'B' if lead > 0 else 'A'} is better, by more than noise"
    verdict = f"Of {len(images)} images that neither was trained on, {count}."
    lines = [f"{verdict} {noise} (p = {p_value:.2g}).", *notes]
    for key, rival in zip("AB", rivals, strict=True):
        if recall := (rival.predictor.decision or {}).get("recall"):
            lines.append(f"{key} answers by the threshold for its recall of {some(recall)}.")
    facts = {"fixed": len(fixed), "broken": len(broken), "p_value": p_value, "images": len(images)}
    return _findings(a, b, {"fixed": fixed, "broken": broken}, lines, facts)


def _findings(
    a: Answers, b: Answers, changed: dict[str, list[int]], lines: list[str], facts: dict[str, Any]
) -> Findings:
    shown = [name for name in a.scores if name in b.scores and name != "loss"]
    header, rows, galleries = ["", "model", *shown], [], {}
    for key, answers in {"A": a, "B": b}.items():
        rows.append([key, answers.model, *(f"{answers.scores[name]:.4f}" for name in shown)])
        facts[key.lower()] = {"model": answers.model, **answers.scores}
    for name, places in changed.items():
        facts[f"{name}_images"] = list(map(b.pixels.describe, places))
        cards = gallery(b.pixels, places[:MOST_SHOWN], heat=None)
        for card, place in zip(cards, places, strict=False):
            card |= {"label": b.pixels.label_texts[place], "a": a.said[place], "b": b.said[place]}
        galleries[name] = len(places), cards
    page = {
        "template": "tasks/images/report/comparison.html",
        "name": "Two models on the same images",
        "verdict": lines,
        "header": header,
        "rows": rows,
        "galleries": galleries,
    }
    return Findings(page, {}, "\n".join([table(header, rows), *lines]), facts)


def p_value_of(
    images: list[ImageRecord], gains: list[float], are_numbers: bool
) -> tuple[float, float]:
    """Two-sided, with a lead that is positive for B. A group of related images has one vote.

    The sign test on right and wrong answers is McNemar's exact test.
    """
    totals: dict[Any, float] = defaultdict(float)
    for image, gain in zip(images, gains, strict=True):
        totals[image.group or image.digest] += gain
    if not (votes := [total for total in totals.values() if total]):
        return 1.0, 0
    if are_numbers:
        return float(wilcoxon(votes).pvalue), 0.5 - wilcoxon(votes, alternative="greater").pvalue
    wins = sum(vote > 0 for vote in votes)
    return float(binomtest(wins, len(votes)).pvalue), 2 * wins - len(votes)


def _unseen(
    readers: list[Reader], rivals: tuple[Rival, ...]
) -> tuple[list[ImageRecord], list[str]]:
    """Those of classes that both know, and that neither has met as a copy or in a group."""
    runs, notes = [EarlierRun.of(str(rival.record)) for rival in rivals], []
    listing: Listing = readers[0].listing
    absent = [found for run in runs for found in run.absent_training_images(listing)]
    listing = with_originals(listing, readers[0].cache, *absent)
    readable = {image.name for image in readers[1].listing.images}
    images = [image for image in listing.images if image.name in readable]
    for run, rival in zip(runs, rivals, strict=True):
        history = run.history_to_score(listing)
        images = [image for image in images if not history.has_trained_on_its_like(image)]
        if not history.is_whole:
            notes.append(f"But {rival.name} has no full record of that, and may have seen some.")
    if not images:
        raise UserError(
            "There is nothing to compare on: one model or the other was trained on every image.",
            "Set data.root to images that neither has seen.",
        )
    first, second = (rival.predictor.classes for rival in rivals)
    known, _ = by_known(images, [name for name in first if name in second], listing.problem)
    if not known:
        raise UserError(
            "No image has a class that both models know.", "Compare models of the same classes."
        )
    if left := len(images) - len(known):
        notes.append(f"{left} images are left out, as not both models know their class.")
    return known, notes
