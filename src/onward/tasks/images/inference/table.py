"""Predictions as CSV."""

import csv
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, TextIO

from onward.engine.spreadsheet import as_text
from onward.tasks.images.inference.classifier import Outcome, Prediction


@dataclass
class Tally:
    named: int = 0
    unreadable: int = 0


def write_table(outcomes: Iterable[tuple[str, Outcome]], top_k: int, output: TextIO) -> Tally:
    """Columns `path,label,confidence`, a pair for each runner-up, and `error` if there is any.

    Rows wait in a temporary file, not in memory, until the header is known.
    """
    header = ["path", "label", "confidence"]
    header += [f"{name}_{place}" for place in range(2, top_k + 1) for name in header[1:]]
    tally = Tally()
    with tempfile.TemporaryFile(
        "w+", encoding="utf-8", errors="backslashreplace", newline=""
    ) as spool:
        waiting = csv.writer(spool)
        for path, outcome in outcomes:
            if isinstance(outcome, Prediction):
                cells = [cell for name, p in outcome.top for cell in (as_text(name), f"{p:.4f}")]
                waiting.writerow([as_text(path), *cells, ""])
                tally.named += 1
            else:
                waiting.writerow([as_text(path), *[""] * (2 * top_k), as_text(outcome.reason)])
                tally.unreadable += 1
        if tally.unreadable:
            header.append("error")
        spool.seek(0)
        for row in chain([header], csv.reader(spool)):
            # With this line end, older Pythons leave a carriage return unquoted.
            quoting: Any = csv.QUOTE_ALL if "\r" in "".join(row) else csv.QUOTE_MINIMAL
            csv.writer(output, lineterminator="\n", quoting=quoting).writerow(row[: len(header)])
    return tally
