"""`onward --help`, from conf/help.yaml and what each task adds to it."""

from typing import Any

import yaml

from onward.config.request import CONF, TASK_CONFS, group_options

_FILES = [folder / "help.yaml" for folder in (*TASK_CONFS, CONF)]
_HELP = [yaml.safe_load(file.read_bytes()) for file in _FILES if file.is_file()]
VERBS: dict[str, str] = {verb: about["purpose"] for verb, about in _HELP[-1].items()}


def text(verb: str | None) -> str:
    if verb is None:
        verbs = "\n".join(f"  {name:9}{purpose}" for name, purpose in VERBS.items())
        first = [_examples("train")[0], "onward train ckpt_path=last", _examples("predict")[0]]
        more = "`onward VERB --help` says more."
        return "\n\n".join(
            ["usage: onward VERB key=value ...", verbs, _block("examples", first), more]
        )
    keys = [f"{key:14}{meaning}" for part in parts(verb, "keys") for key, meaning in part.items()]
    blocks = [VERBS[verb], _block("examples", _examples(verb)), _block("keys", keys)]
    if verb == "train":
        groups = group_options([CONF, *TASK_CONFS]).items()
        blocks.append(_block("groups", [f"{g + '=':14}{', '.join(names)}" for g, names in groups]))
    return "\n\n".join([f"usage: onward {verb} key=value ...", *blocks])


def parts(verb: str, name: str) -> list[Any]:
    """That part of the verb's entry, from each file that has one."""
    return [file[verb][name] for file in _HELP if name in file.get(verb, {})]


def _examples(verb: str) -> list[str]:
    return [f"onward {verb} {words}".rstrip() for part in parts(verb, "examples") for words in part]


def _block(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines])
