"""What `onward doctor` says about the images and their transform."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onward.engine.console import track
from onward.engine.diagnose.doctor import Finding, error, warning
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.duplicates import copies
from onward.tasks.images.data.listing import listed

IMBALANCE = 10
FEW = 3
SAMPLES = 16
FAINT = 0.05  # of the plain images' contrast


class Sample(NamedTuple):
    path: str
    split: str
    label: str


def audit(data: ImageSplits) -> list[Finding]:
    of_classes = [] if data.objective.problem == "regression" else [*_counts(data), _balance(data)]
    summary = Finding("counts", "ok", f"{data.summary()}.")
    return [summary, *of_classes, _unreadable(data), *_duplicates(data)]


def _counts(data: ImageSplits) -> Iterator[Finding]:
    in_val = data.objective.counts(data.image_sets["val"].label_texts)
    lines = [
        f"{name}: {count} to train on" + ("" if validated else ", none to validate on")
        for name, count, validated in zip(data.classes, data.class_counts, in_val, strict=True)
        if count < FEW or not validated
    ]
    if lines:
        cause = f"Some classes have too few images to learn or to measure:{listed(lines)}"
        yield Finding("counts", "warning", cause, "Add images of them, or remove them.")


def _balance(data: ImageSplits) -> Finding:
    sizes = list(zip(data.class_counts, data.classes, strict=True))
    (least, rarest), (most, commonest) = min(sizes), max(sizes)
    if most < IMBALANCE * least or data.balanced:
        return Finding("imbalance", "ok", f"Classes have {least} to {most} training images.")
    return Finding(
        "imbalance",
        "warning",
        f"The classes are imbalanced: {commonest} has {most} training images, {rarest} {least}.",
        "Set data.balanced=true or weight the classes, and judge by balanced accuracy.",
    )


def _unreadable(data: ImageSplits) -> Finding:
    skipped = data.selection.skipped
    if not skipped:
        return Finding("unreadable", "ok", "Every image can be read.")
    lines = [f"{place}: {reason}" for place, reason in skipped.items()]
    cause = f"{len(lines)} files are skipped:{listed(lines)}"
    return Finding("unreadable", "warning", cause, "Repair or remove them.", tuple(skipped))


def _duplicates(data: ImageSplits) -> Iterator[Finding]:
    exact, near = _copies(data)
    checks = (
        ("leakage", "split", "across splits", "Keep each in one split."),
        ("conflicting labels", "label", "across classes", "Keep each in its right class only."),
    )
    for check, field, where, fix in checks:
        quiet = True
        for kind, groups in (("Exact", exact), ("Near", near)):
            if across := [g for g in groups if len({getattr(sample, field) for sample in g}) > 1]:
                quiet = False
                lines = [_line(group, field) for group in across]
                paths = tuple(sample.path for group in across for sample in group)
                cause = f"{kind} duplicates of {len(across)} images lie {where}:{listed(lines)}"
                yield Finding(check, "warning", cause, fix, paths)
        if quiet:
            yield Finding(check, "ok", f"No duplicates lie {where}.")


def _line(group: list[Sample], field: str) -> str:
    """One member for each split or class, since a group may be huge."""
    members = {getattr(sample, field): sample.path for sample in group}
    return " = ".join(f"{path} ({value})" for value, path in members.items())


def _copies(data: ImageSplits) -> tuple[list[list[Sample]], list[list[Sample]]]:
    """Groups with the same pixels, and groups of one image with other pixels."""
    same: dict[bytes, list[Sample]] = defaultdict(list)
    keys, cache = {}, data.image_sets["train"].cache
    for image in track(
        data.selection.images, "Comparing images", unit="images"
    ):  # the unscored too
        keys[image] = hashlib.sha256(cache[image].data).digest()
        path = cache.reader.store.describe(image.name)
        same[keys[image]].append(Sample(path, str(image.split), image.label))
    alike = (dict.fromkeys(map(keys.__getitem__, files)) for files in copies(list(keys), cache))
    near = [[sample for key in group for sample in same[key]] for group in alike if len(group) > 1]
    return [group for group in same.values() if len(group) > 1], near


def transformed_images(data: ImageSplits) -> Iterator[Finding]:
    if data.train_transform.transform is None:
        return
    images = data.image_sets["train"]
    indices = range(0, len(images), 1 + len(images) // SAMPLES)
    pairs = [(images.plain(index), images[index][0]) for index in indices]
    plain, changed = pairs[0]
    if changed.ndim != 3 or len(changed) not in (1, len(plain)):
        yield error(
            f"data.transform turns an image of shape {list(plain.shape)} into "
            f"{list(changed.shape)}, which has the wrong channel count.",
            "Keep three channels, and keep them first.",
        )
    if changed.shape[1:] != plain.shape[1:] and not data.train_transform.grow_epochs:
        yield warning(
            f"data.transform makes training images {list(changed.shape[1:])}, while validation "
            f"and prediction use {list(plain.shape[1:])}.",
            "Choose the size with data.image_size, and keep it in the transform.",
        )
    before, after = (sum(p.float().std().item() for p in side) for side in zip(*pairs, strict=True))
    if after < FAINT * before:
        yield error(
            "data.transform leaves almost no contrast in the images.",
            "It is given values from 0 to 255, and must return such values.",
        )
