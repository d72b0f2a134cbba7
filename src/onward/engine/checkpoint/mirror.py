"""A copy of a run at any fsspec URL, from which a machine with an empty disk can continue.

`Mirror` reads and writes it, `Claimant` holds its ownership lock, and `Uploader` keeps it up to
date in the background.
"""

import json
import logging
import math
import os
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onward.engine import errors
from onward.engine.checkpoint.archive import verify_bytes
from onward.engine.checkpoint.format import DamagedCheckpoint
from onward.engine.checkpoint.remote import Remote
from onward.engine.checkpoint.store import STEP_NAME, Store
from onward.engine.errors import UserError, argument
from onward.engine.files import TEMPORARY_SUFFIX, copy, remove, replacing, write_json
from onward.engine.outputs import writing_output
from onward.engine.run import Run, parse_settings, read_metrics

log = logging.getLogger(__name__)
FILE_NAME = ".claim"
SETTLE_SECONDS = 0.5  # of runs that claim an empty mirror within this time, the last one has it
POLL_SECONDS = 0.5
RETRY_SECONDS = 3
CLOSING_SECONDS = 60  # how long the end of a launch waits for an outage to pass


class MirrorTaken(UserError):
    """The mirror holds what is not this run's to write over."""

    def __init__(self, url: str, problem: str, resume_hint: str = "") -> None:
        super().__init__(
            f"{argument('mirror', url)} {problem}.",
            f"Give this run a URL of its own, or {argument('mirror', None)}. {resume_hint}".strip(),
        )


def way_to_continue() -> str:
    last, folder = argument("ckpt_path", "last"), argument("default_root_dir")
    return f"To continue what is there, give {last} and a new {folder}."


