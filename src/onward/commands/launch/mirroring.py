"""`checkpoint.mirror`: consulted before a resume, and fed during training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from onward.commands.config.changes import course_changes
from onward.commands.config.settings import Settings
from onward.engine.checkpoint.mirror import Mirror, Uploader
from onward.engine.checkpoint.store import Store
from onward.engine.errors import UserError
from onward.engine.run import RUNS, Run

log = logging.getLogger(__name__)
mirror_at = cache(Mirror)  # one for a URL: it remembers what need not be sent again


def mirrored_run(url: str, named: Run | None, is_named: bool) -> tuple[Run | None, bool]:
    """The folder to continue in, and whether the mirror holds a run."""
    settings: dict[str, Any] | None = None
    with _reaching(url, named):
        settings = mirror_at(url).settings()
    if settings is None or is_named:
        return named, settings is not None
    runs = (Run(file.parent) for file in RUNS.glob("*/config.yaml"))
    twins = [run for run in runs if (run.read_settings() or {}).get("id") == settings["id"]]
    newest = max(twins, key=lambda run: run.launched, default=None)
    return newest or Run.create(settings["name"] or "mirrored"), True


def fetch(url: str, run: Run) -> None:
    with _reaching(url, run):
        theirs, ours = mirror_at(url).settings(), run.read_settings()
        if theirs and (ours is None or ours["id"] == theirs["id"]):
            mirror_at(url).download(run)
            now = Settings(run.read_settings() or {})
            if ours and (changes := course_changes(Settings(ours), now)):
                log.info(
                    "The mirror was ahead, with other settings: %s.", "; ".join(changes.values())
                )


@contextmanager
def mirroring(settings: Settings, run: Run) -> Iterator[None]:
    if not (url := settings["checkpoint.mirror"]):
        yield
        return
    uploader = Uploader(mirror_at(url), run, settings["id"])
    with _reaching(url, run):
        uploader.claim()
    with uploader.running():
        yield


@contextmanager
def _reaching(url: str, run: Run | None) -> Iterator[None]:
    """A run with checkpoints on this disk goes on through an outage. Others must not guess."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each filesystem has its own kinds
        if not (run and Store(run.checkpoints).steps()):
            raise UserError(
                f"Cannot reach checkpoint.mirror={url}: {error}",
                "Check the URL, the network and the credentials, or set checkpoint.mirror=null.",
            ) from error
        log.warning("Cannot reach %s (%s). Going on from the checkpoints on this disk.", url, error)
