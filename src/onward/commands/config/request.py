"""A command line, taken apart."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onward.commands.config.folders import CONF
from onward.commands.config.usage import VERBS
from onward.engine.errors import UserError, missing_path, suggest

# These never pass through Hydra's grammar, so no character in them means anything.
PATH_KEYS = (
    *("run_dir", "ckpt_path", "input", "output", "replay"),
    *("data.root", "data.labels", "model.weights", "checkpoint.mirror"),
)
FLAGS = ("--multirun", "--cfg", "--config-dir", "--resolve", "--help")
SHORT_FLAGS = {"-m": "--multirun", "-c": "--cfg", "-cd": "--config-dir"}


@dataclass(frozen=True)
class Request:
    verb: str
    overrides: tuple[str, ...] = ()
    """In Hydra's grammar."""
    paths: dict[str, str | None] = field(default_factory=dict)
    config_dirs: tuple[Path, ...] = ()
    multirun: bool = False
    show_config: bool = False
    started: float = field(default_factory=time.time)

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Request":
        verb, *rest = words
        if verb not in VERBS:
            raise UserError(f"{verb} is not a command of Onward.", suggest(verb, VERBS))
        request = cls(verb)
        while rest:
            word = rest.pop(0)
            request = request._with_flag(word, rest) if word.startswith("-") else request.plus(word)
        return request

    def plus(self, *settings: str) -> "Request":
        """This request with more `key=value` words."""
        overrides, paths = list(self.overrides), dict(self.paths)
        for word in settings:
            key, equals, value = word.partition("=")
            if not equals and not key.startswith("~"):
                raise UserError(
                    f"'{word}' is not a setting.",
                    "Write key=value with no space around the =, and quote a path that has spaces.",
                )
            if equals and key.lstrip("+") in PATH_KEYS:
                paths[key.lstrip("+")] = _path(key, value)
            else:
                overrides.append(word)
        multirun = self.multirun or any(word.startswith("search=") for word in overrides)
        return replace(self, overrides=tuple(overrides), paths=paths, multirun=multirun)

    @property
    def config_folders(self) -> tuple[Path, ...]:
        return (CONF, *self.config_dirs)

    def words(self) -> list[str]:
        """The command line that `parse` would turn into this request, sweeps aside."""
        paths = [f"{key}={'null' if path is None else path}" for key, path in self.paths.items()]
        folders = [f"--config-dir={folder}" for folder in self.config_dirs]
        return [self.verb, *folders, *self.overrides, *paths]

    def command(self, verb: str, *settings: str) -> str:
        """A command line to show to the user, which knows the same `_target_`s as this one."""
        folders = [word for folder in self.config_dirs for word in ("--config-dir", str(folder))]
        targets = [word for word in self.overrides if "_target_" in word]
        return shlex.join(["onward", verb, *folders, *targets, *settings])

    def _with_flag(self, word: str, rest: list[str]) -> "Request":
        flag, _, value = word.partition("=")
        flag = SHORT_FLAGS.get(flag, flag)
        if flag not in FLAGS:
            as_key = f"Settings are written as key=value, without dashes. {suggest(flag, FLAGS)}"
            raise UserError(f"{flag} is not an option of Onward.", as_key)
        if flag in ("--cfg", "--config-dir") and not value:
            if not rest or ("=" in rest[0] and flag == "--cfg"):
                raise UserError(
                    f"{flag} needs a value.", "Write --cfg job, or --config-dir FOLDER."
                )
            value = rest.pop(0)
        if flag == "--config-dir":
            if not Path(value).is_dir():
                raise missing_path(flag, Path(value))
            return replace(self, config_dirs=(*self.config_dirs, Path(value).absolute()))
        return replace(
            self,
            multirun=self.multirun or flag == "--multirun",
            show_config=self.show_config or flag == "--cfg",
        )


def _path(key: str, value: str) -> str | None:
    if not value:
        raise UserError(f"{key}= has no value.", "Give a path; is a shell variable unset?")
    if value.startswith("~/"):  # shells do not expand it after a key with a dot
        return str(Path(value).expanduser())
    return None if value == "null" else value