class Mirror:
    """Laid out like the run folder, without the `last` and `best` aliases."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.fetched_step = 0
        self._sent: dict[str, tuple[int, int]] = {}
        self._remote: Remote | None = None

    @property
    def fs(self) -> Remote:
        """Made on first use: some filesystems connect at once, and the server may be down."""
        self._remote = remote = self._remote or Remote(self.url)
        return remote

    @property
    def root(self) -> str:
        return self.fs.root.rstrip("/")

    @property
    def is_moving(self) -> bool:
        """Whether the server has answered or taken bytes of late."""
        return bool((remote := self._remote) and remote.is_moving)

    def disconnect(self) -> None:
        """After a failure, so that the next use connects again."""
        remote, self._remote = self._remote, None
        if remote:
            remote.close()

    @contextmanager
    def reaching(self, run: Run | None) -> Iterator[None]:
        """A run with checkpoints on this disk goes on through an outage. Others must not guess."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each filesystem has its own kinds
            self.disconnect()
            if not (run and Store(run.checkpoints).steps()):
                raise UserError(
                    f"Cannot reach {argument('mirror', self.url)}: {error}",
                    "Check the URL, the network and the credentials, or set "
                    f"{argument('mirror', None)}.",
                ) from error
            going_on = "Going on from the checkpoints on this disk."
            log.warning("Cannot reach %s (%s). %s", self.url, error, going_on)

    def read(self, name: str) -> bytes:
        """A missing file reads as an empty one."""
        self.fs.invalidate_cache()
        try:
            return self.fs.cat_file(f"{self.root}/{name}")
        except FileNotFoundError:
            return b""

    def steps(self) -> list[int]:
        return sorted({step for name in self._listing() if (step := _step_of(name)) is not None})

    def settings(self) -> dict[str, Any] | None:
        """None if the mirror holds no run."""
        if (settings := parse_settings(self.read("config.yaml"))) and "id" in settings:
            return settings
        with suppress(ValueError, TypeError, KeyError):
            if "id" in (script := json.loads(self.read("summary.json"))["script"]):
                return script
        if self.steps():
            name = "config.yaml" if errors.in_command else "summary.json"
            raise UserError(
                f"{argument('mirror', self.url)} holds checkpoints, but no readable {name}.",
                f"Copy the run's {name} there, or download a checkpoint and give it as "
                "ckpt_path, with a new URL.",
            )
        return None

    def claim(self, run_id: str, own_files: Collection[str] = ()) -> None:
        """Refuse another run's mirror, and a stranger's files. `Claimant` does the rest."""
        if settings := self.settings():
            if settings["id"] != run_id:
                raise MirrorTaken(self.url, "holds another run", way_to_continue())
        elif names := sorted(self._listing().keys() & {*Run.NAMES, *own_files}):
            raise MirrorTaken(self.url, f"holds a {names[0]} that is not a run's")

    def download(self, run: Run) -> None:
        """Fetch the checkpoints that `run` lacks, and the other files if the mirror is ahead."""
        remote, steps, store = self._listing(), self.steps(), Store(run.checkpoints)
        local = store.steps()
        if not run.exists() or max(steps, default=0) > max(local, default=0):
            # Before the checkpoints, so that a kill in between leaves the mirror still ahead.
            names = remote.keys() - {run.log_file.name}
            if run.script is not None:
                names &= {run.metrics_file.name, run.summary_file.name}
            for name in sorted(names):
                if name.partition("/")[0] in Run.NAMES - {run.checkpoints.name}:
                    self._get(name, run.folder / name)
                elif "/" not in name:  # a task's file, or the user's
                    with writing_output(run.folder / name) as temporary:
                        self.fs.get_file(f"{self.root}/{name}", temporary)
        for step in reversed(steps):
            if step not in local or not _is_sound(store.path(step)):
                log.info("Fetching step %d from %s.", step, self.url)
                self._get(store.path(step).relative_to(run.folder).as_posix(), store.path(step))
        self.fetched_step = max(steps, default=0)
        fetched = [name for name in remote if _step_of(name) is not None]
        self._sent = {n: _signature(run.folder / n) for n in fetched if (run.folder / n).exists()}

    def upload(self, run: Run, check: Callable[[], None] = lambda: None) -> None:
        """In an order that leaves the mirror usable if it stops anywhere.

        `check` is called before each change there, and raises if the mirror is no longer the run's.
        """
        remote, summary = self._listing(), run.summary_file.read_bytes()
        if run.script and run.summary_file.name not in remote:  # by it the mirror is known
            check()
            self.put(run.summary_file.name, json.dumps({"script": run.script}).encode())
        with _held_back(Store(run.checkpoints)) as held:
            steps, base = held.steps(), held.folder.parent
            for path in other_files(run):  # these now cover every held step
                self._send(path, run.folder, remote, check)
            for path in map(held.path, reversed(steps)):
                parts = [part for part in _files_of(path) if self._is_unsent(part, base, remote)]
                for part in parts if parts and _is_sound(path) else []:
                    self._send(part, base, remote, check)
        check()
        self.put(run.summary_file.name, summary)
        for name in remote:  # prune what the run has pruned
            step = _step_of(name)
            if step is not None and step not in steps and len(steps) > 1 and step < steps[-1]:
                self.fs.rm_file(f"{self.root}/{name}")

    def _listing(self) -> dict[str, int]:
        """Each file's size, by its name within the run."""
        self.fs.invalidate_cache()
        found = self.fs.find(self.root, detail=True)
        sizes = {path.removeprefix(self.root).lstrip("/"): at["size"] for path, at in found.items()}
        hidden = re.compile(r"(^|/)(\.|\Z)")  # a part that starts with a dot, or a folder's entry
        return {name: size for name, size in sizes.items() if not hidden.search(name)}

    def _is_unsent(self, path: Path, base: Path, remote: dict[str, int]) -> bool:
        name, signature = path.relative_to(base).as_posix(), _signature(path)
        return self._sent.get(name) != signature or remote.get(name) != signature[0]

    def _send(
        self, path: Path, base: Path, remote: dict[str, int], check: Callable[[], None]
    ) -> None:
        if self._is_unsent(path, base, remote):
            check()
            name, signature = path.relative_to(base).as_posix(), _signature(path)
            self.put(name, path.read_bytes() if _step_of(name) is None else path)  # logs grow
            self._sent[name] = signature

    def put(self, name: str, content: Path | bytes, writer: str = "") -> None:
        """Whole or not at all. `writer` keeps apart those who may write one name at once."""
        target = f"{self.root}/{name}"
        folder, _, base = target.rpartition("/")
        is_atomic = self.fs.is_object_store
        first = target if is_atomic else f"{folder}/.{base}{writer}{TEMPORARY_SUFFIX}"
        if not is_atomic:
            self.fs.makedirs(folder, exist_ok=True)
        if isinstance(content, Path):
            self.fs.put_file(content, first)
        else:
            self.fs.pipe_file(first, content)
        if not is_atomic:
            self.fs.mv(first, target)

    def _get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            parts = [other for other in self._listing() if other.startswith(f"{name}/")]
            if parts:  # a sharded checkpoint
                temporary.mkdir()
            for part in parts or [name]:
                self.fs.get_file(f"{self.root}/{part}", temporary / Path(part).relative_to(name))


