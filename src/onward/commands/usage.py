"""`onward --help`, from conf/help.yaml and the comments in the configs."""

import re
import shlex
from collections.abc import Collection, Iterator
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from onward.config.request import CONF, TASK_CONFS, group_options
from onward.config.tree import is_under
from onward.engine.errors import NotASetting

_FILES = [folder / "help.yaml" for folder in (*TASK_CONFS, CONF)]
_HELP = [yaml.safe_load(file.read_bytes()) for file in _FILES if file.is_file()]
SETTING = re.compile(r"^( *)(\w+):(?: ([^#\s].*?))?(?: # (.*))?$", re.MULTILINE)
VERBS: dict[str, str] = {verb: about["purpose"] for verb, about in _HELP[-1].items()}


def text(verb: str | None, sections: Collection[str] = ()) -> str:
    if verb is None:
        verbs = "\n".join(f"  {name:9}{purpose}" for name, purpose in VERBS.items())
        first = [_examples("train")[0], "onward train ckpt_path=last", _examples("predict")[0]]
        first.append(_examples("new")[0])
        more = "`onward VERB --help` says more, and `onward --version` gives the versions."
        return "\n\n".join(
            ["usage: onward VERB key=value ...", verbs, _block("examples", first), more]
        )
    blocks = [VERBS[verb], _block("examples", _examples(verb))]
    keys = {key.name: key.meaning for key in keys_of(verb) if key.meaning}
    if chosen := {name: meaning for name, meaning in keys.items() if is_under(name, *sections)}:
        return _table("keys", chosen)
    main = {name: keys.pop(name) for part in parts(verb, "main keys") for name in part}
    also = {name: meaning for part in parts(verb, "also") for name, meaning in part.items()}
    groups = group_options([CONF, *TASK_CONFS]) if verb == "train" else {}
    options = {f"{group}=": ", ".join(names) for group, names in groups.items()}
    tables = {"main keys": main, "also": also, "groups": options, "keys": keys}
    blocks += [_table(title, rows) for title, rows in tables.items() if rows]
    return "\n\n".join([f"usage: onward {verb} key=value ...", *blocks])


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


def keys_of(verb: str) -> list[Key]:
    """Those of the verb's config, and of the groups that it chooses by default."""
    keys = list(keys_in(file := CONF / f"{verb}.yaml"))
    choices = re.findall(r"- (?:optional )?(\w+): (\w+)", file.read_text("utf-8"))
    for (group, option), folder in product(choices, (CONF, *TASK_CONFS)):
        if (chosen := folder / group / f"{option}.yaml").is_file():
            keys += keys_in(chosen, group)
    return keys


def keys_in(config: Path, *section: str) -> Iterator[Key]:
    """A YAML parser would drop the comments."""
    path: list[str] = []
    for indent, name, default, meaning in SETTING.findall(config.read_text("utf-8")):
        path[len(indent) // 2 :] = [name]
        if default and name != "defaults":
            yield Key(".".join([*section, *path]), default, meaning)


def versions() -> str:
    try:
        ours = version("onward")
    except PackageNotFoundError:
        ours = "from a checkout that is not installed"
    return f"onward {ours} (torch {version('torch')}, lightning {version('lightning')})"


def fix_for(error: NotASetting, words: list[str]) -> str:
    """That of the first `guesses` entry which matches the word, or else the error's own."""
    if any(word.startswith("=") or word.endswith("=") for word in words):  # a space has slipped in
        return error.fix
    typed = [word.lstrip("+") for word in words[1:]]
    word = next((word for word in typed if word.partition("=")[0] == error.key), "")
    for pattern, fix in (pair for part in parts(words[0], "guesses") for pair in part.items()):
        if found := re.fullmatch(pattern, word):
            return fix.format(shlex.quote(found[1]), usual=error.fix)
    return error.fix


def parts(verb: str, name: str) -> list[Any]:
    """That part of the verb's entry, from each file that has one."""
    return [file[verb][name] for file in _HELP if name in file.get(verb, {})]


def _examples(verb: str) -> list[str]:
    return [f"onward {verb} {words}".rstrip() for part in parts(verb, "examples") for words in part]


def _table(title: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return _block(title, [f"{name:{width}}{text}" for name, text in rows.items()])


def _block(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines])
