"""Naming many files with a team of processes."""

from collections.abc import Iterable, Iterator
from typing import Any

from onward.engine.hardware.team import Team
from onward.tasks.images.inference.classifier import Classifier, Outcome, in_batches


def classify_together(
    classifier: Classifier, files: Iterable[str], team: Team, batch_size: int, top_k: int
) -> Iterator[tuple[str, Outcome]]:
    """Each of the first rank's `files` once, in order. Every rank must consume this.

    Whole batches are dealt out, so a picture has the same neighbours whatever the team's size.
    """
    rounds = in_batches(in_batches(files if team.is_first else (), batch_size), team.size)

    def own_batches() -> Iterator[list[Any]]:
        while batches := team.share(next(rounds, None)):
            yield batches[team.rank] if team.rank < len(batches) else []

    for own in classifier.classify(own_batches(), top_k):
        for batch, outcomes in team.gather(own):
            yield from zip(map(str, batch), outcomes, strict=True)