@contextmanager
def _held_back(store: Store) -> Iterator[Store]:
    """Hard links to the checkpoints, so that pruning cannot delete one during its upload.

    Without links they are sent from where they lie, and an upload that loses one is repeated.
    """
    base = store.folder / f".upload{TEMPORARY_SUFFIX}"
    held = Store(base / store.folder.name)
    held.folder.mkdir(parents=True, exist_ok=True)
    try:
        for step in store.steps():
            copy(store.path(step), held.path(step), os.link)
    except OSError:
        held = store
    try:
        yield held
    finally:
        remove(base)


def _step_of(name: str) -> int | None:
    folder, _, rest = name.partition("/")
    found = STEP_NAME.fullmatch(rest.partition("/")[0]) if folder == "checkpoints" else None
    return int(found[1]) if found else None


def other_files(run: Run) -> Iterator[Path]:
    """The settings first: by them the mirror is known to be a run's."""
    if run.script is None:
        own = sorted(run.folder.iterdir(), key=lambda path: path != run.config_file)
        own += _files_of(run.folder / "tensorboard")
    else:  # its folder may be the working directory, with all that the user keeps there
        own = [run.metrics_file, run.log_file]
    for path in own:
        if path.is_file() and path != run.summary_file and not path.name.startswith("."):
            yield path


def _files_of(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, (path, *path.rglob("*"))))


def _signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_sound(path: Path) -> bool:
    try:
        verify_bytes(path)
    except DamagedCheckpoint as damage:
        log.warning("%s", damage.cause)
        return False
    return True


@dataclass(frozen=True)
class Intent:
    """What a launch was asked to do, as far as that bears on its mirror."""

    resumes: bool = True
    """Only then may it take over the claim of a launch that never uploaded."""
    replaces_original: bool = False
    """If its folder is a copy, it is meant to carry on in place of the original."""
    changes: Callable[[dict[str, Any]], Collection[str]] = lambda theirs: ()
    """How the mirror's settings differ from its own, in ways that alter the result."""


@dataclass(frozen=True)
class Claim:
    run: str
    folder: str
    tokens: list[str]

    @classmethod
    def parse(cls, text: bytes) -> "Claim | None":
        with suppress(ValueError, TypeError, KeyError):
            saved = json.loads(text)
            if tokens := list(map(str, saved["tokens"])):
                return cls(str(saved["run"]), str(saved["folder"]), tokens)
        return None

    @classmethod
    def of(cls, run: Run) -> "Claim | None":
        with suppress(OSError):
            return cls.parse((run.folder / FILE_NAME).read_bytes())
        return None

    def is_known_to(self, run: Run) -> bool:
        own = Claim.of(run)
        return own is not None and self.tokens[-1] in own.tokens

    def maker(self, other_than: Run) -> Run | None:
        """The folder that made this claim, if that is another one, and can be seen from here."""
        run = Run(Path(self.folder))
        return run if self.is_known_to(run) and not run.folder.samefile(other_than.folder) else None


