"""What `train ckpt_path=...` continues from, on this disk or in `checkpoint.mirror`."""

import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onward.config.checking import opened, task_class
from onward.config.compose import compose, overlay, with_secrets
from onward.config.request import Request
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.config.stored import course_changes, keep_resolved, reopened, with_defaults
from onward.config.tree import Tree
from onward.engine.checkpoint import archive
from onward.engine.checkpoint.archive import read_archive
from onward.engine.checkpoint.format import KEY, Checkpoint, DamagedCheckpoint
from onward.engine.checkpoint.mirror import Claimant, Intent, Mirror, MirrorTaken
from onward.engine.checkpoint.snapshot import with_masked_hparams
from onward.engine.checkpoint.store import (
    ALIASES,
    CheckpointsGone,
    Store,
    named_run,
    open_checkpoint,
)
from onward.engine.files import replacing, set_aside
from onward.engine.run import FOLDS, RUNS, MadeByScript, NotSettings, Run, dump_settings
from onward.engine.secrets import is_masked, masked, masked_description, redact

log = logging.getLogger(__name__)
_shared = cache(Mirror)  # one for a URL: it remembers what was fetched and sent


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
        return _newest_of(held, request, run, _mirror_url(request, run))
    named = open_checkpoint(ckpt_path, run_dir, prefer="last")
    run = Run(named.run_folder) if named.run_folder else None
    if run and run.config_file.is_file():
        store = Store(run.checkpoints)
        if Path(ckpt_path).suffix == ".ckpt":
            with suppress(OSError):  # nothing is pruned from a read-only folder
                store.pin(named.step)
        newest = store.newest()
        if newest and newest.step == named.step and _is_same(run_dir, run):
            return _newest_of(held, request, run)
    return ResumePoint(named.settings, named, run=None)


def saved_settings(run: Run, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    """Those in config.yaml, unless it is cut or damaged. Then the checkpoint knows better."""
    if run.script is not None:
        raise MadeByScript(run.folder)
    settings = run.resumable_settings()
    if checkpoint is None:
        if settings is None and run.config_file.is_file():
            raise NotSettings(run.config_file)
        return settings
    if settings is None or settings == checkpoint.settings:
        return checkpoint.settings
    # What is left of a cut file is often valid YAML, so the two are compared as they were written.
    text = run.config_file.read_bytes()
    whole = dump_settings(read_archive(checkpoint.path, mmap=True)[KEY]["settings"]).encode()
    is_cut = len(text) < len(whole.rstrip()) and whole.startswith(text)
    is_whole = not is_cut and settings.keys() >= checkpoint.settings.keys()
    return settings if is_whole else checkpoint.settings


def _last(held: ExitStack, request: Request, run: Run | None, is_named: bool) -> ResumePoint | None:
    """`ckpt_path=last`, which also looks in the mirror."""
    has_copy = False
    if url := _mirror_url(request, run):
        run, has_copy = mirrored_run(url, run, is_named)
    if run is None or not (has_copy or run.exists()):
        return None
    return _newest_of(held, request, run, url if has_copy else None)


def _mirror_url(request: Request, run: Run | None) -> str | None:
    if "checkpoint.mirror" in request.paths:
        return request.paths["checkpoint.mirror"]
    stored = _settings_with_mirror(run)
    url = (with_secrets(stored, request) if stored else compose(request))["checkpoint.mirror"]
    return None if is_masked(url) else url  # the run says what it lacks, once it is open


def _settings_with_mirror(run: Run | None) -> dict[str, Any] | None:
    """A checkpoint is large, so it is read only if config.yaml is not whole up to its `id`."""
    if run is None or not run.exists():
        return None
    if run.saved_id():
        return run.read_settings()
    return saved_settings(run, Store(run.checkpoints).newest())


def _newest_of(held: ExitStack, request: Request, run: Run, url: str | None = None) -> ResumePoint:
    """After fetching from the mirror at `url`."""
    store = Store(run.checkpoints)
    if not any(run.checkpoints.glob("*.ckpt*")):
        run.require_no_users_files()
    held.enter_context(run.owned())
    if url:
        fetch(url, run, _settings_with_mirror(run), request)
    settings = saved_settings(run, checkpoint := store.newest())
    if checkpoint and settings:
        if settings != run.resumable_settings():
            _restore_settings(run, settings)
        store.repair(checkpoint)
        checkpoint = Checkpoint(store.path(checkpoint.step), checkpoint.contents)
        return ResumePoint(settings, checkpoint, run)
    if run.summary.get("saved_step") or settings is None:
        raise CheckpointsGone(run)
    if (run.folder / FOLDS).is_dir():
        log.info("Continuing the cross-validation in %s.", run.folder)
    else:
        log.info("%s has no checkpoint yet, so it starts from its config.yaml.", run.folder)
    return ResumePoint(settings, None, run)


def _restore_settings(run: Run, settings: dict[str, Any]) -> None:
    if run.config_file.exists():
        log.warning(
            "%s is cut or damaged, so the checkpoint's settings are used. It is kept as %s.",
            run.config_file,
            set_aside(run.config_file, "damaged").name,
        )
    run.write_settings(settings)


def _is_same(run_dir: str | None, run: Run) -> bool:
    return run_dir is None or Path(run_dir).resolve() == run.folder.resolve()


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
    """Only what continues the run's own history. Claiming the mirror refuses any other."""
    mirror, intent = mirror_at(url), intent_of(ours, request)
    with mirror.reaching(run), suppress(MirrorTaken) if ours else nullcontext():
        if theirs := mirror.settings():
            Claimant(mirror, run, (ours or theirs).get("id", ""), intent).fetch()


def intent_of(ours: dict[str, Any] | None, request: Request) -> Intent:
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


def drop_stored_secrets(run: Run, newest: Checkpoint) -> Checkpoint:
    """For a run that was stored with them, before it is continued or mirrored.

    The newest checkpoint comes last, so a launch that is killed here leaves this to the next.
    """
    run.write_settings(run.read_settings() or newest.settings)
    run.update()
    run.report_file.unlink(missing_ok=True)
    run.log_file.write_text(redact(run.log_file.read_text("utf-8", "replace")), "utf-8")
    store = Store(run.checkpoints)
    for path in map(store.path, store.steps()):
        file = path / archive.INDEX_FILE if path.is_dir() else path
        try:
            saved = archive.read_archive(file)
        except DamagedCheckpoint:
            continue
        holder = saved["contents"] if path.is_dir() else saved
        holder.update(_without_secrets(holder))
        with replacing(file) as temporary:
            archive.write_archive(saved, temporary)
    store.repair(newest := Checkpoint(newest.path, _without_secrets(newest.contents)))
    log.warning(
        "%s held secrets, which are now masked there. Change them, if it was ever shared. "
        "A later resume takes them from the command or from your configs.",
        run.folder,
    )
    return newest


def _without_secrets(contents: dict[str, Any]) -> dict[str, Any]:
    ours = contents[KEY] | {"settings": masked(contents[KEY]["settings"])}
    return with_masked_hparams(contents) | {KEY: ours | {"task": masked_description(ours["task"])}}
