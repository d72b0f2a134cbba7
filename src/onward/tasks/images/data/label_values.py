"""From labels as they were written to the problem's own: classes, sets of labels, or numbers."""

import ast
import logging
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onward.engine.errors import UserError, suggest
from onward.engine.text import counted, some
from onward.tasks.images.data import columns
from onward.tasks.images.data.cells import as_number, is_number, loosely
from onward.tasks.images.data.listing import JOINER, UNLABELLED_TEST, LabelRules, Listing, Question

log = logging.getLogger(__name__)
SEPARATORS = ";|,"
NO_LABEL = re.compile(r"|n/a|nan|null|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)
NO_NUMBER = re.compile(rf"{NO_LABEL.pattern}|na|none|-+|\?", re.IGNORECASE)
MOSTLY = 0.8  # of a column, for it to be one of numbers
MOST_GRADES = 20  # more different numbers than this may be measurements


def settle(listing: Listing, rules: LabelRules) -> Listing:
    """`listing` with its problem decided, and each label in that problem's form."""
    counts = Counter(image.label for image in listing.images)
    lists = {text: found for text in counts if (found := _as_list(text)) is not None}
    problem: Any = rules.problem
    if problem == "auto":
        problem = "multilabel" if rules.separator else _problem(listing, counts, lists)
    if problem == "multilabel":
        lists |= _split_cells(counts.keys() - lists.keys(), rules.separator)
    elif not lists.keys() >= counts.keys() - {""}:
        lists = {}
    names = {text: lists.get(text, [text]) for text in counts}
    uses = Counter(name for image in listing.images for name in names[image.label])
    mapped, unmapped = _mapped(uses, rules, has_flags=bool(listing.label_header and lists))
    others = Counter({name: count for name, count in uses.items() if name not in mapped})
    if problem == "regression":
        final = _numbers({*others, *filter(None, mapped.values())})
        final |= {old: final.get(new or "") for old, new in mapped.items()}
    else:
        final = _classes(others, rules, in_table=bool(listing.tables)) | mapped
    labels = {text: sorted({final[name] or "" for name in names[text]} - {""}) for text in counts}
    dropped = {text for text in counts if not mapped.keys().isdisjoint(names[text])}
    return _relabelled(replace(listing, problem=problem, unmapped=unmapped), labels, dropped)


def _relabelled(listing: Listing, labels: dict[str, list[str]], dropped: set[str]) -> Listing:
    """`labels` has the names for each text. Those that are `dropped` have none on purpose."""
    images, skipped, unused = [], dict(listing.skipped), Counter[str]()
    is_multilabel = listing.problem == "multilabel"
    is_hidden = not any(labels[image.label] for image in listing.images if image.split == "test")
    for image in listing.images:
        names = labels[image.label]
        if not is_multilabel and len(names) > 1:
            raise UserError(
                f"{listing.store.describe(image.name)} has the labels {' and '.join(names)}.",
                "Set data.problem=multilabel, or leave each image one label.",
            )
        if is_multilabel and (odd := [name for name in names if JOINER in name]):
            cause = f"The label {odd[0]!r} holds {JOINER!r}, which separates labels in predictions."
            raise UserError(cause, "Rename it.")
        if is_hidden and image.split == "test":
            unused[UNLABELLED_TEST] += 1
        elif names or (is_multilabel and not (image.label and NO_LABEL.fullmatch(image.label))):
            label = JOINER.join(names)
            images.append(image if label == image.label else image._replace(label=label))
        elif image.label in dropped:
            unused["data.label_map leaves them out"] += 1
        else:
            skipped[listing.store.describe(image.name)] = f"its label is {image.label!r}"
    for reason, count in unused.items():
        log.warning("Not using %s: %s.", counted(count, "image"), reason)
    return replace(listing, images=images, skipped=skipped)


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


def _problem(listing: Listing, counts: Counter[str], lists: dict[str, list[str]]) -> str:
    texts = {text for text in counts if not NO_NUMBER.fullmatch(text)}
    if lists and lists.keys() >= texts:
        return "multiclass" if {*map(len, lists.values())} == {1} else "multilabel"
    if not listing.tables or not texts:
        return "multiclass"
    if _number_share(counts) > MOSTLY:
        readings = _number_readings(texts, counts.total(), listing.label_header)
    else:
        readings = _text_readings(texts)
    if len(readings) > 1:
        examples = some(map(repr, sorted(texts, key=lambda text: (-len(text), text))), 3)
        kind = "measurements" if "regression" in readings else "lists of labels"
        raise Question(
            f"The labels in {listing.origin} ({examples}) could be classes or {kind}.",
            "Say which with data.problem.",
            [{"data.problem": problem} for problem in readings],
        )
    return readings[0]


def _number_readings(texts: set[str], rows: int, header: str) -> list[str]:
    """Numbered classes are whole, they repeat, and if there are many their header says so."""
    values = set(map(loosely, filter(is_number, texts)))
    is_many, are_whole = len(values) > MOST_GRADES, all(v.lstrip("-").isdecimal() for v in values)
    is_called = not header or re.search(r"label|class|cls|categ|id$", columns.plain(header))
    is_rare = len(values) > (rows / 4 if is_many else max(rows / 2, 7))
    if are_whole and not is_rare and (is_called or not is_many):
        return ["multiclass"]
    return ["regression"] if is_many and not are_whole else ["regression", "multiclass"]


def _text_readings(texts: set[str]) -> list[str]:
    """The parts of a list come back in other cells."""
    sign = _separator(texts)
    cells = [{*map(str.strip, text.split(sign))} for text in texts]
    uses, long = Counter(part for cell in cells for part in cell), [c for c in cells if len(c) > 1]
    if sign in ";|" and any(uses[part] > 1 for cell in long for part in cell):
        is_hierarchy = len(set(map(len, cells))) == 1  # as `plant|tree` and `plant|herb` may be
        return ["multilabel", "multiclass"] if is_hierarchy else ["multilabel"]
    lists = [cell for cell in long if sum(uses[part] == 1 for part in cell) <= (sign == ",")]
    if 2 * len(lists) <= len(long):
        return ["multiclass"]
    # `red car` and `blue bike` are classes: they are few, and no part of them is a label by itself.
    is_open = len(texts) > len(uses) or any(cell & texts for cell in lists)
    return ["multilabel", "multiclass"] if is_open else ["multiclass"]


def _number_share(counts: Counter[str]) -> float:
    filled = {text: count for text, count in counts.items() if not NO_NUMBER.fullmatch(text)}
    return sum(filled[text] for text in filter(is_number, filled)) / max(sum(filled.values()), 1)


def _mapped(
    names: Counter[str], rules: LabelRules, has_flags: bool
) -> tuple[dict[str, str | None], UserError | None]:
    """What data.label_map makes of the names that it has, and an error if it has any other."""
    loose = {loosely(old): new for old, new in rules.label_map.items() if old not in names}
    mapped = {name: loose[loosely(name)] for name in names if loose and loosely(name) in loose}
    mapped |= {old: new for old, new in rules.label_map.items() if old in names}
    for old in sorted(loose.keys() - set(map(loosely, mapped))):
        if not (has_flags and loose[old] in ("0", "1", None)):  # it is about the cells of those
            cause = f"data.label_map has {old!r}, which is no label."
            return mapped, UserError(cause, suggest(old, sorted(names)))
    return mapped, None


def _classes(counts: Counter[str], rules: LabelRules, in_table: bool) -> dict[str, str | None]:
    """Each name in its commonest spelling, or None for a cell that holds no label."""
    share, spellings = _number_share(counts) if in_table else 0, dict[str, str]()
    missing = NO_NUMBER if share > MOSTLY else NO_LABEL if in_table else re.compile("")
    final: dict[str, str | None] = dict.fromkeys(counts)
    for name in sorted(counts, key=lambda n: (-counts[n], not n.isascii(), len(n), n)):
        if not missing.fullmatch(name):
            final[name] = spellings.setdefault(loosely(name), name)
    merged = {name: new for name, new in final.items() if new and new != name}
    odd = [name for name in spellings.values() if is_number(name) != (share > MOSTLY)]
    if share <= MOSTLY:  # a lone number among names is in a row whose cells have slipped
        odd = [name for name in odd if 0 < share < 0.05 and counts[name] == 1]
    letters = {name: new for name, new in merged.items() if len(name) == 1 and name.isalpha()}
    if doubtful := letters or dict.fromkeys(odd):
        why = "differ from others only in case" if letters else "do not fit the rest of the column"
        answers = doubtful, {name: name for name in doubtful}
        raise Question(
            f"These labels {why}: {some(map(repr, doubtful))}.",
            "Correct them, or say with data.label_map whether they are classes of their own.",
            [{"data.label_map": rules.label_map | answer} for answer in answers],
        )
    if merged:
        pairs = (f"{name!r} is {new!r}" for name, new in merged.items())
        log.info("One class in several spellings: %s.", some(pairs))
    return final


def _split_cells(texts: set[str], separator: str | None) -> dict[str, list[str]]:
    separator = " " if separator == "space" else separator or _separator(texts)
    lists = {text: sorted({*map(str.strip, text.split(separator))} - {""}) for text in texts}
    if any(len(names) > 1 for names in lists.values()):
        log.info("Labels are separated by %r. data.separator sets another.", separator)
    elif spaced := sorted(text for text in texts if " " in text):
        log.info("%r is taken as one label. If it is a list: data.separator=space", spaced[0])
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


def _numbers(texts: set[str]) -> dict[str, str | None]:
    """The decimal mark is the one that fits the whole column, or else each cell's own."""
    filled = sorted(text for text in texts if not NO_NUMBER.fullmatch(text))
    readings = [{text: as_number(text, point) for text in filled} for point in ".,"]
    whole = [one for one in readings if None not in one.values()]
    for text in filled:
        values = {one[text] for one in whole or readings} - {None}
        if not values:
            raise UserError(
                f"data.problem is regression, and a label is {text!r}, which is not a number.",
                "Write plain numbers without units, or name their column as data.columns.label.",
            )
        if len(values) > 1 and "," in text:
            raise UserError(
                f"The comma in {text!r} could mark decimals or thousands.",
                "Save the numbers with a decimal point, and with nothing between the thousands.",
            )
    found = {
        text: next(v for one in whole or readings if (v := one[text]) is not None)
        for text in filled
    }
    return dict.fromkeys(texts) | {text: repr(value) for text, value in found.items()}