def forget_claim(run: Run) -> None:
    (run.folder / FILE_NAME).unlink(missing_ok=True)


class Claimant:
    """One launch's dealings with the claim. `_check` alone decides what it may do."""

    def __init__(self, mirror: Mirror, run: Run, run_id: str, intent: Intent | None = None) -> None:
        self.mirror, self.run, self.run_id, self.intent = mirror, run, run_id, intent or Intent()
        self.token = uuid.uuid4().hex
        self.is_holder = False

    def fetch(self) -> None:
        """Bring the run up to its mirror."""
        theirs = self._check(fetching=True)
        self._record(theirs.tokens if theirs else [self.token])
        self.mirror.download(self.run)

    def take(self) -> None:
        theirs = self._check(fetching=False)
        claim = self._record([*(theirs.tokens if theirs else []), self.token])
        self.mirror.put(FILE_NAME, json.dumps(asdict(claim)).encode(), writer=f".{self.token}")
        if not self.mirror.steps():
            time.sleep(SETTLE_SECONDS)
        self._require_token(self._theirs())
        self.is_holder = True

    def confirm(self) -> None:
        """Before each write. A mirror that was out of reach, or was emptied, is claimed now."""
        if self.is_holder and (theirs := self._theirs()):
            self._require_token(theirs)
        else:
            self.take()

    def withdraw(self) -> None:
        """A launch that uploaded nothing leaves the mirror free."""
        theirs = self._theirs()
        if theirs and theirs.tokens[-1] == self.token and not self.mirror.settings():
            self.mirror.fs.rm_file(f"{self.mirror.root}/{FILE_NAME}")

    def _theirs(self) -> Claim | None:
        return Claim.parse(self.mirror.read(FILE_NAME))

    def _own_tokens(self) -> list[str]:
        """A copy's claim is its original's. After a move, that folder is gone."""
        own = Claim.of(self.run)
        return own.tokens if own and not own.maker(other_than=self.run) else []

    def _record(self, tokens: list[str]) -> Claim:
        earlier = [token for token in self._own_tokens() if token not in tokens]
        claim = Claim(self.run_id, str(self.run.folder.resolve()), earlier + tokens)
        write_json(self.run.folder / FILE_NAME, asdict(claim))
        return claim

    def _require_token(self, theirs: Claim | None) -> None:
        if theirs is None or theirs.tokens[-1] != self.token:
            where = f", in {theirs.folder}" if theirs else ""
            raise MirrorTaken(self.mirror.url, f"has been claimed by another run{where}")

    def _check(self, fetching: bool) -> Claim | None:
        """The mirror's claim, unless that, or what the mirror holds, stands in the way."""
        url, theirs, ours = self.mirror.url, self._theirs(), set(self._own_tokens())
        last = argument("ckpt_path", "last")
        holder = theirs.maker(other_than=self.run) if theirs else self._unclaimed_holder()
        if holder and holder.is_locked():
            raise MirrorTaken(url, f"is in use by another run, in {holder.folder}")
        self.mirror.claim(self.run_id, [path.name for path in other_files(self.run)])
        if theirs and theirs.run != self.run_id:
            if not (holder or self.intent.resumes):
                problem = f"has been claimed by another run, in {theirs.folder}"
                raise MirrorTaken(url, problem, f"If that one is gone, add {last}.")
            theirs = holder = None  # that launch is over, and uploaded nothing

        has_held = bool(ours & set(theirs.tokens) if theirs else ours)
        if holder and self.run.exists() and not (has_held or self.intent.replaces_original):
            raise MirrorTaken(url, f"belongs to {holder.folder}, of which this is a copy")

        local = max(Store(self.run.checkpoints).steps(), default=0)
        remote = max(self.mirror.steps(), default=0)
        is_ahead = remote > max(local, self.mirror.fetched_step)  # which may have been damaged
        is_ours = theirs.tokens[-1] in ours if theirs else not holder
        if is_ours and not is_ahead:
            return theirs
        if local and remote and (parting := self._parting(min(local, remote))):
            problem = f"holds another history of this run ({parting})"
            raise MirrorTaken(url, problem, way_to_continue())
        if is_ahead and not fetching:
            problem = f"is ahead of this folder, at step {remote}"
            raise MirrorTaken(url, problem, f"To go on from there, give {last}.")
        return theirs

    def _unclaimed_holder(self) -> Run | None:
        """Where the mirror has no claim, its settings still name their folder."""
        run = Run(Path((self.mirror.settings() or {}).get("run_dir") or self.run.folder))
        is_other = run.saved_id() == self.run_id and not run.folder.samefile(self.run.folder)
        return run if is_other else None

    def _parting(self, step: int) -> str | None:
        """How the two histories differ: in their settings, or in what they logged up to `step`."""
        if changes := self.intent.changes(self.mirror.settings() or {}):
            return "; ".join(changes)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.mirror.read(self.run.metrics_file.name))
            rows = map(read_metrics, (self.run.metrics_file, Path(file.name)))
            for ours, theirs in zip(*rows, strict=False):
                if ours != theirs and (at := ours.get("step", "")).isdecimal() and int(at) < step:
                    return f"their metrics differ at step {at}"
        return None


