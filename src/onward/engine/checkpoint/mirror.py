"""A copy of a run at any fsspec URL, from which a machine with an empty disk can continue."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import yaml

from onward.engine.checkpoint.archive import verify_bytes
from onward.engine.checkpoint.format import DamagedCheckpoint
from onward.engine.checkpoint.store import STEP_NAME, Store, link
from onward.engine.errors import UserError, import_extra
from onward.engine.files import TEMPORARY_SUFFIX, remove, replacing
from onward.engine.run import Run

log = logging.getLogger(__name__)
OBJECT_STORES = {"s3", "gs", "abfs"}  # an upload to these appears whole or not at all
POLL_SECONDS = 0.5
RETRY_SECONDS = 3
CLOSING_SECONDS = 60  # how long the end of a launch waits for an outage to pass


class Mirror:
    """Laid out like the run folder, without the `last` and `best` aliases."""

    def __init__(self, url: str) -> None:
        if url.startswith("s3://"):
            import_extra("s3fs", "s3", "checkpoint.mirror on S3")
        try:
            self.fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"checkpoint.mirror={url} cannot be used: {error}",
                "Give a folder or a URL like s3://bucket/run, and install its fsspec package.",
            ) from error
        self.url, self.root = url, root.rstrip("/")
        self._sent: dict[str, tuple[int, int]] = {}

    def settings(self) -> dict[str, Any] | None:
        """None if the mirror holds no run."""
        with suppress(FileNotFoundError, yaml.YAMLError):
            settings = yaml.safe_load(self.fs.cat_file(f"{self.root}/config.yaml"))
            if isinstance(settings, dict) and "id" in settings:
                return settings
        if any(_step_of(name) is not None for name in self._listing()):
            raise UserError(
                f"checkpoint.mirror={self.url} holds checkpoints, but no readable config.yaml.",
                "Copy the run's config.yaml there, or download a checkpoint and give it as "
                "ckpt_path, with a new URL.",
            )
        return None

    def claim(self, run_id: str) -> None:
        """Make sure that the mirror can be written to, and is not another run's."""
        if (settings := self.settings()) and settings.get("id") != run_id:
            raise UserError(
                f"checkpoint.mirror={self.url} holds another run.",
                "Continue that one with ckpt_path=last and a new run_dir, or give this one a URL "
                "of its own.",
            )
        self._put(".writable", b"yes")
        self.fs.rm_file(f"{self.root}/.writable")

    def download(self, run: Run) -> None:
        """Fetch the checkpoints that `run` lacks, and the other files if the mirror is ahead."""
        remote, store = self._listing(), Store(run.checkpoints)
        steps = {step for name in remote if (step := _step_of(name)) is not None}
        local = store.steps()
        if not run.exists() or max(steps, default=0) > max(local, default=0):
            # Before the checkpoints, so that a kill in between leaves the mirror still ahead.
            for name in remote:
                if _step_of(name) is None and name != run.log_file.name:
                    self._get(name, run.folder / name)
        for step in sorted(steps, reverse=True):
            if step not in local or not _is_sound(store.path(step)):
                log.info("Fetching step %d from %s.", step, self.url)
                self._get(store.path(step).relative_to(run.folder).as_posix(), store.path(step))
        fetched = [name for name in remote if _step_of(name) is not None]
        self._sent = {n: _signature(run.folder / n) for n in fetched if (run.folder / n).exists()}

    def upload(self, run: Run) -> None:
        """In an order that leaves the mirror usable if it stops anywhere."""
        remote, summary = self._listing(), run.summary_file.read_bytes()
        with _held_back(Store(run.checkpoints)) as held:
            for path in _other_files(run):  # these now cover every held step
                self._send(path, run.folder, remote)
            steps = held.steps()
            for path in map(held.path, reversed(steps)):
                base = held.folder.parent
                parts = [part for part in _files_of(path) if self._is_unsent(part, base, remote)]
                for part in parts if parts and _is_sound(path) else []:
                    self._send(part, base, remote)
        self._put(run.summary_file.name, summary)
        for name in remote:  # prune what the run has pruned
            step = _step_of(name)
            if step is not None and step not in steps and len(steps) > 1 and step < steps[-1]:
                self.fs.rm_file(f"{self.root}/{name}")

    def _listing(self) -> dict[str, int]:
        """Each file's size, by its name within the run."""
        found = self.fs.find(self.root, detail=True)
        sizes = {path.removeprefix(self.root).lstrip("/"): at["size"] for path, at in found.items()}
        hidden = re.compile(r"(^|/)(\.|\Z)")  # a part that starts with a dot, or a folder's entry
        return {name: size for name, size in sizes.items() if not hidden.search(name)}

    def _is_unsent(self, path: Path, base: Path, remote: dict[str, int]) -> bool:
        name, signature = path.relative_to(base).as_posix(), _signature(path)
        return self._sent.get(name) != signature or remote.get(name) != signature[0]

    def _send(self, path: Path, base: Path, remote: dict[str, int]) -> None:
        if self._is_unsent(path, base, remote):
            name, signature = path.relative_to(base).as_posix(), _signature(path)
            self._put(name, path.read_bytes() if _step_of(name) is None else path)  # logs grow
            self._sent[name] = signature

    def _put(self, name: str, content: Path | bytes) -> None:
        target = f"{self.root}/{name}"
        folder, _, base = target.rpartition("/")
        is_atomic = not OBJECT_STORES.isdisjoint(self.fs.protocol)
        first = target if is_atomic else f"{folder}/.{base}{TEMPORARY_SUFFIX}"
        if not is_atomic:
            self.fs.makedirs(folder, exist_ok=True)
        if isinstance(content, Path):
            self.fs.put_file(str(content), first)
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
                self.fs.get_file(f"{self.root}/{part}", str(temporary) + part.removeprefix(name))


