"""What `train ckpt_path=...` continues from, on this disk or in `checkpoint.mirror`."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.config.compose import compose, with_secrets
from onward.config.request import Request
from onward.engine.checkpoint.archive import read_archive
from onward.engine.checkpoint.format import KEY, Checkpoint
from onward.engine.checkpoint.store import (
    ALIASES,
    CheckpointsGone,
    Store,
    named_run,
    open_checkpoint,
)
from onward.engine.files import set_aside
from onward.engine.run import MadeByScript, NotSettings, Run, dump_settings
from onward.engine.secrets import is_masked
from onward.launch.mirroring import fetch, mirrored_run

log = logging.getLogger(__name__)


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
