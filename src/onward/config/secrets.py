"""Which settings are secret, and which secrets a stored run lacks. See engine/secrets.py."""

import logging
import os
import re
import shlex
import zlib
from pathlib import Path
from typing import Any

from onward import migrations
from onward.config.request import Request, path_keys
from onward.config.run_paths import PLACES
from onward.config.settings import Settings
from onward.config.tree import Tree, is_under, map_text
from onward.engine.errors import UserError
from onward.engine.run import Run
from onward.engine.secrets import (
    MASK,
    SECRET,
    holds_credential,
    is_credential,
    is_masked,
    is_masked_credential,
    known,
    masked,
)

log = logging.getLogger(__name__)
LABELS = ("name", "tags", "run_paths")  # a mask does as well as the value
ONLY_FOR_TRAINING = (*LABELS, "logger", "callbacks", "checkpoint", "trainer.profiler")
VARIABLE = re.compile(r"oc\.env:\s*(\w+)")
PATH_OR_NUMBER = re.compile(
    r"([/\\]|~(/|$)|\.\.?[/\\]|[a-z]:[/\\]).*|[-+\d.,:\[\] ]*(e[-+]?\d+)?|true|false|null",
    re.IGNORECASE | re.DOTALL,
)


def note_secrets(key: str, text: str, variables: dict[str, str]) -> None:
    """For a setting that interpolations made: from these variables, and from other settings."""
    is_path = is_under(key, *PLACES, *path_keys())
    if (is_path and "://" not in text) or key.endswith("monitor"):  # metrics.csv names every metric
        return
    secrets = {secret: mask for secret, mask in known.texts.items() if secret in text}
    for variable, value in variables.items():
        value, name = value if value in text else text, re.sub(r"\W", "_", variable)  # oc.decode
        is_named = is_credential(key, value) or holds_credential(name, value)
        if value and (is_named or value not in masked(text)):
            secrets[value] = f"<env:{name}>"
        elif not (is_path or _is_path_or_number(value) or _is_path_or_number(text)):
            secrets[value] = f"<env:{name}:{_checksum(value)}>"
    if secrets:
        known.settings[key, text] = secrets


def note_stored_secrets(stored: dict[str, Any], request: Request, run: Run | None = None) -> None:
    """Before anything of a stored run is shown or written, as it may hold secrets unmasked."""
    command = (run or Run(Path(str(stored.get("run_dir"))))).summary.get("command", [])
    texts = (
        (key, text)
        for key, value in Tree(stored).flat().items()
        for text in (value if isinstance(value, list) else [value])
        if isinstance(text, str)
    )
    for found in migrations.unmarked_secrets(stored, texts, command, request.named(VARIABLE)):
        note_secrets(*found)


def keep_secret(key: str, value: Any, stored: Any) -> None:
    """What came from a variable stays secret when a resume types it in full."""
    mask = MASK.fullmatch(str(stored))
    is_bare = isinstance(value, str) and masked(value, key) == value
    if mask and is_bare and mask["checksum"] in (None, _checksum(value)):
        known.settings[key, value] = {value: mask[0]}


def disclose_choices(config: Settings) -> None:
    """A setting that takes only certain words, as the precision does, cannot hold a secret."""
    tree = config.to_tree()
    for key, text in [(key, text) for key, text in known.settings if tree.get(key) == text]:
        try:
            config.updated({key: masked(text, key)})
        except UserError:
            for secret in known.settings.pop((key, text)):
                known.texts.pop(secret, None)


def comparable(settings: Tree) -> Tree:
    """Masked, and with one mask for every credential: a new one is no change of the run."""

    def plain(text: str) -> str:
        return MASK.sub(lambda mask: mask[0] if mask["checksum"] else SECRET, text)

    return Tree(map_text(masked(settings.values), plain))


def fits(key: str, value: Any, stored: Any) -> bool:
    """Whether `value` is `stored`, but for the secrets in it."""
    if str(stored).endswith(f":{_checksum(str(value))}>"):  # it may name a folder by now
        keep_secret(key, value, stored)
    return MASK.sub(SECRET, str(masked(value, key))) == MASK.sub(SECRET, str(stored))


def require_secrets(settings: Tree, training: bool) -> None:
    """Outside training, a class may well do without a credential. It gets None."""
    for key, value in settings.flat().items():
        if not is_masked(value) or is_under(key, *LABELS if training else ONLY_FOR_TRAINING):
            continue
        if training or not is_masked_credential(value):
            raise _lacking(key, value)
        log.warning("%s is a secret, which the run does not store. Going on without it.", key)


def _is_path_or_number(text: str) -> bool:
    is_relative = re.fullmatch(r"[a-z\d_.-]+(/[a-z\d_.-]*)+", text)  # a token has capitals too
    return bool(is_relative or PATH_OR_NUMBER.fullmatch(text) or os.path.exists(text))  # noqa: PTH110


def _checksum(value: str) -> str:
    """It shows if a resume finds another value. A credential may change, so its mask has none."""
    return f"{zlib.crc32(ascii(value).encode()) & 0xFFFF:04x}"


def _lacking(key: str, stored: Any) -> UserError:
    variables = [m[1] for m in MASK.finditer(str(stored)) if m["variable"]]
    # A typed path is not interpolated, so there the shell reads the variable.
    reading = "'\"${}\"'" if is_under(key, *path_keys()) else "${{oc.env:{}}}"
    word = MASK.sub(
        lambda m: reading.format(m[1]) if m[1] else SECRET, shlex.quote(f"{key}={stored}")
    )
    setting = f"Set {' and '.join(variables)}. Then add" if variables else "Add"
    return UserError(
        f"{key}={stored} holds a secret, which the run does not store.",
        f"{setting} the --config-dir that has this setting, or type it again"
        f"{f', with the real value for {SECRET}' * (SECRET in word)}: {word}",
    )
