"""Keeping secrets out of everything that Onward writes, prints or sends.

A secret is a credential in a URL, a value under a key such as `token`, or text that a config read
from the environment. The settings in memory hold the real values. What leaves the process has a
mask in the place of each: `<secret>`, or `<env:NAME>` for a variable.
"""

import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from onward.engine.text import map_text

SECRET = "<secret>"
MASK = re.compile(r"<secret>|<env:(?P<variable>\w+)(?::(?P<checksum>[0-9a-f]{4}))?>")
SHORTEST = 6  # a shorter secret is not searched for in free text, where it would match by chance

ISSUERS = "api|access|auth|secret|private|account|license|client|hf|hub|wandb|comet|openai|github"
CREDENTIAL = re.compile(
    rf"(^|_)(\w*pass(word|wd|phrase)s?|secrets?|credentials?|({ISSUERS})_?(key|token)s?)(_|$)"
    r"|(^|_)((db|s?ftp|ssh|proxy|user)_?pass|pwd?|auth|authorization|dsn|connection_string)$"
    r"|^token(_value)?$"
)
# Models have tokens and keys too, such as pad_token=[PAD] or image_key=pixels. So the value counts.
PERHAPS_CREDENTIAL = re.compile(r"_token=[\w.+/=~-]{8,}$|_key=(?=.*\d)[\w.+=-]{20,}$")
MODEL_TOKEN = re.compile(r"(^|_)(bos|eos|sos|pad|unk|cls|mask|placeholder|initializer)_token=")
NO_SECRET = ("", "null", "None", "true", "false", "True", "False")
SIGNED_URL = re.compile(r"[?&](\S*(sig|signature)|key|code)", re.IGNORECASE)
URL_PASSWORD = re.compile(
    r"(?:://(?:<[^>]*>|\$\{[^}]*\}|[^/:\s<$])*:(?!\d+(?:/|\s|$))|https?://(?=[^/:@\s]+@))"
    r"(\S+|[^/\n]+)@"
)
# `name=`, or `name:` within braces; then what follows it.
NAME = re.compile(r"""((?:[?&]|(?<![\w.-]))[\w.-]+)=(?!=+$)|[{,]\s*['"]?([\w-]+)['"]?:\s*""")
VALUE = re.compile(r"""('[^'\n]*'|"[^"\n]*"|[^\s,;&{}()'"]+)""")


@dataclass
class Known:
    """What this process has found out. The first rank hands it to the others."""

    texts: dict[str, str] = field(default_factory=dict)
    """The mask of each secret that free text is searched for."""
    public: set[str] = field(default_factory=set)
    """Those that it is not searched for, as the stored settings show them anyway."""
    settings: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    """By a setting's key and text: the secrets that an interpolation put there, and their masks."""


known = Known()


def is_credential(key: str, value: str = "") -> bool:
    """Going by any part of the dotted key."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key).lower()
    # These say where a secret is, or are Hydra's, as `_target_` is.
    if words.endswith(("_from", "_path", "_file", "_dir", "_env", "_name", "_")):
        return False
    if any(map(CREDENTIAL.search, words.split("."))):
        return True
    setting = f"{words.rpartition('.')[2]}={value}"
    return bool(PERHAPS_CREDENTIAL.search(setting)) and not MODEL_TOKEN.search(setting)


def holds_credential(variable: str, value: str) -> bool:
    """Going by its name. The path of a key file is no secret."""
    is_named = is_credential(variable, value) or variable.upper().endswith(("_KEY", "_PASS"))
    return is_named and variable != "PWD" and not os.path.exists(value)  # noqa: PTH110


@cache
def _credentials_in_environment() -> dict[str, str]:
    """A shell may have put one into any setting. Only a long one cannot be there by chance."""
    return {
        value: f"<env:{name}>"
        for name, value in os.environ.items()
        if len(value) >= 12 and name.isidentifier() and holds_credential(name, value)
    }


def masked(value: Any, key: str = "") -> Any:
    """A copy of the settings under `key`. From now on, `redact` knows the secrets in them."""
    found: dict[str, str] = {}
    result = _masked(value, key, found)
    # A word that also names a folder or another setting is no secret, and commands need it.
    public = f"{result} {Path.cwd()} {Path.home()}" if found else ""
    if not key:
        known.public |= {secret for secret in found if secret in public}
    new = {s: mask for s, mask in found.items() if len(s) >= SHORTEST and s not in public}
    known.texts = {s: mask for s, mask in (known.texts | new).items() if s not in known.public}
    return result


def masked_description(description: dict[str, Any]) -> dict[str, Any]:
    """Of a task. A class may have any name."""
    return {key: part if "class" in key else masked(part, key) for key, part in description.items()}


def masked_word(word: str) -> str:
    """One `key=value` of a command line."""
    key, equals, value = word.partition("=")
    return key + equals + masked(value, key.lstrip("+~")) if equals else masked(word)


def redact(text: str) -> str:
    """For free text: messages, logs and pages."""
    return _by_patterns(_replaced(text, _credentials_in_environment() | known.texts), {})


def redacted(value: Any) -> Any:
    """For what the user's code hands back, which may hold a secret under any name."""
    return map_text(value, redact)


def is_masked(value: Any) -> bool:
    return bool(MASK.search(str(value)))


def is_masked_credential(value: Any) -> bool:
    return bool(isinstance(value, str) and (m := MASK.fullmatch(value)) and not m["checksum"])


def _masked(value: Any, key: str, found: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {k: _masked(part, f"{key}.{k}".lstrip("."), found) for k, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_masked(part, key, found) for part in value)
    if type(value) is int and value >= 1000 and re.search(r"(password|key|(^|\.)token)$", key):
        return SECRET if _masked(str(value), key, found) == SECRET else value  # typed unquoted
    if not isinstance(value, str):
        return value
    found |= (secrets := known.settings.get((key, value), {}))
    value = _replaced(_replaced(value, secrets), _credentials_in_environment())
    if is_credential(key, value) and not (value in NO_SECRET or is_masked(value) or "${" in value):
        found[value] = SECRET
        return SECRET
    return _by_patterns(value, found)


def _replaced(text: str, masks: dict[str, str]) -> str:
    if not (present := [secret for secret in masks if secret in text]):
        return text
    longest_first = map(re.escape, sorted(present, key=len, reverse=True))
    return re.sub("|".join([MASK.pattern, *longest_first]), lambda m: masks.get(m[0], m[0]), text)


def _by_patterns(text: str, found: dict[str, str]) -> str:
    def hidden(text: str, value: re.Match[str]) -> str:
        is_interpolation = "${" in text[value.start(1) : value.end(1) + 1]
        if is_interpolation or value[1] in NO_SECRET or is_masked(value[1]):
            return text
        found[value[1].strip("'\"")] = SECRET
        return text[: value.start(1)] + SECRET + text[value.end(1) :]

    for password in reversed([*URL_PASSWORD.finditer(text)]):
        text = hidden(text, password)
    for match in reversed([*NAME.finditer(text)]):
        name, value = match[1] or match[2], VALUE.match(text, match.end())
        if value and (is_credential(name.lstrip("?&"), value[1]) or SIGNED_URL.fullmatch(name)):
            text = hidden(text, value)
    return text
