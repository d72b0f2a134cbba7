"""Settings as plain values under dotted keys."""

import copy
from collections.abc import Iterator
from typing import Any

AUTO = "auto"


class Settings:
    """A composed configuration. Nothing in it is interpolated, so a stored one is only data."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.tree = copy.deepcopy(tree)

    def __getitem__(self, key: str) -> Any:
        node: Any = self.tree
        for name in key.split("."):
            if not isinstance(node, dict) or name not in node:
                raise KeyError(key)
            node = node[name]
        return node

    def __setitem__(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        node = self.tree
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[last] = value

    def __delitem__(self, key: str) -> None:
        parent, _, last = key.rpartition(".")
        del (self[parent] if parent else self.tree)[last]

    def __contains__(self, key: str) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def resolve(self, key: str, value: Any) -> Any:
        """Settle `key` to `value` if it was left open (`auto` or null); return what it now is.

        The key is noted under `resolved`, so that retyping `auto` on a resume changes nothing.
        """
        if self[key] in (AUTO, None):
            self[key] = value
            self.tree["resolved"] = sorted({*self.tree.get("resolved", []), key})
        return self[key]

    def flat(self) -> dict[str, Any]:
        """Every leaf under its dotted key."""
        return dict(_leaves(self.tree, ""))

    def copy(self) -> "Settings":
        return Settings(self.tree)


def _leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
