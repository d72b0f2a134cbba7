"""A model's scores in plain sentences, for the closing lines and the top of the report."""

from collections import Counter
from statistics import fmean

from onward.engine.intervals import wilson
from onward.engine.text import some
from onward.tasks.images.data.groups import effective_count
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.selection import by_class
from onward.tasks.images.objectives import Objective

Scores = dict[str, float]
"""Of one split, without its prefix."""
HEADLINE = {"multiclass": "acc", "multilabel": "exact_match", "regression": "mae"}


def purpose(objective: Objective) -> str:
    if objective.problem == "regression":
        return "This model estimates a number for each image."
    count, names = len(objective.classes), some(objective.classes, 6)
    if objective.problem == "multilabel":
        return f"This model says which of {count} labels an image has: {names}."
    return f"This model sorts images into {count} classes: {names}."


def how_right(objective: Objective, scores: Scores, images: list[ImageRecord], name: str) -> str:
    """`name` is what the images are called."""
    if objective.problem == "regression":
        return f"On {len(images):,} {name}, it is off by {scores['mae']:.3g} on average."
    low, share, high = wilson(scores[HEADLINE[objective.problem]], effective_count(images))
    right = "is right on" if objective.problem == "multiclass" else "gets every label right on"
    interval = f"95% interval: {low:.1%} to {high:.1%}"
    return f"It {right} {share:.1%} of {len(images):,} {name} ({interval})."


def baseline(objective: Objective, images: list[ImageRecord]) -> str:
    """What a model that ignores the image would score."""
    if objective.scale:
        error = fmean(abs(float(image.label) - objective.scale[0]) for image in images)
        return f"Always answering the training mean would be off by {error:.3g}."
    ((label, count),) = Counter(image.label for image in images).most_common(1)
    kind = "class" if objective.problem == "multiclass" else "labels"
    answer = f"the commonest {kind}, {label or 'none'},"
    return f"Always answering {answer} would be right on {count / len(images):.1%}."


def weakest(objective: Objective, scores: Scores, images: list[ImageRecord]) -> str:
    """By recall, and of equals by precision."""
    if not (members := by_class(images, objective.problem)):
        return ""
    name = min(members, key=lambda c: (scores[f"recall/{c}"], scores.get(f"precision/{c}", 0)))
    recall, count = scores[f"recall/{name}"], len(members[name])
    kind = "class" if objective.problem == "multiclass" else "label"
    if recall == 1:
        absent = len(objective.classes) - len(members)
        others = f", but for {absent} with no image" if absent else ""
        return f"Every {kind} has a recall of 1{others}."
    found = f"it finds {round(recall * count)} of {count}"
    return f"The weakest {kind} is {name}, with a recall of {recall:.2f}: {found}."


def promises_checked(objective: Objective, scores: Scores, images: list[ImageRecord]) -> list[str]:
    """How the thresholds of `recall=` fare on images that did not set them."""
    members, lines = by_class(images, objective.problem), []
    for name, promised in (objective.decision or {}).get("recall", {}).items():
        if not (count := len(members[name])):
            continue
        low, recall, high = wilson(scores[f"recall/{name}"], effective_count(members[name]))
        found, precision = round(recall * count), scores[f"precision/{name}"]
        outcome = "is met"
        if found < promised * count:
            outcome = "is NOT met" if high < promised else "is missed, but within noise"
        line = f"The promised recall of {name} {outcome}: {recall:.1%} ({low:.1%} to {high:.1%})"
        if found:  # or the precision does not tell the false alarms
            alarms = round(found / precision) - found
            line += f", with false alarms on {alarms} of {len(images) - count} others"
        lines.append(f"{line}.")
    return lines


def calibration(objective: Objective) -> list[str]:
    if not objective.decision:
        return []
    before, after = objective.decision["calibration_error"]
    change = ", before and after" if after == before else f", and was {before:.1%} before"
    return [f"The calibration error of its confidences is {after:.1%}{change}."]
