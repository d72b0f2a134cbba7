"""Failures that name their cause and their fix."""

import difflib
import importlib
import stat
from collections.abc import Collection, Iterable
from pathlib import Path
from types import ModuleType

from onward.engine.text import some


class OnwardError(Exception):
    """A failure that we understand. It is shown as one message, with no traceback."""

    exit_status = 1

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\nFix: {self.fix}"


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
