"""A new run reads and splits its data as the run of its `model.weights` or its `teacher` did."""

import json
import logging
import shlex
from collections.abc import Collection
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, TypeVar

from onward.config.inheritance import defaults, marks
from onward.config.schema import AUTO, PATH, SOURCE
from onward.config.tree import Tree, is_under, map_text
from onward.engine.console import silenced
from onward.engine.errors import UserError
from onward.engine.secrets import is_masked
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.decode import UnreadableImage
from onward.tasks.images.data.digests import digest_of
from onward.tasks.images.data.history import EarlierRun
from onward.tasks.images.data.listing import Listing
from onward.tasks.images.data.reader import SAMPLE
from onward.tasks.images.data.sources import listing_for

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageDataConfig)
GROUP = "data.columns.group"
LABELLING = (
    "data.columns",
    "data.separator",
    "data.problem",
    "data.label_map",
    *ImageDataConfig.marked(SOURCE),
)
NO_CHOICE: dict[str, Any] = {"data.labels_from": "literal", "data.problem": "multiclass"}
NO_CHOICE |= {"data.levels": None, "data.bands": None}
"""What a run has in these keys if its data called for nothing special."""


def inherit(config: C, keys: Collection[str]) -> C:
    """`keys` are those that the user has left unset."""
    earlier, usual = EarlierRun.of(weights := config.earlier_runs[0]), defaults()
    if not (offered := _offered(config, earlier, keys, usual)):
        return config
    if hidden := [key for key, value in offered.items() if is_masked(value)]:
        raise UserError(
            f"The run of {weights} took {hidden[0]} from a variable, and did not store it.",
            f"Type {hidden[0]}= with its value, or choose the config that sets it.",
        )
    readings = _Readings(config, earlier)
    values = readings.suitable(offered, keys)
    if words := _as_words({k: v for k, v in values.items() if v is not None}):
        log.info("From the run of %s: %s. Type a key to change it.", weights, words)
    elif typed := {k: v for k, v in offered.items() if k not in readings.resolved}:
        log.info("This is other data than %s had, so not inherited: %s.", weights, _as_words(typed))
    if not (error := readings.fault(values)):
        return readings.settings(values)
    if not (obstacles := readings.obstacles(values)):
        raise error
    raise UserError(
        f"This data cannot be read as that of {weights} was: {error.cause}",
        f"{error.fix}\nTo do without, add {_as_words({key: usual[key] for key in obstacles})}",
    ) from error


def _offered(
    config: ImageDataConfig, earlier: EarlierRun, keys: Collection[str], usual: Tree
) -> dict[str, Any]:
    """The earlier run's values for `keys`, where they are not the defaults."""
    then, now = Tree(earlier.settings), config.to_tree()
    if "data._task_" not in then:  # its keys are some other class's arguments
        return {}
    offered = {}
    for key, mark in marks(type(config)).items():
        value, rivals = then.get(key, usual.get(key)), [k for k in mark.unless if k not in keys]
        is_replaced = any(now.get(k) not in (then.get(k), usual.get(k)) for k in rivals)
        was_open = key in then.get("resolved", ()) or key == "data.labels_from"
        is_choice = value != usual.get(key) and not (was_open and value == NO_CHOICE.get(key, AUTO))
        if key in keys and is_choice and not is_replaced:
            offered[key] = value
    if _place(then) != _place(now):  # a table is about the files of one folder
        return {key: value for key, value in offered.items() if key not in config.marked(PATH)}
    return offered


def _place(settings: Tree) -> Any:
    if root := settings.get("data.root"):
        return root if "://" in root else str(Path(root).resolve())
    return map_text(settings.get("data.labels"), lambda table: str(Path(table).resolve().parent))


class _Readings:
    """The new data as it is listed under several choices of inherited values."""

    def __init__(self, config: ImageDataConfig, earlier: EarlierRun) -> None:
        self.config, self.earlier = config, earlier
        self.resolved = earlier.settings.get("resolved", ())
        self._listings: dict[frozenset[str], Listing | UserError] = {}

    def settings(self, values: dict[str, Any]) -> Any:
        """What was `auto` in the earlier run counts as resolved in this one."""
        typed = {key: value for key, value in values.items() if key not in self.resolved}
        return self.config.updated(typed).resolve({k: values[k] for k in values.keys() - typed})

    def suitable(self, offered: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
        """All, unless the data shares no class and no image with the earlier run's."""
        for listing in (self._listing(values) for values in (offered, {})):
            if isinstance(listing, UserError):
                continue
            history = self.earlier.history(listing)
            if self._knows(listing) or _holds_any(listing, history.trained):
                had_groups = history.groups and GROUP in keys  # perhaps found by their header
                return ({GROUP: None} if had_groups else {}) | offered
        typed = {key: value for key, value in offered.items() if key not in self.resolved}
        own = self._listing({})
        if isinstance(own, UserError) or len({image.label for image in own.images}) < 2:
            return typed
        if self._needs_no_table(own):
            return {}
        return {key: value for key, value in typed.items() if key not in self.config.marked(SOURCE)}

    def fault(self, values: dict[str, Any]) -> UserError | None:
        if isinstance(listing := self._listing(values), UserError):
            return listing
        if GROUP in values and not any(image.group for image in listing.images):
            cause = f"that had groups, and there are none in {listing.origin}."
            return UserError(cause, "Give a table with a column of groups as data.labels.")
        if not self._knows(listing) and self._knows(self._listing({})):
            return UserError(
                f"the labels in {listing.origin} are none of its classes.", "Check them."
            )
        return None

    def obstacles(self, values: dict[str, Any]) -> tuple[str, ...]:
        """The fewest keys without which the data can be read. Empty if none helps."""
        keys = [key for key in values if is_under(key, *LABELLING)]
        for size in range(1, len(keys) + 1):
            for dropped in combinations(keys, size):
                if not self.fault({k: v for k, v in values.items() if k not in dropped}):
                    return dropped
        return ()

    def _knows(self, listing: Listing | UserError) -> bool:
        if isinstance(listing, UserError):
            return False
        is_numbered = listing.problem == "regression" and self._needs_no_table(listing)
        return not is_numbered and self.earlier.knows_a_class(listing.images, listing.problem)

    def _needs_no_table(self, listing: Listing) -> bool:
        return listing.origin.startswith("class folders") or bool(self.config.data.dataset)

    def _listing(self, values: dict[str, Any]) -> Listing | UserError:
        keys = frozenset(k for k, v in values.items() if is_under(k, *LABELLING) and v is not None)
        if keys not in self._listings:
            config = self.settings(values)
            try:
                with silenced():  # the run lists it again
                    self._listings[keys] = listing_for(config.data, config.resolved)
            except UserError as error:
                self._listings[keys] = error
        return self._listings[keys]


def _holds_any(listing: Listing, digests: frozenset[int]) -> bool:
    """By a sample."""
    for image in listing.images[:: 1 + len(listing.images) // SAMPLE] if digests else ():
        with suppress(UnreadableImage, OSError):
            if digest_of(listing.store.fetch(image.name)) in digests:
                return True
    return False


def _as_words(values: dict[str, Any]) -> str:
    texts = {
        k: v if isinstance(v, str) else json.dumps(v, separators=(",", ":"))
        for k, v in values.items()
    }
    return shlex.join(f"{key}={text}" for key, text in texts.items())
