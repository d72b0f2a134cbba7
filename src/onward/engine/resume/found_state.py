"""What training changes on the user's module, callbacks, data module and training data.

As a fit starts, every object that they reach is noted under its attribute path. A save stores the
attributes and contents that have changed since. A resume builds the same objects again, and applies
those changes. So a value that training left alone is never stored, and follows the new settings.
"""

import copy
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from onward.engine import console
from onward.engine.attributes import PLAIN, is_restored_elsewhere, reachable, users_objects
from onward.engine.checkpoint import encoding
from onward.engine.checkpoint.compare import digest_of
from onward.engine.checkpoint.encoding import (
    CONTENT,
    DELETED,
    KIND,
    MISSING,
    Decoder,
    Encoder,
    Lost,
)
from onward.engine.checkpoint.format import pruned_weights
from onward.engine.checkpoint.snapshot import map_tensors, tensors_in
from onward.engine.hardware.world import World
from onward.engine.text import some
from onward.engine.torch_internals import named_tensors

log = logging.getLogger(__name__)
Changes = dict[tuple[str, str], Any]
"""By an object's path and the name of an attribute, or `CONTENT`: the encoded value."""

LATEST = {KIND: "latest"}
FREEZING = ("training", "requires_grad", "_held")
MOST_BYTES = 2**28  # of one value, beyond four times the weights
MOST_DATA_BYTES = 2**24  # of one value in the data, such as a weight for each sample
CLOCK_NAME = re.compile(r"time|clock|start|beg[aiu]n|deadline|^_?(tic|t0)$", re.IGNORECASE)
MONTH = 31 * 86400  # in seconds


@dataclass(slots=True)
class Watched:
    path: str
    value: Any
    in_data: bool
    start: dict[str, Any]
    """Its parts as they were. One that has changed is taken out, and is stored from then on."""
    names: set[str]
    """Of every part that it has had."""
    members: list[int] | None = None
    """For a dict that holds only None and watched objects: `_members` of it as it was."""


