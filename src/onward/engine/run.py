"""A run's folder: its lock, its saved settings and its summary."""

import csv
import errno
import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import chain, count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import yaml
from pydantic import BaseModel, ValidationError

from onward import migrations
from onward.engine.console import logging_to
from onward.engine.errors import UserError, argument
from onward.engine.files import clear_temporaries, write_json, write_text, writing
from onward.engine.hardware.world import ProcessId
from onward.engine.secrets import MASK, masked, redact, redacted

if TYPE_CHECKING:
    from lightning import Trainer

RUNS = Path("runs")
SPLIT_FILE = "split.jsonl"
"""A task may list its samples in it: a header, then [name, label, split, digest] a line."""
INDEX_FILE = "index.bin"
"""A task may keep the same samples in it, in a form that is quick to open."""
FOLDS = "folds"
"""The folder in which a cross-validation has a run for each fold."""
OUT_OF_FOLD = "out_of_fold.npz", "out_of_fold.csv"
FREE_TEXT = ("command", "typed", "error", "events", "advice", "search", "verdict")
"""In summary.json."""
_NOT_IN_NAMES = re.compile(r'[/\\:*?"<>|]')  # of files, on Windows
_updating = threading.Lock()  # the checkpoint writer's thread updates the summary too
NATIVE_LOCK = ".lock-held"
"""filelock's file, beside the record. filelock removes it itself."""


class NotSettings(UserError):
    def __init__(self, file: Path) -> None:
        super().__init__(
            f"{file} does not hold a run's settings.",
            "If it is a file of your own, choose another run_dir. Else repair it.",
        )


class NotARunsFile(UserError):
    def __init__(self, file: Path, resume_hint: str = "") -> None:
        super().__init__(
            f"A run would write over {file}, which no run made.",
            f"Choose another {argument('default_root_dir')}. {resume_hint}".strip(),
        )


class MadeByScript(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was made by a script, so it has no settings to build its model and data from.",
            'Use it from that script: pass ckpt_path="last" or "best" to the Trainer\'s fit, '
            "validate, test or predict, or call the model's load_from_checkpoint.",
        )


class _Event(BaseModel, strict=True, defer_build=True):
    step: int
    kind: str
    text: str


class _Summary(BaseModel, strict=True, defer_build=True):
    """The types in summary.json."""

    status: str = ""
    script: dict[str, str | None] = {}
    launched: str = ""
    process: str = ""
    error: str | None = None
    global_step: int = 0
    saved_step: int = 0
    best_step: int | None = None
    metrics: dict[str, float] = {}
    classes: list[Any] = []
    counts: dict[str, Any] = {}
    effective_counts: dict[str, int] = {}
    environment: dict[str, Any] = {}
    events: list[_Event] = []
    search: dict[str, Any] = {}
    advice: str = ""
    verdict: list[str] = []


