"""Settings that a run stored: completing them, trusting them, and continuing with other ones."""

import filecmp
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from onward.config.build import locate
from onward.config.run_paths import with_stand_ins
from onward.config.schema import AUTO, CLASS_KEYS, Decides, Mark, Section
from onward.config.secrets import comparable
from onward.config.settings import Settings
from onward.config.tree import Tree, is_under
from onward.engine.errors import UserError

log = logging.getLogger(__name__)
OWN_CLASS = re.compile(r"onward(\.[a-z]\w*)+\.[A-Z]\w*")


def with_defaults(settings: Mapping[str, Any], schema: type[Section] = Settings) -> Tree:
    """With stand-ins for their folders, and each key that they lack at the schema's default."""
    tree = with_stand_ins(Tree(settings))
    for key, field, section in schema.walk():
        has_parent = "." not in key or isinstance(tree.get(key.rpartition(".")[0]), dict)
        if has_parent and not (key in tree or field.is_required() or section.is_optional(field)):
            default = field.get_default(call_default_factory=True)
            tree[key] = default.to_dict() if isinstance(default, Section) else default
    return tree


def refuse_unknown_targets(stored: object, trusted: Collection[str]) -> None:
    """A run folder may come from anyone, so it does not get to choose what code runs."""
    if unknown := untrusted(stored, trusted):
        raise UserError(
            f"The saved settings would build {', '.join(unknown)}, which no local config names.",
            "If you trust that, add the --config-dir or the _target_ setting that the run was "
            f"started with. In Python: onward.load(path, config_dir=FOLDER), or trust={unknown}.",
        )


def untrusted(stored: object, trusted: Collection[str]) -> list[str]:
    """The classes in these settings that neither the user names nor this package defines."""

    def is_defined_here(target: str) -> bool:  # and not merely imported by one of our modules
        return bool(OWN_CLASS.fullmatch(target)) and locate(
            target, "_target_"
        ).__module__.startswith("onward.")

    return [
        t for t in dict.fromkeys(_targets(stored)) if t not in trusted and not is_defined_here(t)
    ]


def _targets(node: object) -> list[str]:
    if isinstance(node, dict):
        return [str(node[key]) for key in CLASS_KEYS if node.get(key)] + _targets([*node.values()])
    return [target for part in node for target in _targets(part)] if isinstance(node, list) else []


def reopened(saved: Tree) -> Tree:
    """With `auto` again wherever it was typed, so that a value typed now can be told apart."""
    tree = Tree(saved.values)
    for key in filter(tree.__contains__, saved["resolved"]):
        tree[key] = AUTO
    return tree


def keep_resolved(tree: Tree, saved: Tree, schema: type[Section]) -> None:
    """A key that is still open keeps the value it was given, unless the reason for that changed."""
    kept = [key for key in saved["resolved"] if tree.get(key, ...) in (AUTO, None)]
    stale = set(schema.marked(Mark.PER_MACHINE))
    for key, field, _ in schema.walk():
        if key not in kept and tree.get(key) != saved.get(key):
            stale.update(*(mark.keys for mark in field.metadata if isinstance(mark, Decides)))
    tree["resolved"] = []
    for key in kept:
        target = f"{key.rpartition('.')[0]}._target_"
        if key in stale:
            tree[key] = AUTO
        elif tree.get(target) == saved.get(target):
            tree[key] = saved[key]
            tree["resolved"].append(key)


def course_changes(before: Tree, now: Tree, schema: type[Section]) -> dict[str, str]:
    """Each key whose change alters the result, and how it changed."""
    old, new = comparable(before).flat(), comparable(now).flat()
    harmless = schema.marked(Mark.HARMLESS)
    return {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in old | new
        if old.get(key) != new.get(key) and not is_under(key, *harmless)
    }


def refuse_fixed_changes(before: Tree, now: Tree, schema: type[Section]) -> None:
    fixed = schema.marked(Mark.FIXED)
    for key in set(fixed) & set(schema.marked(Mark.PATH)):
        old, new = before.get(key), now.get(key)
        if old != new and _has_moved(old, new):
            log.info(
                "%s=%s is not read: the run began from %s, and has its weights.", key, new, old
            )
            now[key] = old
    changes = course_changes(before, now, schema)
    if refused := [
        changes[key] for key in changes if is_under(key, *fixed) and now.get(key) != AUTO
    ]:
        raise cannot_continue("; ".join(refused))


def _has_moved(old: object, new: object) -> bool:
    """The same command, in a project that was moved or copied."""
    if not (isinstance(old, str) and isinstance(new, str) and Path(old).name == Path(new).name):
        return False
    if not Path(old).exists():
        return True
    files = [path.relative_to(old) for path in (Path(old), *Path(old).rglob("*")) if path.is_file()]
    return all(Path(new, f).is_file() and filecmp.cmp(old / f, new / f, False) for f in files)


def cannot_continue(change: str) -> UserError:
    return UserError(
        f"A run cannot continue with this change: {change}.",
        "Leave it out, or start a new run from these weights: drop ckpt_path, and give "
        "model.weights=CHECKPOINT and a new run_dir.",
    )