class FoundState:
    """`saved` is what `saved()` gave, for all ranks."""

    def __init__(self, trainer: Any, saved: list[dict[str, Any]], settings_changed: bool) -> None:
        self.trainer, self.module, self.world = trainer, trainer.lightning_module, trainer.world
        self._saved, self._is_resume = _own_part(saved, self.world.rank), bool(saved)
        self._settings = _settings(trainer)
        self._has_changed = settings_changed or self._saved.get("settings") != self._settings
        if settings_changed and any(
            getattr(c, "derives_freezing", False) for c in trainer.callbacks
        ):
            # That callback sets these from the position, and obeys the new settings.
            for moment in self._saved.keys() & {"now", "epoch", "reload"}:
                changes = self._saved[moment].items()
                self._saved[moment] = {part: v for part, v in changes if part[1] not in FREEZING}
        self._opening: Changes = self._saved.get("opening", {})
        """The plain values that the hooks at the start of the run set."""
        self._fresh = {
            part
            for part, value in self._opening.items()
            if self._saved["now"].get(part) == value
            if self._has_changed or type(value) in (str, dict)
        }
        """Those that this launch's hooks set anew, such as a folder or a number of steps."""
        self._watched: dict[int, Watched] = {}
        self._roots: list[int] = []
        self._marks: dict[str, Changes] = {}
        self._remade: dict[str, Any] | None = None
        """What cannot be saved, as it was before the first batch. A resume makes it again."""
        self._named: set[str] = set()
        self._paths: set[str] = set()
        self._origins: dict[str, str] = {}
        """A digest of each tensor and array that the program made, outside the data."""
        self._began = time.monotonic()

    def watch(self, loaders: dict[str, Any] | None = None) -> None:
        """Note the user's objects once the strategy is set up, and `loaders` once they are made."""
        roots = loaders or {}
        if not self._watched:
            roots = users_objects(self.trainer) | roots
            weights = dict(self.module.named_parameters())
            has_own_buffers = self.trainer.strategy.has_own_buffers and self.world.rank
            self._declared = {*weights, *(() if has_own_buffers else self.module.state_dict())}
            size = sum(weight.nbytes for weight in weights.values() if not is_lazy(weight))
            self._most_bytes = MOST_BYTES + 4 * size
        if not roots:
            return
        is_elsewhere = is_restored_elsewhere(self.trainer)
        found = reachable(roots, lambda value: id(value) in self._watched or is_elsewhere(value))
        new = [Watched(path, value, in_data, {}, set()) for path, value, in_data in found]
        self._watched |= {id(one.value): one for one in new}
        self._paths |= {one.path for one in new}
        self._roots += map(id, roots.values())
        encoder = self._encoder()
        for one in new:
            for name, part in encoder.parts_of(one.value).items():
                one.start[name] = map_tensors(self._encode(encoder, one, name, part), _note)
            one.names = set(one.start)
            if type(one.value) is dict and all(
                v is None or id(v) in self._watched for v in one.value.values()
            ):
                one.members = _members(one.value)
            if isinstance(one.value, Tensor | ndarray) and CONTENT in one.start and not one.in_data:
                self._origins[one.path] = digest_of(one.start[CONTENT])

    def mark(self, moment: str) -> None:
        """A resume repeats what follows, so it is first given the state of this moment.

        Only small values are kept for that. For the others, the latest ones stand in.
        """
        self.watch()
        if moment == "epoch" and "epoch" not in self._marks:
            found = {part: v for part, v in self._look()[0].items() if _could_be_setting(v)}
            renewed = self._fresh & found.keys() if self._is_resume else found
            self._opening = self._opening | {part: found[part] for part in renewed}
        if now := self._saved.get("now"):
            then = self._saved.pop(moment, now)
            self._apply({part: now.get(part, v) if v == LATEST else v for part, v in then.items()})
        small = {part: v if _is_small(v) else LATEST for part, v in self._look()[0].items()}
        self._marks[moment] = copy.deepcopy(small)

    def after_opening_hooks(self) -> None:
        """What they have changed counts as changed, even if training puts it back."""
        encoder = self._look()[1]
        if self._remade is None:
            self._remade = {path: token for path, (_, token) in encoder.unsaved.items()}

    def restore(self) -> None:
        """After all else has been loaded."""
        now, origins = self._saved.get("now", {}), self._saved.get("origins", {})
        lost, self._saved = self._apply(now), {}
        if "epoch" not in self._marks:  # nothing was left to train
            return
        changed = {part[0] for part in now} | {f"{path}.{name}" for path, name in now}
        others = [p for p, was in origins.items() if self._origins.get(p, was) != was]
        others = [path for path in others if path not in changed]
        if others and not (self._has_changed or console.owns_process):
            log.warning(
                "This launch has made %s with other numbers than the last did. If training depends "
                "on it, seed the script before it builds the model, or make it a buffer.",
                some(others, 10),
            )
        if lost:
            log.warning(
                "This resume could not restore %s. If training depends on it, the run is not "
                "exact from here on.",
                some(lost, 10),
            )

    def saved(self, has_gradients: bool, is_between_epochs: bool) -> list[dict[str, Any]]:
        """Of every rank. All of them must call it."""
        now, encoder = self._look(has_gradients=has_gradients)
        own: dict[str, Any] = {
            "now": now,
            "opening": self._opening,
            "origins": self._origins,
            "settings": self._settings,
            "pruned": self._pruned,
        }
        ranks = _gathered(own if is_between_epochs else own | self._marks, self.world)
        unsaved = set().union(*self.world.all_gather(self._unsaved(encoder)))
        if new := sorted(unsaved - self._named):
            self._named |= unsaved
            log.warning(
                "No checkpoint can hold %s. If training depends on it, a resume will not be exact: "
                "keep it as tensors and plain values, or save it in on_save_checkpoint.",
                some(new, 20),
            )
        return ranks

    def _look(self, has_gradients: bool = False) -> tuple[Changes, Encoder]:
        # During a validation, as when a stock ModelCheckpoint saves, every layer is in eval mode.
        ignored = {*["grad"] * (not has_gradients), *["training"] * self.trainer.validating}
        changes, encoder = Changes(), self._encoder()
        for one in self._still_reached(encoder):
            if CONTENT in one.start and one.members and one.members == _members(one.value):
                encoder.met += one.members  # a quick way past the dicts that hold a layer's parts
                continue
            is_torchs = isinstance(one.value, Tensor | nn.Module)
            if is_torchs:
                encoder.note_hooks(one.value, one.path)
            parts = encoder.parts_of(one.value)
            if parts.keys() != one.names:
                one.names |= parts.keys()
                changes |= {(one.path, name): DELETED for name in sorted(one.names - parts.keys())}
                one.start = {name: note for name, note in one.start.items() if name in parts}
            for name, part in parts.items():
                before = one.start.get(name, MISSING)
                if part is before or (is_torchs and name in ignored):
                    continue
                tensors = encoder.tensors
                stored = note = self._encode(encoder, one, name, part)
                if encoder.tensors > tensors and before is not MISSING:
                    note = map_tensors(stored, _note)
                if before is MISSING or note != before:
                    one.start.pop(name, None)
                    changes[one.path, name] = stored
        return changes, encoder

    def _still_reached(self, encoder: Encoder) -> Iterator[Watched]:
        """An object that training has dropped is let go, so that its memory is freed."""
        reached: dict[int, Watched] = {}
        encoder.met += self._roots
        for key in encoder.met:  # which grows as each object is encoded
            if key not in reached and key in self._watched:
                reached[key] = self._watched[key]
                yield reached[key]
        self._watched = reached

    def _encoder(self) -> Encoder:
        tensors = dict(named_tensors(self.module))
        self._pruned = pruned_weights(tensors)
        return Encoder(self._known(), (tensors[name] for name in tensors.keys() & self._declared))

    def _known(self) -> dict[str, Any]:
        return {one.path: one.value for one in self._watched.values()}

    def _encode(self, encoder: Encoder, one: Watched, name: str, part: Any) -> Any:
        if type(part) is float and CLOCK_NAME.search(name) and self._is_a_reading(part):
            return {KIND: "clock", CONTENT: part}
        path = one.path if name == CONTENT else f"{one.path}.{name}"
        most = MOST_DATA_BYTES if one.in_data else self._most_bytes
        return encoder.part(part, path, name == CONTENT, most, flat=one.in_data)

    def _is_a_reading(self, value: float) -> bool:
        """Of a clock. Given an old one, a time limit would count the hours between launches."""
        return abs(value - time.time()) < MONTH or self._began <= value <= time.monotonic()

    def _unsaved(self, encoder: Encoder) -> set[str]:
        names = set()
        for path, (words, token) in encoder.unsaved.items():
            is_remade = (self._remade or {}).get(path) == token
            is_loaded_late = words == encoding.A_DATA_SET and path not in self._paths
            if words == encoding.OPEN_ITERATOR or not (is_remade or is_loaded_late):
                names.add(re.sub(r"(\[#?\d+\])+$", "", path) + f" ({words})")
        return names

    def _apply(self, changes: Changes) -> list[str]:
        """Returns the paths that could not be restored."""
        for weight in self._saved.pop("pruned", ()):  # it needs the hook that applies its mask
            layer, _, name = weight.rpartition(".")
            prune.identity(self.module.get_submodule(layer), name)
        known = self._known()
        decoder, lost = Decoder(known, self.trainer.strategy.root_device), []
        for (path, name), stored in changes.items():
            if type(stored) is dict and stored[KIND] == "clock":
                if type(getattr(known.get(path), name, None)) is float:
                    continue
                stored = stored[CONTENT]
            try:
                if path not in known:
                    raise Lost(path)
                if (path, name) not in self._fresh:
                    decoder.set_part(known[path], name, stored, path)
            except Lost as error:
                lost.append(str(error))
        return lost


