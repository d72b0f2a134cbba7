"""The images that `predict` writes beside its table: copies by label, and heat maps."""

import filecmp
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from onward.engine.files import clear_abandoned, shortened
from onward.engine.outputs import writing_output
from onward.inference.answers import Labels, Prediction
from onward.inference.predictor import Outcome, Predictor

log = logging.getLogger(__name__)
NO_LABEL, UNKNOWN = "_none", "_unknown"
NOT_IN_A_NAME = re.compile(rf"[/\\%\x00-\x1f]|^\.|^(?={NO_LABEL}$|{UNKNOWN}$)_")


def with_copies(
    outcomes: Iterable[tuple[str, Outcome]], folder: Path
) -> Iterator[tuple[str, Outcome]]:
    """Passes `outcomes` on. Nothing is replaced, and a second sorting adds no second copies."""
    _clear_abandoned_under(folder)
    if folder.is_dir() and any(folder.iterdir()):
        log.warning("%s is not empty. What it holds stays, also an earlier sorting.", folder)
    taken: Counter[Path] = Counter()
    for file, outcome in outcomes:
        for name in _folders(outcome) if isinstance(outcome, Prediction) else ():
            _copy(Path(file), shortened(folder / name) / Path(file).name, taken)
        yield file, outcome


def _clear_abandoned_under(folder: Path) -> None:
    """A killed command may have written into folders that this one will not."""
    for inner, _, _ in os.walk(folder):
        clear_abandoned(Path(inner))


def _folders(answer: Prediction) -> list[str]:
    if answer.known is False:
        return [UNKNOWN]
    labels = answer.labels if isinstance(answer, Labels) else [answer.label]
    names = [NOT_IN_A_NAME.sub(lambda found: f"%{ord(found[0]):02X}", label) for label in labels]
    return names or [NO_LABEL]


def _copy(source: Path, wanted: Path, taken: Counter[Path]) -> None:
    """Namesakes become a.jpg, a_2.jpg and so on."""
    while True:
        taken[wanted] += 1
        number = taken[wanted]
        target = shortened(wanted.with_stem(f"{wanted.stem}_{number}") if number > 1 else wanted)
        if not target.exists():
            with writing_output(target, "sort") as temporary:
                shutil.copy2(source, temporary)
            return
        if filecmp.cmp(source, target, shallow=False):
            return


def with_overlays(
    outcomes: Iterable[tuple[str, Outcome]], predictor: Predictor, source: Path, folder: Path
) -> Iterator[tuple[str, Outcome]]:
    """Passes `outcomes` on. A map's name keeps the file's suffix, to tell a.jpg from a.png."""
    mark, base, has_warned = PngInfo(), source if source.is_dir() else source.parent, False
    mark.add_text("Software", "Onward")
    _clear_abandoned_under(folder)
    for file, outcome in outcomes:
        if not isinstance(outcome, Exception):
            path = shortened(folder / f"{Path(file).relative_to(base)}.png")
            overlay = predictor.overlay(file)
            if path.exists() and not has_warned:
                has_warned = True
                log.warning("Replacing the earlier heat maps in %s.", folder)
            with writing_output(path, "explain") as temporary:
                overlay.save(temporary, "png", pnginfo=mark, compress_level=1)
        yield file, outcome