@contextmanager
def _held_back(store: Store) -> Iterator[Store]:
    """Hard links to the checkpoints, so that pruning cannot delete one during its upload."""
    base = store.folder / f".upload{TEMPORARY_SUFFIX}"
    held = Store(base / store.folder.name)
    held.folder.mkdir(parents=True, exist_ok=True)
    try:
        for step in store.steps():
            link(store.path(step), held.path(step))
        yield held
    finally:
        remove(base)


def _step_of(name: str) -> int | None:
    folder, _, rest = name.partition("/")
    found = STEP_NAME.fullmatch(rest.partition("/")[0]) if folder == "checkpoints" else None
    return int(found[1]) if found else None


def _other_files(run: Run) -> Iterator[Path]:
    for path in (*sorted(run.folder.iterdir()), *_files_of(run.folder / "tensorboard")):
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


class Uploader:
    def __init__(self, mirror: Mirror, run: Run, run_id: str) -> None:
        self.mirror, self.run, self.run_id = mirror, run, run_id
        self._is_claimed = False
        self._is_behind = False

    def claim(self) -> None:
        self.mirror.claim(self.run_id)
        self._is_claimed = True

    @contextmanager
    def running(self) -> Iterator[None]:
        closing = threading.Event()
        thread = threading.Thread(target=self._follow, args=(closing,), name="mirror", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closing.set()
            thread.join()
            self._catch_up()

    def _follow(self, closing: threading.Event) -> None:
        sent = None
        while not closing.wait(RETRY_SECONDS if self._is_behind else POLL_SECONDS):
            summary = self.run.summary  # it changes with every save
            if summary != sent and self._try_upload():
                sent = summary

    def _catch_up(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        while not self._try_upload():
            if time.monotonic() > deadline:
                fix = "`ckpt_path=last` on this machine brings it up to date."
                log.warning("%s is behind this run. %s", self.mirror.url, fix)
                return
            time.sleep(RETRY_SECONDS if self._is_behind else 0)

    def _try_upload(self) -> bool:
        if "process" not in self.run.summary:
            return True  # its settings have not been accepted yet
        try:
            if not self._is_claimed:
                self.claim()
            self.mirror.upload(self.run)
        except Exception as error:  # each filesystem has its own kinds
            if isinstance(error, FileNotFoundError) and str(self.run.checkpoints) in str(error):
                return False  # pruned meanwhile, in favour of a newer one
            if not self._is_behind:
                problem = error.cause if isinstance(error, UserError) else error
                log.warning("Cannot update %s (%s). Will keep trying.", self.mirror.url, problem)
            self._is_behind = True
            return False
        if self._is_behind:
            log.info("%s has caught up.", self.mirror.url)
        self._is_behind = False
        return True
