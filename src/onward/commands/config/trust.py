"""A run folder may come from anyone, so it does not get to choose what code runs."""

import re

from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.engine.errors import UserError

TARGET = re.compile(r"""_target_['"]?\s*[:=]\s*['"]?([\w.]+)""")
OWN_CLASS = re.compile(r"onward(\.[a-z]\w*)+\.[A-Z]\w*")


def refuse_unknown_targets(settings: Settings, request: Request) -> None:
    """A stored `_target_` must be Onward's own, or stand in the local configs or the command."""
    files = (file for folder in request.config_folders for file in folder.rglob("*.yaml"))
    texts = [*request.overrides, *(file.read_text(errors="replace") for file in files)]
    known = {target for text in texts for target in TARGET.findall(text)}
    for target in _targets(settings.tree):
        if target not in known and not _is_own(target):
            raise UserError(
                f"The saved settings would build {target}, which no local config names.",
                "If you trust it, add the --config-dir or the _target_ setting that the run was "
                "started with.",
            )


def _targets(node: object) -> list[str]:
    if isinstance(node, dict):
        own = [str(node["_target_"])] if "_target_" in node else []
        return own + _targets(list(node.values()))
    return [target for part in node for target in _targets(part)] if isinstance(node, list) else []


def _is_own(target: str) -> bool:
    """Defined by us, and not merely imported by one of our modules."""
    if not OWN_CLASS.fullmatch(target):
        return False
    from onward.commands.wiring.components import locate

    return locate(target, "_target_").__module__.startswith("onward.")
