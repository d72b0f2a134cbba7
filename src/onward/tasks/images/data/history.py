"""Which pictures a run's starting weights have met, from the folders of the runs before it."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import UserError
from onward.engine.run import Run
from onward.tasks.images.data.listing import SPLITS, Picture, composed
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.data.stable_split import History, StableSplitter

log = logging.getLogger(__name__)
UNKNOWN = History(is_whole=False)
MOST_ANCESTORS = 100  # a folder that was reused can make a run its own ancestor


def history_of(weights: str, pictures: list[Picture], ancestors: int = 0) -> History:
    """`pictures` are today's. One that was saved again under its old name is still the old one."""
    path = Path(weights).absolute()
    run = Run(Checkpoint(path, {}).run_folder or path)
    manifest, counts = SplitManifest.read(run.folder), run.summary.get("counts", {})
    is_cut = len(manifest.pictures) != sum(counts.get(split, 0) for split in SPLITS)
    if manifest.splitter is None or is_cut or ancestors > MOST_ANCESTORS:
        return UNKNOWN
    if isinstance(manifest.splitter, StableSplitter):
        before = manifest.splitter.history
    else:
        before = _history_from_settings(run, pictures, ancestors + 1)
    renewed = _saved_again(manifest, pictures)
    trained = before.trained | manifest.digests("train") | renewed.digests("train")
    validated = before.validated | manifest.digests("val") | renewed.digests("val")
    return History(trained, validated - trained, before.is_whole)


def with_departed(history: History, manifest: SplitManifest, pictures: list[Picture]) -> History:
    """On a resume: with the run's own training pictures that have left its training data."""
    stayed = {picture.digest for picture in pictures if picture.split not in ("val", "test")}
    departed = manifest.digests("train") - stayed - manifest.digests("val", "test")
    return replace(history, trained=history.trained | departed)


def warn_of_leaks(history: History, pictures: list[Picture], weights: str) -> None:
    scored = [picture for picture in pictures if picture.split != "train"]
    if seen := sum(picture.digest in history.trained for picture in scored):
        log.warning(
            "%s was trained on %d of the %d val and test pictures, so the scores are too high.",
            *(weights, seen, len(scored)),
        )
    elif not history.is_whole:
        log.warning(
            "Onward cannot know which pictures %s was trained on. If any of them is among these "
            "val or test pictures, the scores are too high. Only a run's folder has that record.",
            weights,
        )


def _history_from_settings(run: Run, pictures: list[Picture], ancestors: int) -> History:
    with suppress(UserError):
        if settings := run.read_settings():
            weights = settings.get("model", {}).get("weights")
            return history_of(str(weights), pictures, ancestors) if weights else History()
    return UNKNOWN


def _saved_again(manifest: SplitManifest, pictures: list[Picture]) -> SplitManifest:
    """Today's pictures with a known name and an unknown content, in the splits of those names."""
    known, splits = manifest.digests(*SPLITS), {p.name: p.split for p in manifest.pictures}
    named = [picture._replace(split=splits.get(composed(picture.name))) for picture in pictures]
    if all(picture.split != "val" for picture in named):
        return SplitManifest()  # other data, which only numbers its files in the same way
    return SplitManifest(pictures=[picture for picture in named if picture.digest not in known])
