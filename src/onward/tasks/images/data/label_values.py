"""From labels as they were written to the problem's own: classes, sets of labels, or numbers."""

import ast
import logging
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from onward.engine.errors import UserError
from onward.tasks.images.data.listing import JOINER, ImageRecord, LabelRules, Listing

log = logging.getLogger(__name__)
SEPARATORS = ";|,"
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def settle(listing: Listing, rules: LabelRules) -> Listing:
    """`listing` with its problem decided, and each label in that problem's form."""
    if rules.problem == "regression":
        return _numbers(listing)
    texts = {image.label for image in listing.images}
    lists = {text: names for text in texts if (names := _as_list(text)) is not None}
    is_listed = bool(lists) and lists.keys() >= texts - {""}
    is_one_hot = all(len(names) == 1 for names in lists.values())
    if rules.problem == "multilabel" or (
        rules.problem == "auto" and (rules.separator or (is_listed and not is_one_hot))
    ):
        return _label_sets(listing, lists | _split_cells(texts - lists.keys(), rules.separator))
    if is_listed:
        return _classes(listing, lists)
    if rules.problem == "auto":
        _warn_of_other_problem(listing.images, texts)
    return listing


def names_in(text: str) -> list[str]:
    """The labels that a cell may stand for, before the problem is known."""
    names = _as_list(text)
    return [text, *re.split(rf"\s*[{SEPARATORS} ]\s*", text)] if names is None else names


def _as_list(text: str) -> list[str] | None:
    """As JSON, pandas and the reader of 0/1 columns write one."""
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if "' '" not in text:  # NumPy leaves out the commas, and Python would join the names
                return sorted({str(name).strip() for name in ast.literal_eval(text)})
            return sorted(set(re.findall(r"'([^']*)'", text)))
    return None


def _classes(listing: Listing, lists: dict[str, list[str]]) -> Listing:
    images, skipped = [], dict(listing.skipped)
    for image in listing.images:
        names, place = lists.get(image.label, []), listing.store.describe(image.name)
        if len(names) > 1:
            raise UserError(
                f"{place} has the labels {' and '.join(names)}, and the problem is multiclass.",
                "Set data.problem=multilabel, or leave each image one label.",
            )
        if names:
            images.append(image._replace(label=names[0]))
        else:
            skipped[place] = "it has no label"
    return replace(listing, images=images, skipped=skipped)


def _split_cells(texts: set[str], separator: str | None) -> dict[str, list[str]]:
    separator = " " if separator == "space" else separator or _separator(texts)
    lists = {text: sorted({*map(str.strip, text.split(separator))} - {""}) for text in texts}
    if any(len(names) > 1 for names in lists.values()):
        log.info("Labels are separated by %r. data.separator sets another.", separator)
    elif spaced := sorted(text for text in texts if " " in text):
        log.warning("%r is taken as one label. If it is a list: data.separator=space", spaced[0])
    labels = {name for names in lists.values() for name in names}
    for name in sorted(labels):
        parts = {*map(str.strip, re.split(f"[{SEPARATORS}]", name))}
        if len(parts) > 1 and parts <= labels:
            raise UserError(
                f"Labels are separated by {separator!r}, but {name!r} is a list with another sign.",
                "Use one separator in all rows.",
            )
    return lists


def _separator(texts: set[str]) -> str:
    """Spaces only where a word comes back in other cells: `great dane` alone is one label."""
    for sign in SEPARATORS:
        if any(sign in text for text in texts):
            return sign
    words = Counter(word for text in texts for word in set(text.split()))
    spaced = [text.split() for text in texts if " " in text]
    shared = sum(all(words[word] > 1 for word in cell) for cell in spaced)
    return " " if 2 * shared > len(spaced) else JOINER


def _label_sets(listing: Listing, lists: dict[str, list[str]]) -> Listing:
    if odd := sorted(name for names in lists.values() for name in names if JOINER in name):
        raise UserError(
            f"The label {odd[0]!r} holds {JOINER!r}, which separates labels in predictions.",
            "Rename it.",
        )
    images = [p._replace(label=JOINER.join(lists[p.label])) for p in listing.images]
    if not any(image.label for image in images if image.split == "test"):
        hidden = [image for image in images if image.split == "test"]
        if hidden:
            log.warning("Not using %d test images: none of them has a label.", len(hidden))
        images = [image for image in images if image.split != "test"]
    return replace(listing, images=images, problem="multilabel")


def _numbers(listing: Listing) -> Listing:
    images, skipped = [], dict(listing.skipped)
    commas = [image.label for image in listing.images if "," in image.label]
    if commas and all(map(THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"The comma in {commas[0]!r} could mark decimals or thousands.",
            "Save the numbers with a decimal point, and with nothing between the thousands.",
        )
    for image in listing.images:
        text, place = image.label.replace("\u2212", "-"), listing.store.describe(image.name)
        if text.casefold() in MISSING:
            skipped[place] = f"its value is {text!r}"
        elif NUMBER.fullmatch(text) and math.isfinite(value := float(text.replace(",", "."))):
            images.append(image._replace(label=repr(value)))
        else:
            raise UserError(
                f"data.problem is regression, and {place} has {text!r}, which is not a number.",
                "Write plain numbers without units, or name their column: data.columns.label=...",
            )
    return replace(listing, images=images, skipped=skipped, problem="regression")


def _warn_of_other_problem(images: list[ImageRecord], texts: set[str]) -> None:
    if all(map(NUMBER.fullmatch, texts)):
        has_fractions = any(float(text.replace(",", ".")) % 1 for text in texts)
        if has_fractions or len(texts) > max(20, len(images) / 4):
            log.warning(
                "The labels look like measurements, and each of the %d values becomes a class. "
                "To predict the number, set data.problem=regression.",
                len(texts),
            )
        return
    separator = _separator(texts)
    parts = {text: {*map(str.strip, text.split(separator))} for text in sorted(texts)}
    counts = Counter(part for cell in parts.values() for part in cell)
    for text, cell in parts.items():
        recurs = any(counts[part] > 1 for part in cell)
        # `tench, Tinca tinca` and `red car` are classes: no part of them is a label by itself.
        if len(cell) > 1 and (cell & texts or (separator in ";|" and recurs)):
            log.warning(
                "The labels look multi-label, and %r becomes a class of its own. Set "
                "data.problem=multilabel to split it, or data.problem=multiclass to keep it.",
                text,
            )
            return
