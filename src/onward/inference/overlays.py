"""`predict explain=FOLDER`: a heat map for each file, in folders like those of the input."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from onward.engine.outputs import writing_output
from onward.inference.predictor import Outcome, Predictor

log = logging.getLogger(__name__)


def with_overlays(
    outcomes: Iterable[tuple[str, Outcome]], predictor: Predictor, source: Path, folder: Path
) -> Iterator[tuple[str, Outcome]]:
    """Passes `outcomes` on. A map's name keeps the file's suffix, to tell a.jpg from a.png."""
    mark, base, has_warned = PngInfo(), source if source.is_dir() else source.parent, False
    mark.add_text("Software", "Onward")
    for file, outcome in outcomes:
        if not isinstance(outcome, Exception):
            path, overlay = folder / f"{Path(file).relative_to(base)}.png", predictor.overlay(file)
            if path.exists() and not has_warned:
                has_warned = True
                log.warning("Replacing the earlier heat maps in %s.", folder)
            with writing_output(path, "explain") as temporary:
                overlay.save(temporary, "png", pnginfo=mark, compress_level=1)
        yield file, outcome
