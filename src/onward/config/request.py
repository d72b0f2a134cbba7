"""A command line, taken apart, and the folders of configs that it can choose from."""

import fnmatch
import importlib
import json
import os
import re
import shlex
import time
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from onward.config.run_paths import PLACES
from onward.config.schema import CLASS_KEYS, PATH
from onward.config.settings import Settings
from onward.config.tree import is_under
from onward.engine.errors import NotASetting, UserError, missing_path, refuse_pipe, suggest
from onward.engine.run import Run
from onward.engine.secrets import is_masked, masked_word
from onward.engine.walk import walk_folders

PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ and src/train.py inside the package; a checkout has them at the top.
PROJECT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent.parent
CONF, PROGRAM = PROJECT / "conf", PROJECT / "src" / "train.py"
TASK_CONFS = tuple(sorted(CONF.glob("tasks/*/")))

NAMED_CLASS = re.compile(rf"""(?:{"|".join(CLASS_KEYS)})['"]?\s*[:=]\s*['"]?([\w.]+)""")
SEVERAL = ("data.labels", "data.corrections")  # may also be a list or a mapping of paths
VERB_PLACES = {
    "eval": ("report", "predictions", "by"),
    "predict": ("explain", "sort"),
    "compare": ("a", "b", "report"),
}
"""A verb's own keys that are taken as typed."""
HYDRA_WORD = re.compile(r"[+~]*hydra[./]")
PLAIN_RUN_DIR = re.compile(r"""\+*hydra\.run\.dir=(['"]?)((?!.*\$\{).*)\1""")
SWEPT_KEY = re.compile(r"""\+*([^=]+)=(\w+\(|[^\[{'"]*,)""")
CONFIG_NAME = "hydra.job.config_name="  # as a setting, it reaches a sweep's jobs and its record
FLAG_VALUES = {
    "--cfg": "job",
    "--config-dir": "FOLDER",
    "--config-path": "FOLDER",
    "--config-name": "NAME",
    "--program": "FILE",
    "--swept": "KEY",
}
FLAGS = ("--multirun", *FLAG_VALUES, "--resolve", "--help", "--version")
SWEEP_WORDS = ("search=", "launcher=", "launcher.")
SHORT_FLAGS = {"-m": "--multirun", "-c": "--cfg"}
SHORT_FLAGS |= {"-cd": "--config-dir", "-cp": "--config-path", "-cn": "--config-name"}


@dataclass(frozen=True)
class Program:
    """A function under `@onward.main`."""

    function: Callable[[Any], Any]
    configs: Path | None
    config_name: str


PROGRAMS: dict[Path, Program] = {}
"""By their files, as those are run."""


