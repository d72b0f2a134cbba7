"""A launch and its `checkpoint.mirror`: finding the run there, fetching it, and uploading."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.stored import course_changes, upgrade
from onward.engine.checkpoint.claim import Claimant, forget_claim, original_of
from onward.engine.checkpoint.mirror import Mirror, MirrorTaken
from onward.engine.checkpoint.store import Store
from onward.engine.checkpoint.uploader import Uploader
from onward.engine.errors import UserError
from onward.engine.run import RUNS, Run, parse_settings

if TYPE_CHECKING:
    from onward.launch.planning import RunPlan

log = logging.getLogger(__name__)
mirror_at = cache(Mirror)  # one for a URL: it remembers what need not be sent again


def mirrored_run(url: str, named: Run | None, is_named: bool) -> tuple[Run | None, bool]:
    """The folder to continue in, and whether the mirror holds a run."""
    settings: dict[str, Any] | None = None
    with _reaching(url, named):
        settings = mirror_at(url).settings()
    if settings is None or is_named:
        return named, settings is not None
    twins = [
        Run(file.parent)
        for file in RUNS.glob("*/config.yaml")
        if (parse_settings(file.read_bytes()) or {}).get("id") == settings["id"]
    ]
    newest = max(twins, key=lambda run: run.launched, default=None)
    return newest or Run.create(settings.get("name") or "mirrored"), True


def fetch(url: str, run: Run, ours: dict[str, Any] | None) -> None:
    """Only what continues the run's own history. `mirroring` speaks of any other."""
    if original_of(run):
        return
    with _reaching(url, run), suppress(MirrorTaken) if ours else nullcontext():
        if settings := ours or mirror_at(url).settings():
            Claimant(
                mirror_at(url), run, settings.get("id", ""), partial(_changes, settings)
            ).fetch()


@contextmanager
def mirroring(plan: "RunPlan") -> Iterator[None]:
    """A mirror that is not this run's is refused if it was typed now, and else let go."""
    uploader, is_typed = None, "checkpoint.mirror" in plan.request.paths
    try:
        if url := plan.config.checkpoint.mirror:
            uploader = _claimed(url, plan, is_typed)
    except MirrorTaken as taken:
        if is_typed or plan.checkpoint is None:
            raise
        fix = "Give it a URL of its own to have one."
        log.warning("%s This run goes on without a mirror. %s", taken.cause, fix)
        plan.config = plan.config.updated({"checkpoint.mirror": None})
        forget_claim(plan.run)  # from here on, its history may part from the mirror's
    with uploader.running() if uploader else nullcontext():
        yield


def _claimed(url: str, plan: "RunPlan", is_typed: bool) -> Uploader:
    mirror, run, run_id = mirror_at(url), plan.run, str(plan.config.id)
    if (original := original_of(run)) and plan.before:
        has_parted = _changes(plan.before.to_dict(), plan.config.to_dict())
        if url != plan.before.checkpoint.mirror:
            forget_claim(run)
        elif has_parted or plan.config.allow_data_change or not is_typed:
            raise MirrorTaken(url, f"belongs to {original.folder}, of which this is a copy")
    resuming = bool(plan.request.paths.get("ckpt_path"))
    changes = partial(_changes, run.read_settings() or {})
    uploader = Uploader(mirror, run, run_id, Claimant(mirror, run, run_id, changes, resuming))
    with _reaching(url, run):
        uploader.claim()
    return uploader


def _changes(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """An `auto` that two machines resolved differently does not count."""
    trees = upgrade(ours), upgrade(theirs)
    automatic = set(trees[0].get("resolved") or ()) & set(trees[1].get("resolved") or ())
    return [
        change
        for key, change in course_changes(*trees, Settings).items()
        if key not in automatic and trees[1].get(key) != AUTO
    ]


@contextmanager
def _reaching(url: str, run: Run | None) -> Iterator[None]:
    """A run with checkpoints on this disk goes on through an outage. Others must not guess."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each filesystem has its own kinds
        mirror_at(url).disconnect()
        if not (run and Store(run.checkpoints).steps()):
            raise UserError(
                f"Cannot reach checkpoint.mirror={url}: {error}",
                "Check the URL, the network and the credentials, or set checkpoint.mirror=null.",
            ) from error
        log.warning("Cannot reach %s (%s). Going on from the checkpoints on this disk.", url, error)