def _gathered(own: dict[str, Any], world: World) -> list[dict[str, Any]]:
    """A tensor that is sharded, or the same as the first rank's, is stored with that rank only."""
    if world.size == 1:
        return [own]
    mine = {where: _note(where, tensor) for where, tensor in tensors_in(own)}
    first = world.broadcast(mine)
    alike = {where for where, note in mine.items() if note == first.get(where) or note != note}
    rest = map_tensors(own, lambda where, t: torch.empty(0) if where in alike else t.cpu())
    return [own, *world.all_gather(rest | {"as_first": sorted(alike)})[1:]]


def _own_part(saved: list[dict[str, Any]], rank: int) -> dict[str, Any]:
    """A rank that the run did not have before takes the first one's."""
    if not 0 < rank < len(saved):
        return dict(saved[0]) if saved else {}
    first, alike = dict(tensors_in(saved[0])), set(saved[rank].get("as_first", ()))
    return map_tensors(saved[rank], lambda where, own: first[where] if where in alike else own)


def _members(held: dict[Any, Any]) -> list[int]:
    return [id(held), *map(id, held), *map(id, held.values())]


def _settings(trainer: Any) -> str:
    """Those that a script may change from one launch to the next."""
    plain = {k: v for k, v in trainer.lightning_module.hparams.items() if type(v) in PLAIN}
    return digest_of((trainer.max_epochs, trainer.max_steps, plain))


def _could_be_setting(stored: Any) -> bool:
    return type(stored) in PLAIN or (type(stored) is dict and stored[KIND] == "path")


def _is_small(stored: Any) -> bool:
    sizes = [t.nbytes if t.ndim < 2 else MOST_DATA_BYTES for _, t in tensors_in(stored)]
    return sum(sizes) < MOST_DATA_BYTES


def _note(_: str, tensor: Tensor) -> Any:
    """A sharded tensor gets NaN, which equals nothing: all ranks must find that it has changed."""
    return float("nan") if isinstance(tensor, DTensor) else digest_of(tensor)