@dataclass(frozen=True)
class Project:
    """A folder whose pyproject.toml has a table `[tool.onward]`, as `onward new` writes it."""

    program: Path
    configs: Path

    @classmethod
    def at(cls, folder: Path) -> "Project | None":
        """A run or an export may come from anyone, so it cannot make itself a project."""
        file = folder.absolute() / "pyproject.toml"
        if not file.is_file() or b"tool.onward" not in file.read_bytes():
            return None
        if Run(folder).exists() or any(folder.glob("model.*.json")):
            return None
        try:
            table = tomllib.loads(file.read_text("utf-8-sig"))["tool"]["onward"]
            project = cls(file.parent / table["program"], file.parent / table["configs"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"[tool.onward] in {file} cannot be read: {error!r}.",
                'It needs program = "src/train.py" and configs = "conf".',
            ) from error
        if lost := [key for key, path in vars(project).items() if not path.exists()]:
            raise missing_path(f"[tool.onward] {lost[0]}", getattr(project, lost[0]))
        return project


@dataclass(frozen=True)
class Request:
    verb: str
    overrides: tuple[str, ...] = ()
    """In Hydra's grammar."""
    paths: dict[str, str | None] = field(default_factory=dict)
    config_dirs: tuple[Path, ...] = ()
    program: Path | None = None
    """A copy of src/train.py to run in its place."""
    multirun: bool = False
    swept: frozenset[str] = frozenset()
    """The keys that a sweep varies. Its jobs are told them with `--swept`."""
    show_config: bool = False
    started: float = field(default_factory=time.time)

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Request":
        verb, *rest = words
        request = cls(verb)
        while rest:
            word = rest.pop(0)
            request = request._with_flag(word, rest) if word.startswith("-") else request.plus(word)
        # From another folder, --config-dir with a project's configs brings its code too.
        roots = [Path.cwd(), *(folder.resolve().parent for folder in request.config_dirs)]
        if project := next(filter(None, map(Project.at, roots)), None):
            folders = dict.fromkeys(f.resolve() for f in (*request.config_dirs, project.configs))
            program = request.program or project.program
            return replace(request, config_dirs=tuple(folders), program=program)
        return request

    def plus(self, *settings: str) -> "Request":
        """This request with more `key=value` words."""
        overrides, paths = list(self.overrides), dict(self.paths)
        for word in settings:
            if found := PLAIN_RUN_DIR.fullmatch(word):
                word = f"run_dir={found[2]}"
            key, equals, value = word.partition("=")
            if not equals and not key.startswith("~"):
                raise NotASetting(
                    f"'{word}' is not a setting.",
                    "Write key=value with no space around the =, and quote a path that has spaces.",
                    word,
                )
            masked_word(word)  # which notes a secret, before any message can show it
            if is_masked(value):
                raise UserError(
                    f"{word} has a mask in the place of a secret, which Onward does not store.",
                    "Type this setting with its real value.",
                )
            places = (*PLACES, *VERB_PLACES.get(self.verb, ()))
            is_path = key.lstrip("+") in places or is_under(key.lstrip("+"), *path_keys())
            if equals and is_path and not (key.lstrip("+") in SEVERAL and _is_collection(value)):
                paths[key.lstrip("+")] = _path(key, value)
            else:
                overrides.append(word)
        multirun = self.multirun or any(word.startswith(SWEEP_WORDS) for word in overrides)
        swept = self.swept | {found[1] for found in map(SWEPT_KEY.match, overrides) if found}
        return replace(
            self, overrides=tuple(overrides), paths=paths, multirun=multirun, swept=swept
        )

    def split(self, sections: list[str]) -> tuple["Request", "Request"]:
        """With only the settings under `sections`, and with only the others."""

        def part(inside: bool) -> Request:
            keys = {word: word.lstrip("+~").partition("=")[0] for word in self.overrides}
            words = [w for w in self.overrides if is_under(keys[w], *sections) == inside]
            paths = {k: v for k, v in self.paths.items() if is_under(k, *sections) == inside}
            return replace(self, overrides=tuple(words), paths=paths)

        return part(True), part(False)

    def after(self, values: dict[str, Any]) -> "Request":
        """This request, on top of these settings."""
        paths = {key: str(values[key]) for key in values.keys() & {*PLACES, *path_keys()}}
        others = {k: json.dumps(v, ensure_ascii=False) for k, v in values.items() if k not in paths}
        words = [f"++{key}={value}" for key, value in others.items()]
        return replace(self, overrides=(*words, *self.overrides), paths=paths | self.paths)

    @property
    def own_folders(self) -> tuple[Path, ...]:
        return tuple(folder for folder in self.config_dirs if folder.resolve() != CONF.resolve())

    @property
    def config_folders(self) -> tuple[Path, ...]:
        """In the order in which they are searched."""
        return (*self.own_folders, CONF, *TASK_CONFS)

    @property
    def config_name(self) -> str | None:
        words = [word for word in self.overrides if word.startswith(CONFIG_NAME)]
        return words[-1].removeprefix(CONFIG_NAME).strip("'") if words else None

    @property
    def trusted(self) -> set[str]:
        """The classes that the command or a local config names. A stored run may build these."""
        return self.named(NAMED_CLASS)

    def named(self, pattern: re.Pattern[str]) -> set[str]:
        """What `pattern` finds in the command and in the local configs."""
        files = (file for folder in self.config_folders for file in folder.rglob("*.yaml"))
        texts = [*self.overrides, *(file.read_text(errors="replace") for file in files)]
        return {name for text in texts for name in pattern.findall(text)}

    def words(self) -> list[str]:
        """The command line that `parse` would turn into this request, sweeps aside."""
        paths = [f"{key}={'null' if path is None else path}" for key, path in self.paths.items()]
        flags = [word for folder in self.config_dirs for word in ("--config-dir", str(folder))]
        flags += ["--program", str(self.program)] if self.program else []
        flags += [f"--swept={key}" for key in sorted(self.swept)]
        return [self.verb, *flags, *self.overrides, *paths]

    def masked_words(self) -> list[str]:
        """To show or to store: without secrets, and without what the project implies."""
        request = self
        if project := Project.at(Path.cwd()):
            folders = [f for f in self.config_dirs if f.resolve() != project.configs.resolve()]
            is_usual = self.program and self.program.resolve() == project.program.resolve()
            program = None if is_usual else self.program
            request = replace(self, config_dirs=tuple(folders), program=program)
        return list(map(masked_word, request.words()))

    def command(self, verb: str, *settings: str) -> str:
        """A command line to show to the user. Only `train` cannot do without a typed secret."""
        request = self.with_classes_only(verb)
        if verb == "train" and holds_secret(mirror := str(self.paths.get("checkpoint.mirror"))):
            request = request.plus(f"checkpoint.mirror={mirror}")
        words = [word for word in request.masked_words() if verb == "train" or not is_masked(word)]
        return shlex.join(["onward", *words, *settings])

    def with_classes_only(self, verb: str) -> "Request":
        """Another verb's request, with only what a stored run needs to be told again."""
        words = tuple(filter(is_needed_again, self.overrides))
        return Request(verb, words, {}, self.config_dirs, self.program)

    def _with_flag(self, word: str, rest: list[str]) -> "Request":
        flag, _, value = word.partition("=")
        flag = SHORT_FLAGS.get(flag, flag)
        if flag not in FLAGS:
            as_key = f"Settings are written as key=value, without dashes. {suggest(flag, FLAGS)}"
            raise UserError(f"{flag} is not an option of Onward.", as_key)
        if flag in FLAG_VALUES and not value:
            if not rest or ("=" in rest[0] and flag == "--cfg"):
                raise UserError(f"{flag} needs a value.", f"Write {flag} {FLAG_VALUES[flag]}.")
            value = rest.pop(0)
        if flag == "--config-name":
            return self.plus(f"{CONFIG_NAME}'{value.removesuffix('.yaml')}'")
        if (
            flag == "--config-path"
            and (beside := (self.program or PROGRAM).parent / value).is_dir()
        ):
            value = value if Path(value).is_dir() else str(beside)  # Hydra looks beside the script
        if flag in ("--config-dir", "--config-path"):
            if not Path(value).is_dir():
                raise missing_path(flag, Path(value))
            for folder, _, files in walk_folders(Path(value)):
                for name in fnmatch.filter(files, "*.yaml"):
                    refuse_pipe(Path(folder, name))
            return replace(self, config_dirs=(*self.config_dirs, Path(value).absolute()))
        if flag == "--program":
            refuse_pipe(Path(value))
            if not Path(value).is_file():
                raise missing_path(flag, Path(value))
            is_usual = PROGRAM.is_file() and PROGRAM.samefile(value)
            return replace(self, program=None if is_usual else Path(value).absolute())
        if flag == "--swept":
            return replace(self, swept=self.swept | {value})
        if flag == "--multirun":
            return replace(self, multirun=True)
        return replace(self, show_config=self.show_config or flag == "--cfg")


def holds_secret(word: str) -> bool:
    return "${oc.env:" in word or masked_word(word) != word


def is_needed_again(word: str) -> bool:
    """A run does not store its secrets, and cannot vouch for its classes."""
    return bool(NAMED_CLASS.search(word)) or holds_secret(word)


def group_options(folders: Iterable[Path]) -> dict[str, list[str]]:
    """model/net/wide.yaml is `wide` in the group `model/net`, and `net/wide` in `model`."""
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            parts = file.relative_to(folder).with_suffix("").parts
            for depth in range(1, len(parts)) if folder / parts[0] != CONF / "tasks" else ():
                groups.setdefault("/".join(parts[:depth]), set()).add("/".join(parts[depth:]))
    return {group: sorted(options) for group, options in sorted(groups.items())}


@cache
def path_keys() -> set[str]:
    """The settings that never pass through Hydra's grammar, so no character in them is special.

    They are needed before the task is known, so every task's config.py is asked.
    """
    for file in PACKAGE.glob("tasks/*/config.py"):
        importlib.import_module(f"onward.tasks.{file.parent.name}.config")
    schemas = [Settings]
    for schema in schemas:
        schemas += schema.__subclasses__()
    return {key for schema in schemas for key in schema.marked(PATH)}


def _is_collection(value: str) -> bool:
    return value[:1] + value[-1:] in ("[]", "{}") and not os.path.lexists(value)


def _path(key: str, value: str) -> str | None:
    if not value:
        raise UserError(f"{key}= has no value.", "Give a path; is a shell variable unset?")
    value = value.replace("${hydra:runtime.cwd}", str(Path.cwd()))
    if "${run_dir}" in value or "${hydra:" in value or re.search(r"://.*\$\{oc\.env:", value):
        raise UserError(f"{key} is taken as typed, so {value} is not resolved.", "Type the path.")
    if value.startswith("~/"):  # shells do not expand it after a key with a dot
        value = str(Path(value).expanduser())
    if key.lstrip("+") != "output":
        refuse_pipe(Path(value))
    return None if value == "null" else value
