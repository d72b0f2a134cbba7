"""Starting any LightningModule from a weights file (`model.weights`)."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from onward.engine.checkpoint.state_dicts import (
    describe_fit,
    read_entries,
    state_dict_in,
    without_wrappers,
)
from onward.engine.errors import UserError
from onward.engine.hardware.sharding import placed_like
from onward.engine.text import some

log = logging.getLogger(__name__)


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
    offered = {key: tensors[name] for key, name in source.items() if name in tensors}
    fitting = {key: tensor for key, tensor in offered.items() if _fits(tensor, wanted[key])}
    filled, used = {id(wanted[key]) for key in fitting}, set(source.values())
    missing = [key for key in wanted if key not in offered and id(wanted[key]) not in filled]
    unexpected = [name for name in tensors if name not in used]
    misshapen = [
        f"{key} {tuple(tensor.shape)}, not {tuple(getattr(wanted[key], 'shape', ()))}"
        for key, tensor in offered.items()
        if key not in fitting
    ]
    account = describe_fit(len(fitting), missing, unexpected, misshapen)
    # A bias or a counter also fits by chance.
    is_telling = any(tensor.ndim > 1 for tensor in fitting.values())
    if not fitting or (not is_telling and (missing or misshapen)):
        raise UserError(
            f"model.weights={path} does not fit {type(module).__name__}: no layer has the same "
            f"name and shape in both. It would give {account}",
            "Give this model's weights, or the model.* settings that the file was trained with.",
        )
    learned = (key for key in fitting if isinstance(wanted[key], nn.Parameter))
    if broken := [key for key in learned if not fitting[key].isfinite().all()]:
        raise UserError(
            f"{path} holds weights that are not finite: {some(broken)}.",
            "Use a file saved before that training diverged.",
        )
    module.load_state_dict({k: placed_like(wanted[k], t) for k, t in fitting.items()}, strict=False)
    level = logging.WARNING if missing or unexpected or misshapen else logging.INFO
    moved = f" ({theirs}* as {ours}*)" if theirs != ours else ""
    log.log(level, "Weights from %s%s: %s", path, moved, account)


def _prefixes(tensors: dict[str, Tensor], wanted: Mapping[str, Any]) -> tuple[str, str]:
    """The file's prefix and the module's under which most tensors fit, such as "" and `net.`."""
    by_ending = defaultdict(list)
    for key, value in wanted.items():
        for ours, ending in _splits(without_wrappers(key)):
            by_ending[ending].append((ours, value))
    votes = Counter({("", ""): 0})  # the first wins a tie
    for name, tensor in tensors.items():
        for theirs, ending in _splits(name):
            for ours, value in by_ending[ending]:
                # With both renamed, a bare `weight` would pair any two layers of one shape.
                if ("." in ending or not (theirs and ours)) and _fits(tensor, value):
                    votes[theirs, ours] += 1
    return max(votes, key=votes.__getitem__)


def _splits(key: str) -> Iterator[tuple[str, str]]:
    for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
        yield key[:start], key[start:]


def _moved(key: str, old: str, new: str) -> str | None:
    return new + key.removeprefix(old) if key.startswith(old) else None


def _fits(tensor: Tensor, value: Any) -> bool:
    return isinstance(value, Tensor) and (is_lazy(value) or value.shape == tensor.shape)