class Uploader:
    def __init__(
        self, mirror: Mirror, run: Run, run_id: str, claimant: Claimant | None = None
    ) -> None:
        self.mirror, self.run, self.run_id = mirror, run, run_id
        self._claimant = claimant or Claimant(mirror, run, run_id)
        self._is_behind = self._is_lost = self._is_done = False
        self._closing, self._deadline = threading.Event(), math.inf

    def claim(self) -> None:
        self._claimant.take()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The end waits for `CLOSING_SECONDS`, and beyond that only for an upload that moves."""
        thread = threading.Thread(target=self._follow, name="mirror", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._deadline = time.monotonic() + CLOSING_SECONDS
            self._closing.set()
            thread.join(CLOSING_SECONDS)
            while thread.is_alive() and self.mirror.is_moving:
                thread.join(POLL_SECONDS)
            if self._has_begun and not self._is_done:
                fix = f"`{argument('ckpt_path', 'last')}` on this machine brings it up to date."
                log.warning("%s is behind this run. %s", self.mirror.url, fix)

    @property
    def _has_begun(self) -> bool:
        """Whether the run's settings have been accepted."""
        return "process" in self.run.summary

    def _follow(self) -> None:
        sent = None
        while not self._closing.wait(RETRY_SECONDS if self._is_behind else POLL_SECONDS):
            summary = self.run.summary  # it changes with every save
            if summary != sent and self._has_begun and self._try_upload():
                sent = summary
        if not self._has_begun:
            with suppress(Exception):  # an outage must not hide why the run was refused
                self._claimant.withdraw()
            return
        while not self._try_upload():
            if time.monotonic() > self._deadline:
                return
            time.sleep(RETRY_SECONDS if self._is_behind else 0)
        self._is_done = True

    def _try_upload(self) -> bool:
        """Whether there is nothing left to do."""
        if self._is_lost:
            return True
        try:
            self.mirror.upload(self.run, check=self._claimant.confirm)
        except MirrorTaken as taken:
            log.warning("%s This run goes on, but is no longer mirrored.", taken.cause)
            self._is_lost = True
            return True
        except Exception as error:  # each filesystem has its own kinds
            if isinstance(error, FileNotFoundError) and str(self.run.checkpoints) in str(error):
                return False  # pruned meanwhile, in favour of a newer one
            if not self._is_behind:
                problem = error.cause if isinstance(error, UserError) else error
                log.warning("Cannot update %s (%s). Will keep trying.", self.mirror.url, problem)
            self.mirror.disconnect()
            self._is_behind = True
            return False
        if self._is_behind:
            log.info("%s has caught up.", self.mirror.url)
        self._is_behind = False
        return True
