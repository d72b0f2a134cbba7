"""A sweep's sweep.json, and which sweep a command continues."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from itertools import filterfalse
from pathlib import Path

from onward import migrations
from onward.config.compose import parse_overrides
from onward.config.request import Request, path_keys
from onward.config.tree import is_under
from onward.engine.errors import UserError
from onward.engine.files import write_json
from onward.engine.run import RUNS, Run
from onward.engine.secrets import is_masked, masked_word
from onward.sweep.options import LAUNCHER_WORD
from onward.sweep.space import Point, words_of

SWEEPS = RUNS / "sweeps"
RECORD = "sweep.json"


@dataclass
class Sweep:
    folder: Path | None
    """None until the jobs' settings have been accepted."""
    words: list[str]
    """The settings that it began with."""
    changes: list[str] = field(default_factory=list)
    """Those that were added when it was continued."""
    points: list[Point] = field(default_factory=list)
    """Of the jobs that have been started. Job n has the folder `n`."""
    finished: bool = False
    launcher: list[str] = field(default_factory=list)
    """Its `launcher` settings. Other ones do not make it another sweep."""
    parallel: int = 1
    """What `search.parallel=auto` came to when it began."""
    implied: list[str] = field(default_factory=list)
    """Settings that each new job gets, though nobody typed them."""
    format_version: int = migrations.FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        try:
            return cls(folder, **migrations.sweep(json.loads((folder / RECORD).read_bytes())))
        except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(
                f"{folder / RECORD} does not describe a sweep: {error}",
                "Repair it, or move its folder away and start again.",
            ) from None

    def save(self) -> None:
        assert self.folder is not None
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        words = {name: list(map(masked_word, fields[name])) for name in ("words", "changes")}
        write_json(self.folder / RECORD, fields | words)

    def unmask(self, typed: list[str]) -> None:
        """Its secrets are those that were typed again."""
        real = {masked_word(word): word for word in typed}
        self.words, self.changes = (
            [real.get(masked_word(word), word) for word in words]
            for words in (self.words, self.changes)
        )

    def job(self, number: int) -> Run:
        assert self.folder is not None
        return Run(self.folder / str(number))

    def is_finished(self, number: int) -> bool:
        return self.job(number).summary.get("status") == "finished"

    def title(self, number: int) -> str:
        words = shlex.join(words_of(self.points[number]))
        return f"{number} ({words})" if words else str(number)


def find_sweep(request: Request) -> Sweep:
    """The sweep that this command continues, or else a new one."""
    launcher = [word for word in request.overrides if LAUNCHER_WORD.match(word)]
    for word in request.overrides:
        if (word in launcher or _key(word) in request.swept) and masked_word(word) != word:
            raise UserError(
                f"{masked_word(word)} would put a secret into the sweep's files.",
                "Export it in the shell that starts the sweep. The jobs inherit its variables, and "
                "a setting reads one as '${oc.env:NAME}'.",
            )
    others = tuple(word for word in request.overrides if word not in launcher)
    sweep = _same_or_new(replace(request, overrides=others))
    kept = [] if "launcher" in map(_key, launcher) else sweep.launcher
    sweep.launcher = list({_key(word): word for word in (*kept, *launcher)}.values())
    return sweep


def _same_or_new(request: Request) -> Sweep:
    run_dir, ckpt_path = request.paths.get("run_dir"), request.paths.get("ckpt_path")
    words, continues = _typed_words(request), ckpt_path == "last"
    records = Path(run_dir).glob(RECORD) if run_dir else SWEEPS.glob(f"*/{RECORD}")
    for record in sorted(records, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        sweep = Sweep.read(record.parent)
        sweep.unmask(words)
        if continues and _swept(words) <= _swept(sweep.words):
            sweep.changes = _with_changes(sweep, words)
            return sweep
        is_same = set(words) in (set(sweep.words), {*sweep.words, *sweep.changes})
        if is_same and (run_dir or not sweep.finished):
            return sweep
        if run_dir:
            raise UserError(
                f"{run_dir} holds another sweep: {' '.join(sweep.words)}",
                "Continue it with ckpt_path=last and no other values to sweep, or choose another "
                "run_dir.",
            )
    if continues and not _swept(words):
        raise UserError(
            f"There is no sweep to continue in {run_dir or SWEEPS}.",
            "Name its folder with run_dir, or give the values to sweep. A single run needs no -m.",
        )
    if run_dir and any(run.exists() for run in (Run(Path(run_dir)), Run(Path(run_dir, "0")))):
        raise UserError(f"{run_dir} already holds a run.", "Give the sweep another run_dir.")
    return Sweep(None, words)


def _typed_words(request: Request) -> list[str]:
    """With absolute paths, as a sweep may be continued from another folder."""
    paths = {key: path for key, path in request.paths.items() if key != "run_dir"}
    if paths.get("ckpt_path") in ("last", None):
        paths.pop("ckpt_path", None)
    elif paths["ckpt_path"] == "best":
        raise UserError("ckpt_path=best does not say of which job.", "Name the checkpoint's file.")
    for key, path in paths.items():
        if path and is_under(key, *path_keys(), "ckpt_path") and "://" not in path:
            paths[key] = str(Path(path).absolute())
    places = [f"{key}={path or 'null'}" for key, path in paths.items()]
    program = [f"++program='{request.program.name}'"] if request.program else []
    return [*request.overrides, *places, *program]


def _swept(words: Iterable[str]) -> set[str]:
    overrides = parse_overrides(Request("train").plus(*filterfalse(is_masked, words)).overrides)
    return {override.input_line or "" for override in overrides if override.is_sweep_override()}


def _with_changes(sweep: Sweep, words: list[str]) -> list[str]:
    changes = {_key(word): word for word in sweep.changes}
    changes |= {_key(w): w for w in words if w not in sweep.words or _key(w) in changes}
    if pinned := changes.keys() & map(_key, _swept(sweep.words)):
        raise UserError(
            f"{min(pinned)} is what the sweep in {sweep.folder} varies.",
            "Leave it out, or drop ckpt_path to start a new sweep.",
        )
    return list(changes.values())


def _key(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")
