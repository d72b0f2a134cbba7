"""Starting any LightningModule from a weights file (`model.weights`)."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from onward.engine.checkpoint.renaming import without_wrappers
from onward.engine.checkpoint.state_dicts import (
    Match,
    fits,
    key_splits,
    read_entries,
    state_dict_in,
)
from onward.engine.errors import UserError


class StartingWeights(Callback):
    """For a new run only. It acts after `setup` and `configure_model`, which may make layers."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        # Read now, so that a bad file is refused before the run begins.
        self._tensors = state_dict_in(read_entries(self.path), self.path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        tensors, self._tensors = self._tensors, {}
        load_what_fits(pl_module, tensors, self.path)


def load_what_fits(module: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Load the tensors whose names and shapes fit, and say what did not."""
    wanted = module.state_dict(keep_vars=True)  # tied weights are one object in this
    theirs, ours = _prefixes(tensors, wanted)
    source = {key: _moved(without_wrappers(key), ours, theirs) for key in wanted}
    match, used = Match(), set(source.values())
    for key, name in source.items():
        match.add(key, tensors.get(name or ""), wanted[key])
    filled = {id(wanted[key]) for key in match.tensors}
    match.missing = [key for key in match.missing if id(wanted[key]) not in filled]
    match.unexpected = [name for name in tensors if name not in used]
    # A bias or a counter also fits by chance.
    is_telling = any(tensor.ndim > 1 for tensor in match.tensors.values())
    if not match.tensors or (not is_telling and (match.missing or match.misshapen)):
        raise UserError(
            f"model.weights={path} does not fit {type(module).__name__}: no layer has the same "
            f"name and shape in both. It would give {match}",
            "Give this model's weights, or the model.* settings that the file was trained with.",
        )
    match.load_into(module, f"{path} ({theirs}* as {ours}*)" if theirs != ours else path)


def _prefixes(tensors: dict[str, Tensor], wanted: Mapping[str, Any]) -> tuple[str, str]:
    """The file's prefix and the module's under which most tensors fit, such as "" and `net.`."""
    by_ending = defaultdict(list)
    for key, value in wanted.items():
        for ours, ending in key_splits(without_wrappers(key)):
            by_ending[ending].append((ours, value))
    votes = Counter({("", ""): 0})  # the first wins a tie
    for name, tensor in tensors.items():
        for theirs, ending in key_splits(name):
            for ours, value in by_ending[ending]:
                # With both renamed, a bare `weight` would pair any two layers of one shape.
                if ("." in ending or not (theirs and ours)) and fits(tensor, value):
                    votes[theirs, ours] += 1
    return max(votes, key=votes.__getitem__)


def _moved(key: str, old: str, new: str) -> str | None:
    return new + key.removeprefix(old) if key.startswith(old) else None