class Run:
    OWN_FILES = frozenset(
        {".lock", ".claim", "config.yaml", "summary.json", "run.log", "report.html", "checkpoints"}
    ) | {NATIVE_LOCK}
    """Files that a fork does not copy."""
    REWRITTEN = (
        "config.yaml",
        "summary.json",
        "report.html",
        "metrics.csv",
        SPLIT_FILE,
        INDEX_FILE,
    )
    """Files that a run writes over."""
    NAMES = OWN_FILES - {NATIVE_LOCK} | {*REWRITTEN, *OUT_OF_FOLD, "tensorboard"}

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_file = folder / "config.yaml"
        self.summary_file = folder / "summary.json"
        self.metrics_file = folder / "metrics.csv"
        self.report_file = folder / "report.html"
        self.log_file = folder / "run.log"
        self.lock_file = folder / ".lock"
        self.checkpoints = folder / "checkpoints"

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self.status})"

    @classmethod
    def create(cls, name: str, parent: Path = RUNS) -> "Run":
        """A new, empty folder named for the time."""
        name = MASK.sub(r"\1", redact(masked(name, "name")))  # a variable's name, not its value
        stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{_NOT_IN_NAMES.sub('-', name)}"
        with writing(parent, _unwritable()):
            parent.mkdir(parents=True, exist_ok=True)
            suffixes = chain([""], map("_{}".format, count(2)))
            while True:
                with suppress(FileExistsError):
                    (folder := parent / f"{stem}{next(suffixes)}").mkdir()
                    return cls(folder)

    @classmethod
    def newest(cls, parent: Path = RUNS) -> "Run | None":
        """The run launched last. Drills and sweeps lie one level deeper, so they do not count."""
        runs = [run for folder in parent.glob("*/") if (run := cls(folder)).exists()]
        return max(runs, key=lambda run: (run.launched, run.folder), default=None)

    @property
    def launched(self) -> str:
        """An ISO time. A copy keeps it, unlike the times of the files."""
        changed = datetime.fromtimestamp(self.folder.stat().st_mtime, UTC)
        return self.summary.get("launched", changed.isoformat())

    @property
    def script(self) -> dict[str, Any] | None:
        """The run of a script has no config.yaml. This stands in for its settings."""
        return self.summary.get("script")

    def exists(self) -> bool:
        has_settings = self.config_file.is_file() or self.script is not None
        return has_settings or any(self.checkpoints.glob("*.ckpt*"))

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Be the only writer, and keep the log. The lock is freed however this process ends."""
        with writing(self.folder, _unwritable()):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self.lock_file.open("ab")
        with lock, ExitStack() as held:
            try:
                held.enter_context(holding(lock))
            except OSError as error:
                raise self._lock_refused(error) from None
            with writing(self.checkpoints, _unwritable()):
                self.checkpoints.mkdir(exist_ok=True)
                for folder in (self.folder, self.checkpoints):
                    clear_temporaries(folder)
                    write_text(folder / ".writable", "yes")
                    (folder / ".writable").unlink()
            with logging_to(self.log_file):
                yield

    def is_locked(self) -> bool:
        """Asks without taking the lock. Never of this process's own run: asking would free it."""
        return is_held(self.lock_file)

    def _lock_refused(self, error: OSError) -> UserError:
        folder = argument("default_root_dir")
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            return UserError(
                f"The filesystem of {self.folder} cannot lock files ({error.strerror}).",
                f"Set {folder} to a filesystem with locks; {argument('mirror')} can copy the run "
                "here.",
            )
        owner = self.summary.get("process")
        return UserError(
            f"Another process{f' ({owner})' if owner else ''} is already running {self.folder}.",
            f"Wait for it or stop it, or give this run another {folder}.",
        )

    def require_no_users_files(self) -> None:
        """Before a run moves into this folder."""
        taken = [path for name in self.REWRITTEN if (path := self.folder / name).is_file()]
        if taken and not (self.resumable_settings() or self.lock_file.exists()):
            raise NotARunsFile(taken[0])

    def resumable_settings(self) -> dict[str, Any] | None:
        """None if config.yaml is missing, damaged, or another program's, such as LightningCLI's."""
        with suppress(OSError, TypeError, KeyError):
            settings = parse_settings(self.config_file.read_bytes())
            return settings if settings and "mirror" in settings["checkpoint"] else None
        return None

    def saved_id(self) -> str | None:
        return (self.resumable_settings() or {}).get("id")

    def read_settings(self) -> dict[str, Any] | None:
        if self.script is not None or not self.config_file.is_file():  # it may be LightningCLI's
            return None
        if (settings := parse_settings(self.config_file.read_bytes())) is None:
            raise NotSettings(self.config_file)
        return settings

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_text(self.config_file, dump_settings(masked(settings)))

    @property
    def summary(self) -> dict[str, Any]:
        """Without what is damaged. It only describes the run, and an update makes it again."""
        try:
            summary = dict(json.loads(self.summary_file.read_bytes()))
            _Summary.model_validate(summary)
        except ValidationError as error:
            odd = {problem["loc"][0] for problem in error.errors()}
            return {key: value for key, value in summary.items() if key not in odd}
        except (OSError, ValueError, TypeError, RecursionError):
            return {}
        return summary

    @property
    def status(self) -> str:
        return self.summary.get("status", "")

    @property
    def metrics(self) -> dict[str, float]:
        """The best checkpoint's scores."""
        return self.summary.get("metrics", {})

    def update(self, **fields: Any) -> None:
        with _updating:
            summary = self.summary | fields
            texts = {key: redacted(summary[key]) for key in FREE_TEXT if key in summary}
            write_json(self.summary_file, summary | texts)

    def note(self, step: int, kind: str, text: str) -> None:
        """Record an event for the report, once, even if a resume passes the same step again."""
        event = {"step": step, "kind": kind, "text": redact(text)}
        events = self.summary.get("events", [])
        if event not in events:
            self.update(events=[*events, event])


def _unwritable() -> str:
    folder = argument("default_root_dir")
    return f"Set {folder} to a folder that you can write to and that has free space."


def note_event(trainer: "Trainer", kind: str, text: str) -> None:
    run = Run(Path(trainer.default_root_dir))
    if trainer.is_global_zero and run.summary_file.is_file():
        run.note(trainer.global_step, kind, text)


def parse_settings(text: bytes) -> dict[str, Any] | None:
    """None if this is not a run's config.yaml."""
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(settings := yaml.safe_load(text), dict) and "trainer" in settings:
            return migrations.settings(settings)
    return None


def dump_settings(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def read_metrics(path: Path, is_finished: bool = False) -> Iterator[dict[str, str]]:
    """The rows of a metrics.csv up to any cut or zeros, without their empty cells.

    A spreadsheet may have saved it, with its own delimiter and decimal commas. A last row
    without a line end may still be being written, and counts only if `is_finished`.
    """
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file, suppress(csv.Error):
        if not (start := re.match(r'"?step"?([,;\t])', header := file.readline())):
            return
        delimiters = len(next(csv.reader([header], delimiter=start[1]))) - 1

        def is_whole(line: str) -> bool:
            has_every_cell = is_finished and line.count(start[1]) == delimiters
            return (line[-1] in "\r\n" or has_every_cell) and "\0" not in line

        lines = takewhile(is_whole, chain([header], file))
        for row in csv.DictReader(lines, delimiter=start[1]):
            if cells := {
                name: cell.replace(",", ".") for name, cell in row.items() if name and cell
            }:
                yield cells


@contextmanager
def holding(file: BinaryIO) -> Iterator[None]:
    """Lock a file that is open for appending. If it is taken, the error is EAGAIN or EACCES."""
    if hasattr(os, "lockf"):
        # Unlike filelock's flock, it is not inherited by forked workers, which may outlive us.
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        yield  # closing the file frees it
        return
    from filelock import FileLock, Timeout

    try:
        held = FileLock(Path(file.name).with_name(NATIVE_LOCK)).acquire(timeout=0.2)
    except Timeout:
        raise OSError(errno.EAGAIN, "the lock is taken") from None
    with held:
        file.truncate(0)
        file.write(json.dumps(asdict(ProcessId.own())).encode())
        file.flush()
        try:
            yield
        finally:
            file.truncate(0)


def is_held(path: Path) -> bool:
    """Never of this process's own lock: on POSIX, asking would free it."""
    try:
        with path.open("rb") as file:
            if hasattr(os, "lockf"):
                os.lockf(file.fileno(), os.F_TEST, 0)
            else:
                with suppress(ValueError, TypeError):  # no record
                    return ProcessId(**json.load(file)).is_here()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
