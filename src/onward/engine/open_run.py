"""What the first rank does around a fit: it opens the run's folder, and records how it went."""

import logging
import math
import os
import re
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from onward.engine.checkpoint.archive import INDEX_FILE, is_foreign
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.mirror import Claimant, Intent, Mirror, Uploader
from onward.engine.checkpoint.stock import is_stock, read_start
from onward.engine.checkpoint.store import ALIASES, CheckpointsGone, Store, named_run
from onward.engine.console import speaking
from onward.engine.diagnose.incident import NonFinite
from onward.engine.errors import OnwardError, UserError, argument
from onward.engine.files import digest, replacing, set_aside
from onward.engine.hardware.devices import versions
from onward.engine.resume.signals import Stopped
from onward.engine.run import FOLDS, NotARunsFile, Run
from onward.engine.secrets import masked

log = logging.getLogger(__name__)
LOG_LINE = re.compile(rb"\d{4}-\d\d-\d\d [\d:,]+ [A-Z]+ ")


@dataclass
class OpenRun:
    run: Run
    checkpoint: Checkpoint | None
    """The one to go on from."""
    description: dict[str, Any]
    """It goes under the `onward` key of every checkpoint."""
    settings_changed: bool = False
    allow_data_change: bool = False
    deadline: float = math.inf
    weights_only: bool | None = None
    replay_command: Callable[[Path], str] | None = None
    """The command that runs a step again which the guard has kept."""

    def __fspath__(self) -> str:
        """Lightning is given it as `ckpt_path`."""
        return str(self.run.folder)

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint is large, so it travels to other ranks as its path."""
        return vars(self) | {"checkpoint": self.checkpoint and self.checkpoint.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        path = state["checkpoint"]
        vars(self).update(state, checkpoint=path and read_start(path, state["weights_only"]))


class RunOwner(Protocol):
    """A command, which opens the run before its program builds the Trainer."""

    def begin(self, trainer: Any, model: Any, data: Any, ckpt_path: Any) -> OpenRun | None:
        """None if there is nothing left to train."""

    def test(self, model: Any, data: Any) -> dict[str, float] | None:
        """None if the Trainer is to test these itself."""


@contextmanager
def open_run(
    folder: Path,
    ckpt_path: str | None,
    mirror: str | None,
    environment: dict[str, Any],
    weights_only: bool | None = None,
) -> Iterator[OpenRun]:
    """Hold the run of a script: its lock, its log, its mirror and its status."""
    run = _script_run(folder)
    source = _named_checkpoint(run, ckpt_path)
    with speaking(), run.owned(), ExitStack() as held:
        remote = Mirror(str(mirror)) if mirror else None
        masked(mirror)  # from here on, a password in it is kept out of every message
        opened = _open(run, ckpt_path, source, remote, weights_only)
        opened.description |= {"versions": versions(), "environment": environment}
        if remote:
            held.callback(remote.disconnect)
            run_id, intent = opened.description["settings"]["id"], _intent(ckpt_path)
            uploader = Uploader(remote, run, run_id, Claimant(remote, run, run_id, intent))
            with remote.reaching(run):
                uploader.claim()
            held.enter_context(uploader.running())
        now = environment | versions()
        record_start(run, opened.checkpoint, now, compared=now)
        try:
            yield opened
        except BaseException as error:
            if isinstance(error, Exception):
                log.debug("The traceback:", exc_info=True)
            record_early_end(run, error, 'trainer.fit(..., ckpt_path="last")')
            raise
        run.update(status="finished")


def record_start(
    run: Run,
    checkpoint: Checkpoint | None,
    environment: dict[str, Any],
    compared: Iterable[str],
    changes: Sequence[str] = (),
) -> None:
    """`compared` names the parts of `environment` whose change is worth saying."""
    run.update(
        status="running",
        error=None,
        launched=datetime.now(UTC).isoformat(),
        process=f"{os.getpid()} on {socket.gethostname()}",
        global_step=checkpoint.step if checkpoint else 0,
        environment=environment,
    )
    if checkpoint is None:
        log.info("Run folder: %s", run.folder)
        return
    log.info("Resuming %s from %s, at step %d.", run.folder, checkpoint.path.name, checkpoint.step)
    if is_stock(checkpoint):
        log.warning(
            "%s is a stock Lightning checkpoint, which holds neither the order of the data nor the "
            "random state. This first resume is not exact; later ones are.",
            checkpoint.path,
        )
        compared = ()
    was, now = checkpoint.ours["versions"] | checkpoint.ours["environment"], environment
    differing = (f"{n}: {was.get(n)} -> {now[n]}" for n in compared if was.get(n) != now[n])
    if changed := "; ".join([*changes, *differing]):
        log.info("Changed: %s. From here on the run is no longer the same bit for bit.", changed)
    run.note(checkpoint.step, "resume", changed or "resumed")


def record_early_end(run: Run, error: BaseException, resume_hint: str) -> None:
    """Leave the status, and say how to continue."""
    step = max(Store(run.checkpoints).steps(), default=0)
    has_failed = isinstance(error, Exception)
    reason = str(error) if has_failed else getattr(error, "reason", type(error).__name__)
    if isinstance(error, Stopped):
        in_folds = not step and (run.folder / FOLDS).is_dir()
        saved = "with the folds' work saved" if in_folds else f"saved up to step {step}"
        log.info("Stopped by %s, %s. To continue:\n  %s", reason, saved, resume_hint)
    elif isinstance(error, OnwardError) and step and argument("ckpt_path", "last") not in error.fix:
        # A resume is exact, so it would meet the same non-finite value.
        verb = "With the cause removed, continue" if isinstance(error, NonFinite) else "To continue"
        error.fix += f"\nSaved up to step {step}. {verb}: {resume_hint}"
    with suppress(OSError, OnwardError):  # a full disk must not hide the first error
        status = "failed" if has_failed else "stopped"
        run.update(status=status, global_step=step, error=reason if has_failed else None)
        run.note(step, "stop", reason.partition("\n")[0])


def _script_run(folder: Path) -> Run:
    """The folder may be the working directory, so what is in it may be the user's."""
    if re.match(r"[\w+]{2,}:/", str(folder)):  # a Path keeps only one of the two slashes
        raise UserError(
            "default_root_dir is a URL, and a run needs a local or shared folder.",
            "Give the URL as mirror=, and a folder as default_root_dir.",
        )
    run = Run(Path(folder))
    if run.script is None and run.saved_id():
        raise UserError(
            f"{run.folder} holds a run of `onward train`.",
            "Continue it with that command, or choose another default_root_dir.",
        )
    store = Store(run.checkpoints)
    taken = [path for path in map(store.path, store.steps()) if is_foreign(path)]
    if run.script is None and not (run.lock_file.exists() and store.written()):
        taken += filter(Path.exists, (run.summary_file, run.metrics_file))
    if taken:
        raise NotARunsFile(taken[0], "Or move that file.")
    with suppress(OSError), run.log_file.open("rb") as file:
        if not LOG_LINE.match(file.read(64)):  # as after `python script.py > run.log`
            run.log_file = run.folder / "onward.log"
    return run


