"""What `train ckpt_path=...` continues from, on this disk or in `checkpoint.mirror`."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onward.config.compose import compose
from onward.config.request import Request
from onward.config.settings import Settings
from onward.config.stored import course_changes, upgrade
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.mirror import Mirror, Uploader
from onward.engine.checkpoint.store import ALIASES, Store, named_run, open_checkpoint
from onward.engine.errors import UserError
from onward.engine.files import replacing
from onward.engine.run import RUNS, Run

log = logging.getLogger(__name__)
mirror_at = cache(Mirror)  # one for a URL: it remembers what need not be sent again


@dataclass(frozen=True)
class ResumePoint:
    settings: dict[str, Any]
    checkpoint: Checkpoint | None
    run: Run | None
    """The run to carry on in, already locked. None means that a new one must be forked."""


def find_resume_point(held: ExitStack, request: Request) -> ResumePoint | None:
    """None if `ckpt_path=last` finds no run at all."""
    ckpt_path, run_dir = str(request.paths["ckpt_path"]), request.paths.get("run_dir")
    run = named_run(ckpt_path, run_dir)
    if ckpt_path == "last":
        return _last(held, request, run, is_named=run_dir is not None)
    if run and ckpt_path not in ALIASES and _is_same(run_dir, run):
        return _newest_of(held, run)
    named = open_checkpoint(ckpt_path, run_dir, prefer="last")
    run = Run(named.run_folder) if named.run_folder else None
    if run and run.config_file.is_file():
        store = Store(run.checkpoints)
        if Path(ckpt_path).suffix == ".ckpt":
            with suppress(OSError):  # nothing is pruned from a read-only folder
                store.pin(named.step)
        newest = store.newest()
        if newest and newest.step == named.step and _is_same(run_dir, run):
            return _newest_of(held, run)
    return ResumePoint(named.settings, named, run=None)


def copy_checkpoints(start: Checkpoint, run: Run) -> Checkpoint:
    """Give a fork its own copies of its first checkpoint and of the best one before that."""
    old, new = Store(start.path.parent), Store(run.checkpoints)
    best = [step for step in start.ranking()[:1] if start.run_folder and step in old.steps()]
    for step, source in (
        {step: old.path(step) for step in best} | {start.step: start.path}
    ).items():
        with replacing(new.path(step)) as copy:
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, copy)
    first = Checkpoint(new.path(start.step), start.contents)
    new.repair(first)
    return first


def _last(held: ExitStack, request: Request, run: Run | None, is_named: bool) -> ResumePoint | None:
    """`ckpt_path=last`, which also looks in the mirror."""
    saved = run.read_settings() if run else None
    if "checkpoint.mirror" in request.paths:
        url = request.paths["checkpoint.mirror"]
    else:
        url = (saved or compose(request).values)["checkpoint"]["mirror"]
    has_copy = False
    if url:
        run, has_copy = mirrored_run(url, run, is_named)
    if run is None or not (has_copy or run.exists()):
        return None
    return _newest_of(held, run, url if has_copy else None)


def _newest_of(held: ExitStack, run: Run, mirror_url: str | None = None) -> ResumePoint:
    held.enter_context(run.owned())
    if mirror_url:
        fetch(mirror_url, run)
    store = Store(run.checkpoints)
    checkpoint, settings = store.newest(), run.read_settings()
    if checkpoint:
        store.repair(checkpoint)
        checkpoint = Checkpoint(store.path(checkpoint.step), checkpoint.contents)
        return ResumePoint(settings or checkpoint.settings, checkpoint, run)
    if run.summary.get("saved_step") or settings is None:
        raise UserError(
            f"The checkpoints of {run.folder} are gone.",
            "Copy them back from a backup or a mirror, or start again in a new run_dir.",
        )
    log.info("%s has no checkpoint yet, so it starts from its config.yaml.", run.folder)
    return ResumePoint(settings, None, run)


def _is_same(run_dir: str | None, run: Run) -> bool:
    return run_dir is None or Path(run_dir).resolve() == run.folder.resolve()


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
            now = upgrade(run.read_settings() or {})
            if ours and (changes := course_changes(upgrade(ours), now, Settings)):
                log.info(
                    "The mirror was ahead, with other settings: %s.", "; ".join(changes.values())
                )


@contextmanager
def mirroring(config: Settings, run: Run) -> Iterator[None]:
    if not (url := config.checkpoint.mirror):
        yield
        return
    uploader = Uploader(mirror_at(url), run, str(config.id))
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
