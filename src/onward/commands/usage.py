"""`onward --help`, from conf/help.yaml and what each task adds to it."""

import re
import shlex
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import yaml

from onward.config.request import CONF, TASK_CONFS, group_options
from onward.engine.errors import NotASetting

_FILES = [folder / "help.yaml" for folder in (*TASK_CONFS, CONF)]
_HELP = [yaml.safe_load(file.read_bytes()) for file in _FILES if file.is_file()]
VERBS: dict[str, str] = {verb: about["purpose"] for verb, about in _HELP[-1].items()}


def text(verb: str | None) -> str:
    if verb is None:
        verbs = "\n".join(f"  {name:9}{purpose}" for name, purpose in VERBS.items())
        first = [_examples("train")[0], "onward train ckpt_path=last", _examples("predict")[0]]
        more = "`onward VERB --help` says more, and `onward --version` gives the versions."
        return "\n\n".join(
            ["usage: onward VERB key=value ...", verbs, _block("examples", first), more]
        )
    blocks = [VERBS[verb], _block("examples", _examples(verb))]
    for title in ("main keys", "keys"):
        keys = [pair for part in parts(verb, title) for pair in part.items()]
        blocks += [_block(title, [f"{key:20}{meaning}" for key, meaning in keys])] if keys else []
    if verb == "train":
        groups = group_options([CONF, *TASK_CONFS]).items()
        blocks.append(_block("groups", [f"{g + '=':20}{', '.join(names)}" for g, names in groups]))
    return "\n\n".join([f"usage: onward {verb} key=value ...", *blocks])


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


def _block(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines])