def _named_checkpoint(run: Run, ckpt_path: str | None) -> Path | None:
    """The file that `ckpt_path` names. None if it stands for this run, or for no checkpoint."""
    if ckpt_path is None or ckpt_path in ALIASES:
        return None
    if (other := named_run(str(ckpt_path), None)) is None:
        return Path(ckpt_path)
    if other.folder.resolve() == run.folder.resolve():
        return None
    store = Store(other.checkpoints)
    if not ((newest := store.newest()) or store.last.exists()):
        raise UserError(f"There is no checkpoint in {other.folder}.", "Name a .ckpt file.")
    return newest.path if newest else store.last


def _open(
    run: Run,
    ckpt_path: str | None,
    source: Path | None,
    mirror: Mirror | None,
    weights_only: bool | None,
) -> OpenRun:
    """Settle which run this is, and where it goes on from."""
    store = Store(run.checkpoints)
    if ckpt_path is None:
        _require_no_checkpoints(run)
    if run.script is None:
        _begin_summary(run)
    # By this a script that is started again with the same ckpt_path knows its own run.
    origin = None
    if source:
        origin = digest(source / INDEX_FILE if (source / INDEX_FILE).exists() else source)
    if ckpt_path and mirror:
        _fetch(mirror, run, origin)
    newest, script = store.newest(), run.script or {}
    start: Checkpoint | None
    if source and not (newest and origin == script.get("started_from")):
        start = read_start(source, weights_only)
        if newest and source.stem.startswith("last") and start.script == script:
            start = newest  # the script means to go on, and names its own ModelCheckpoint's file
    else:
        start = store.best_of(newest) if newest and ckpt_path == "best" else newest

    if start and newest:
        _require_same_history(run, start, newest)
        if start.step > newest.step:  # the user's ModelCheckpoint saved after the run last did
            newest = store.adopt(start)
        store.repair(newest)
        start = Checkpoint(store.path(newest.step), newest.contents)
    elif ckpt_path and not start:
        start = _stock_alias(run, store.best if ckpt_path == "best" else store.last, weights_only)
    if not newest and run.summary.get("saved_step"):  # its checkpoints were removed
        script = {}
        run.update(saved_step=0, best_step=None, metrics={}, events=[])
    script = {"id": uuid.uuid4().hex, "started_from": None} | script
    if not newest:
        script["started_from"] = origin
    run.update(script=script)
    if start and not newest and not is_stock(start):
        start = _fork(run, start)
    return OpenRun(run, start, {"settings": script, "task": {}}, weights_only=weights_only)


