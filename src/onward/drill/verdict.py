"""The first piece of state in which a killed run differs from the unbroken one."""

import json
import math
from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import NamedTuple

from onward.engine.checkpoint.compare import row_differences, unequal
from onward.engine.drill.course import (
    ATTRIBUTE,
    BATCH,
    END,
    GRADIENT,
    LOSS,
    STATE,
    WEIGHT,
    WORK,
    Order,
)
from onward.engine.errors import OnwardError
from onward.engine.run import Run
from onward.engine.text import some

LENGTH, COLUMN = "the number of steps", "metrics.csv's "
TRAINED = (LOSS, GRADIENT, WEIGHT, LENGTH)
# The order within a fingerprint, over all ranks. Whatever is not listed lies in between.
FIRST, LAST = (BATCH, LOSS, ATTRIBUTE), (GRADIENT, "optimizer_states", WEIGHT)


class Difference(NamedTuple):
    step: int
    phase: int
    pieces: list[str]


def require_repeatable(
    unbroken: Order, other: Order, until: float = math.inf, monitor: str = ""
) -> set[str]:
    """Returns what differs with no resume and no effect on training, as a clock does."""
    found = list(_differences(unbroken, other, until=until))
    for step, _, pieces in found:
        if trained := [p for p in pieces if p.startswith(TRAINED) or p == COLUMN + monitor]:
            piece = next((p for p in pieces if p.startswith(BATCH)), trained[0])
            raise OnwardError(
                f"Training does not repeat even unbroken. Two runs differ, first "
                f"{f'at step {step}' if step else 'before the first step'}, in {piece}.",
                "Seed every random draw: call lightning.seed_everything(0) before the model and "
                "the data are built, and give a seed to each generator or split of your own."
                + " Also list files in sorted order." * piece.startswith(BATCH)
                + " With deterministic=True, torch names any kernel at fault." * bool(step),
            )
    return {piece for difference in found for piece in difference.pieces}


def require_same(
    unbroken: Order, killed: Order, clocks: set[str], clocks_of_another_run: Callable[[], set[str]]
) -> list[str]:
    """Returns the variables that a resume lost, although nothing else came to differ.

    `clocks` grows, if a third run has to tell what else differs without any resume.
    """
    if any(found.pieces for found in _differences(unbroken, killed, clocks)):
        clocks |= clocks_of_another_run()
    resumes, lost, since = killed.kills or [], list[str](), dict[str, int]()
    for step, phase, pieces in _differences(unbroken, killed, clocks):
        is_restored = phase == STATE and step in resumes
        effects = [piece for piece in pieces if not piece.startswith(ATTRIBUTE)]
        # A variable that begins to differ together with the weights is no cause of that.
        if phase == STATE and (is_restored or not effects):
            lost = [piece for piece in pieces if piece.startswith(ATTRIBUTE)]
            since = {piece: since.get(piece, step + is_restored) for piece in lost}
        if effects:
            raise _failure(step + is_restored, effects[0], since, resumes, is_restored)
    return lost


def _failure(
    step: int, effect: str, lost: dict[str, int], resumes: list[int], is_restored: bool
) -> OnwardError:
    fix = "Keep what changes in an attribute of the module, as a tensor or a plain value."
    causes = sorted(lost, key=lost.__getitem__)
    if effect.startswith(BATCH):
        piece, more = effect, f" Before it, {some(causes, 3)} differed." * bool(lost)
        fix = "Let a sample depend only on its index, the epoch and the global random generators."
    elif lost and not is_restored:
        piece, more = causes[0], f" At step {step} it shows in {effect}."
        more += f" The cause may also be {some(causes[1:], 3)}." * (len(lost) > 1)
        step = lost[piece]
    elif is_restored:
        piece, more = effect, " It did not come back as it was saved."
        fix = "Check its state_dict and load_state_dict, and the hooks at the start of a fit."
    else:
        piece, more = effect, " The batch, and all saved state before that step, were equal."
        fix = f"Look for hidden state, such as an iterator or a library's object. {fix}"
    earlier = [resume for resume in resumes if resume < step]
    when = f"after the resume at step {earlier[-1]}" if earlier else "before any resume"
    return OnwardError(f"The runs differ, first at step {step}, {when}: {piece}.{more}", fix)


def _differences(
    left: Order, right: Order, ignoring: Collection[str] = (), until: float = math.inf
) -> Iterator[Difference]:
    """In the order of time, up to the work of step `until`. The rows of metrics.csv come last."""
    files = (file for run in (left, right) for file in run.fingerprints.glob("*-0.json"))
    for step, phase, _ in sorted({tuple(map(int, file.stem.split("-"))) for file in files}):
        if (step, phase) > (until, WORK):
            return
        one, other = (_fingerprint(run, step, phase) for run in (left, right))
        pieces = unequal(one, other) if one and other else [LENGTH]
        pieces = [piece for piece in pieces if piece not in ignoring]
        yield Difference(step, phase, sorted(pieces, key=_place))
    if until < math.inf:
        return
    for step, cells in row_differences(
        Run(left.folder).metrics_file, Run(right.folder).metrics_file
    ):
        if pieces := [COLUMN + name for name in cells if COLUMN + name not in ignoring]:
            yield Difference(step + 1, END, pieces)  # a row's step counts from 0


def _fingerprint(run: Order, step: int, phase: int) -> dict[str, str]:
    fingerprint: dict[str, str] = {}
    for rank in count():
        if not (file := run.fingerprints / f"{step}-{phase}-{rank}.json").exists():
            break
        where = f" on rank {rank}" * bool(rank)
        fingerprint |= {name + where: bits for name, bits in json.loads(file.read_bytes()).items()}
    return fingerprint


def _place(piece: str) -> int:
    kinds = (*FIRST, "", *LAST)
    return next((n for n, kind in enumerate(kinds) if kind and piece.startswith(kind)), len(FIRST))
