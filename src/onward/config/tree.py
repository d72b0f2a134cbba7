"""Settings as they are composed and stored: nested plain values, not yet checked."""

from collections.abc import Mapping
from typing import Any

from onward.engine.errors import NotASetting, UserError, suggest
from onward.engine.text import leaves
from onward.engine.text import map_text as map_text


class Tree:
    """Takes dotted keys. Nothing in it is interpolated, so a stored one is only data."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = map_text(dict(values), lambda text: text)  # a copy, quicker than deepcopy

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key, ...)) is ...:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        node = self.values
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[last] = value

    def __contains__(self, key: str) -> bool:
        return self.get(key, ...) is not ...

    def get(self, key: str, default: Any = None) -> Any:
        node: Any = self.values
        for name in key.split("."):
            if not isinstance(node, dict) or name not in node:
                return default
            node = node[name]
        return node

    def pop(self, key: str) -> Any:
        """Remove `key`, if it is there."""
        parent, _, last = key.rpartition(".")
        return (self[parent] if parent else self.values).pop(last) if key in self else None

    def flat(self) -> dict[str, Any]:
        return leaves(self.values)

    def not_a_setting(self, key: str) -> UserError:
        known = [k for k in (*self.flat(), *self.values) if not is_under(k, key, "hydra")]
        namesakes = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        fix = f"Did you mean {namesakes[0]}?" if namesakes else suggest(key, dict.fromkeys(known))
        return NotASetting(f"{key} is not a setting.", fix, key)


def is_under(key: str, *sections: str) -> bool:
    """Whether `key` is one of `sections`, or lies inside one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
