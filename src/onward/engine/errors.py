"""Failures that name their cause and their fix."""

import difflib
import importlib
import json
import shlex
import stat
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

from onward.engine.secrets import redact
from onward.engine.text import some

SETTING_KEYS = {
    "default_root_dir": "run_dir",
    "the learning rate": "optimizer.lr",
    **{name: name for name in ("ckpt_path", "seed", "allow_data_change")},
    **{name: f"data.{name}" for name in ("batch_size", "num_workers")},
    **{name: f"checkpoint.{name}" for name in ("mirror", "monitor", "mode")},
    **{f"keep_{which}": f"checkpoint.keep_{which}" for which in ("last", "best")},
}
"""What the command line calls these. Any other argument is under `trainer.`."""
in_command = False
"""True in a command's process, where messages name settings and not Python arguments."""
typed_words: list[str] = []
"""The command that this process is carrying out, without its secrets."""


class OnwardError(Exception):
    """A failure that we understand. It is shown as one message, with no traceback."""

    exit_status = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return redact(f"{self.cause}\nFix: {self.fix}")  # in a script, Python prints it


class UserError(OnwardError):
    """The user's input or settings are wrong."""

    exit_status = 2


class NotASetting(UserError):
    """The command line has a word that means nothing. It may be a known first guess."""

    def __init__(self, cause: str, fix: str, key: str = "") -> None:
        super().__init__(cause, fix)
        self.key = key


class Explained(UserError):
    """A library's error that the user's input caused. Its traceback goes to run.log."""


def argument(name: str, value: object = ...) -> str:
    """As its user writes it: `mirror=None` in a script, `checkpoint.mirror=null` in a command."""
    key = SETTING_KEYS.get(name, f"trainer.{name}") if in_command else name
    if value is ...:
        return key
    if not in_command:
        return f'{key}="{value}"' if isinstance(value, str | Path) else f"{key}={value}"
    is_keyword = value is None or isinstance(value, bool)
    return f"{key}={json.dumps(value) if is_keyword else value}"


def command_with(*settings: str) -> str:
    """The typed command with these `key=value` words, in the place of any for the same keys."""
    keys = tuple(word.partition("=")[0] + end for word in settings for end in "=.")
    return shlex.join([*(w for w in typed_words if not w.lstrip("+").startswith(keys)), *settings])


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the choice nearest to `word`, and all choices if they are few."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(word), names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    if guess and len(names) > 12:
        return guess.strip()
    return f"{guess}Choose from: {some(names, 20)}."


def require_choice(key: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise UserError(f"{key}={value} is not a valid choice.", suggest(value, allowed))


def require_logged(key: str, metric: str, logged: Collection[str]) -> None:
    if metric not in logged:
        raise UserError(
            f"{key}={metric} is not among the logged metrics.", suggest(metric, sorted(logged))
        )


def write_failure(path: Path | str, error: Exception) -> OnwardError:
    problem = error.strerror if isinstance(error, OSError) else "it did not read back as written"
    return OnwardError(
        f"Could not write {path}: {problem}. Every earlier checkpoint is intact.",
        "Free some space on that disk or move the run folder to another, then continue.",
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the {extra} extra, which is not installed ({error}).",
            f'In the project folder, run: pip install -e ".[{extra}]"',
        ) from error


def missing_path(key: str, path: Path, also: Iterable[str] = ()) -> UserError:
    """The error for a path that is not there, offering the nearest that is."""
    parent = next(above for above in path.parents if above.is_dir())
    wrong, *rest = path.relative_to(parent).parts
    names = [*(entry.name for entry in parent.iterdir()), *also]
    nearest = difflib.get_close_matches(wrong, names, n=1)
    fix = f"Did you mean {parent.joinpath(*nearest, *rest)}?" if nearest else "Check the path."
    return UserError(f"{key}={path} does not exist.", fix)


def refuse_pipe(path: Path) -> None:
    """Reading a pipe may wait for ever, and a device may never end."""
    try:
        mode = path.stat().st_mode
    except OSError:  # its reader says what else is wrong with it
        return
    if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
        raise UserError(
            f"{path} is a pipe or a device, not a regular file.",
            "Save its content to a file, and name that.",
        )
