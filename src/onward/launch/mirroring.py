"""A launch and its `checkpoint.mirror`: finding the run there, fetching it, and uploading."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.config.compose import overlay
from onward.config.request import Request
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.stored import course_changes, keep_resolved, reopened, with_defaults
from onward.config.tree import Tree
from onward.engine.checkpoint.claim import Claimant, Intent, forget_claim
from onward.engine.checkpoint.mirror import Mirror, MirrorTaken
from onward.engine.checkpoint.uploader import Uploader
from onward.engine.run import RUNS, Run
from onward.launch.tasks import opened, task_class

if TYPE_CHECKING:
    from onward.launch.planning import RunPlan

log = logging.getLogger(__name__)
_shared = cache(Mirror)  # one for a URL: it remembers what was fetched and sent


def mirror_at(url: str) -> Mirror:
    return _shared(url if "://" in url else str(Path(url).absolute()))


def mirrored_run(url: str, named: Run | None, is_named: bool) -> tuple[Run | None, bool]:
    """The folder to continue in, and whether the mirror holds a run."""
    settings: dict[str, Any] | None = None
    with mirror_at(url).reaching(named):
        settings = mirror_at(url).settings()
    if settings is None or is_named:
        return named, settings is not None
    runs = (Run(file.parent) for file in RUNS.glob("*/config.yaml"))
    twins = [run for run in runs if run.saved_id() == settings["id"]]
    # A copy keeps its original's time, but the saved run_dir tells them apart.
    holder = Path(settings.get("run_dir") or "").resolve()
    found = max(twins, key=lambda run: (run.folder.resolve() == holder, run.launched), default=None)
    return found or Run.create(settings.get("name") or "mirrored"), True


def fetch(url: str, run: Run, ours: dict[str, Any] | None, request: Request) -> None:
    """Only what continues the run's own history. `mirroring` speaks of any other."""
    mirror, intent = mirror_at(url), _intent(ours, request)
    with mirror.reaching(run), suppress(MirrorTaken) if ours else nullcontext():
        if theirs := mirror.settings():
            Claimant(mirror, run, (ours or theirs).get("id", ""), intent).fetch()


@contextmanager
def mirroring(plan: "RunPlan") -> Iterator[None]:
    """A mirror that is not this run's is refused if it was typed now, and else let go."""
    uploader = None
    try:
        if url := plan.config.checkpoint.mirror:
            uploader = _claimed(url, plan)
    except MirrorTaken as taken:
        if "checkpoint.mirror" in plan.request.paths or plan.checkpoint is None:
            raise
        fix = "Give it a URL of its own to have one."
        log.warning("%s This run goes on without a mirror. %s", taken.cause, fix)
        plan.config = plan.config.updated({"checkpoint.mirror": None})
        forget_claim(plan.run)  # from here on, its history may part from the mirror's
    with uploader.running() if uploader else nullcontext():
        yield


def _claimed(url: str, plan: "RunPlan") -> Uploader:
    mirror, run, run_id = mirror_at(url), plan.run, str(plan.config.id)
    intent = _intent(run.read_settings() if plan.checkpoint else None, plan.request)
    uploader = Uploader(mirror, run, run_id, Claimant(mirror, run, run_id, intent))
    with mirror.reaching(run):
        uploader.claim()
    return uploader


def _intent(ours: dict[str, Any] | None, request: Request) -> Intent:
    is_typed = "checkpoint.mirror" in request.paths
    if ours is None:
        return Intent(bool(request.paths.get("ckpt_path")), replaces_original=is_typed)
    saved = opened(ours, request)
    schema, asked = task_class(saved).Config, overlay(reopened(saved), request)
    keep_resolved(asked, saved, schema)

    def changes(theirs: dict[str, Any]) -> list[str]:
        """What is typed again here, as it was there, does not count."""
        tree = with_defaults(theirs, schema)
        differing = _differences(asked, tree, schema)
        return [text for key, text in _differences(saved, tree, schema).items() if key in differing]

    is_altered = _differences(saved, asked, schema) or asked.get("allow_data_change")
    return Intent(True, replaces_original=is_typed and not is_altered, changes=changes)


def _differences(ours: Tree, theirs: Tree, schema: type[Settings]) -> dict[str, str]:
    """An `auto` that two machines resolved differently does not count."""
    automatic = set(ours.get("resolved") or ()) & set(theirs.get("resolved") or ())
    return {
        key: change
        for key, change in course_changes(ours, theirs, schema).items()
        if key not in automatic and AUTO not in (ours.get(key), theirs.get(key))
    }