def _begin_summary(run: Run) -> None:
    if run.summary_file.exists():
        kept = set_aside(run.summary_file, "old")
        log.warning("%s is damaged or is not the run's. It is kept as %s.", run.summary_file, kept)
    saved = None
    with suppress(UserError):  # the mirror may have a sound one
        saved = Store(run.checkpoints).newest()
    run.update(script=(saved and saved.script) or {})


def _intent(ckpt_path: str | None) -> Intent:
    return Intent(resumes=ckpt_path is not None, replaces_original=True)


def _fetch(mirror: Mirror, run: Run, origin: str | None) -> None:
    """Only the run that is meant. Claiming the mirror refuses any other."""
    with mirror.reaching(run):
        theirs = mirror.settings() or {}
        if "started_from" in theirs and origin in (None, theirs["started_from"]):
            ours = run.script if Store(run.checkpoints).written() else None
            run_id = (ours or theirs)["id"]
            Claimant(mirror, run, run_id, _intent("last")).fetch()
            run.update(script=theirs)


def _require_no_checkpoints(run: Run) -> None:
    store = Store(run.checkpoints)
    if store.written():
        raise UserError(
            f"{run.folder} already holds a run.",
            'Pass ckpt_path="last" to continue it, or choose another default_root_dir.',
        )
    if store.last.exists():
        raise NotARunsFile(store.last, 'Or pass ckpt_path="last" to go on from that file.')


def _require_same_history(run: Run, start: Checkpoint, newest: Checkpoint) -> None:
    is_own = start is newest or (start.script and start.script == run.script)
    if not (is_own and start.step >= newest.step):
        raise UserError(
            f"{run.folder} holds a run up to step {newest.step}. Training from {start.path} "
            f"(step {start.step}) would write over it.",
            'Pass ckpt_path="last" to continue that run, or branch off with '
            f'ckpt_path="{start.path}" and another default_root_dir.',
        )


def _stock_alias(run: Run, alias: Path, weights_only: bool | None) -> Checkpoint | None:
    """What "last" or "best" means in a folder without a checkpoint of a run."""
    if run.summary.get("saved_step"):
        raise CheckpointsGone(run)
    if alias.exists():
        return read_start(alias, weights_only)
    if alias.stem == "best":
        raise UserError(
            f"There is no best checkpoint in {run.folder}.",
            'Pass ckpt_path="last", which starts a run or continues it.',
        )
    return None


def _fork(run: Run, start: Checkpoint) -> Checkpoint:
    """Begin as a copy of another run, as that was at `start`."""
    if start.run_folder and (metrics := Run(start.run_folder).metrics_file).is_file():
        with replacing(run.metrics_file) as temporary:
            shutil.copyfile(metrics, temporary)
    first = Store(run.checkpoints).adopt(start)
    run.update(forked_from=str(start.path), saved_step=start.step)
    return first
