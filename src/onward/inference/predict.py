"""Predicting for many files, on any number of processes, into a CSV table."""

import csv
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO, TypeVar

from onward.engine.hardware.world import World
from onward.engine.text import as_text
from onward.inference.predictor import Outcome, Prediction, Predictor

Item = TypeVar("Item")


def classify_together(
    classifier: Predictor, files: Iterable[str], team: World, batch_size: int, top_k: int
) -> Iterator[tuple[str, Outcome]]:
    """Each of the first rank's `files` once, in order. Every rank must consume this.

    Whole batches are dealt out, so a file has the same neighbours on any number of ranks.
    """
    rounds = in_batches(in_batches(files if team.is_rank_zero else (), batch_size), team.size)

    def own_batches() -> Iterator[list[Any]]:
        while batches := team.broadcast(next(rounds, None)):
            yield batches[team.rank] if team.rank < len(batches) else []

    for own in classifier.classify(own_batches(), top_k):
        for batch, outcomes in team.all_gather(own):
            yield from zip(map(str, batch), outcomes, strict=True)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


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
                waiting.writerow([as_text(path), *[""] * (2 * top_k), as_text(str(outcome))])
                tally.unreadable += 1
        if tally.unreadable:
            header.append("error")
        spool.seek(0)
        for row in chain([header], csv.reader(spool)):
            # With this line end, older Pythons leave a carriage return unquoted.
            quoting: Any = csv.QUOTE_ALL if "\r" in "".join(row) else csv.QUOTE_MINIMAL
            csv.writer(output, lineterminator="\n", quoting=quoting).writerow(row[: len(header)])
    return tally
