"""Moving from a hand-written loop (`model.carry_over`): its optimizer, scaler and epoch too."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from onward.engine.checkpoint.renaming import without_wrappers
from onward.engine.hardware.sharding import placed_like
from onward.engine.resume.lightning_internals import start_at
from onward.engine.resume.optimizer_state import laid_out_like, parameters_in
from onward.engine.text import some
from onward.engine.torch_internals import GROWTH_TRACKER
from onward.tasks.images.model.weights import WeightsFile, match_weights, read_weights

log = logging.getLogger(__name__)

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class CarryOver(Callback):
    """Takes what fits from the weights file at the start of a fresh run, and names the rest."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        file = read_weights(self.path)
        network: Any = pl_module.network
        classes = trainer.datamodule.classes  # type: ignore[attr-defined]
        sources = match_weights(network, file, classes).sources
        ours = dict(network.named_parameters())
        outcomes = {
            "optimizer": _carry_moments(trainer.optimizers[0], file, sources, ours),
            "scaler": _carry_scaler(trainer, file.entries),
            "epoch": _carry_epoch(trainer, file.entries),
        }
        lines = "".join(f"\n  {part}: {outcome}" for part, outcome in outcomes.items())
        log.info("Carrying over from %s:%s", self.path, lines)


def _carry_moments(
    optimizer: Optimizer, file: WeightsFile, sources: dict[str, str], ours: dict[str, Tensor]
) -> str:
    saved = next(_dictionaries_with({"state", "param_groups"}, file.entries), None)
    if saved is None:
        return "not carried, the file has none"
    needed = _moment_names(optimizer)
    held = {name for state in saved["state"].values() for name in state}
    if not needed or not needed <= held:
        return (
            f"not carried, the file's holds {', '.join(sorted(held)) or 'no moments'}, which does "
            f"not fit {type(optimizer).__name__} (optimizer= chooses another)"
        )
    statistics = {key for key, name in sources.items() if name not in ours}
    keys = [k for k in file.tensors if k not in statistics and not k.endswith(_STATISTICS)]
    moments = {
        ours[sources[key]]: state
        for key, state in _states_by_key(saved, _names(saved, file), keys, file.tensors).items()
        if sources.get(key) in ours and needed <= state.keys()
    }
    fitted = optimizer.state_dict()
    trained = parameters_in(optimizer)
    for index, parameter in enumerate(trained):
        if state := moments.get(parameter):
            fitted["state"][index] = {name: _laid_out(state[name], parameter) for name in needed}
    optimizer.load_state_dict(fitted)
    names = {parameter: name for name, parameter in ours.items()}
    fresh = [names[parameter] for parameter in trained if parameter not in moments]
    outcome = f"moments carried for {len(trained) - len(fresh)} of {len(trained)} tensors"
    return f"{outcome}; none fit {some(fresh, 6)}" if fresh else outcome


def _moment_names(optimizer: Optimizer) -> set[str]:
    if isinstance(optimizer, Adam | AdamW):
        extra = {"max_exp_avg_sq"} if optimizer.defaults["amsgrad"] else set()
        return {"step", "exp_avg", "exp_avg_sq"} | extra
    if isinstance(optimizer, SGD) and optimizer.defaults["momentum"]:
        return {"momentum_buffer"}
    return set()


def _names(saved: dict[str, Any], file: WeightsFile) -> list[str]:
    """The keys of the optimizer's parameters, in the few files that record them."""
    if "onward" in file.entries:
        names = file.entries["onward"]["optimizers"][0]["parameters"]
        return [name.removeprefix("network.") for name in names]
    groups = saved["param_groups"]
    return [without_wrappers(name) for group in groups for name in group.get("param_names", [])]


def _states_by_key(
    saved: dict[str, Any], names: list[str], keys: list[str], tensors: dict[str, Tensor]
) -> dict[str, dict[str, Any]]:
    """An optimizer numbers its parameters. Find their keys where that can be told for sure."""
    groups = saved["param_groups"]
    states = [saved["state"].get(index, {}) for group in groups for index in group["params"]]
    shapes = [_shape(state) for state in states]
    # Unnamed, they are usually all of the model, or its last layers, in order.
    order = names or keys[-len(states) :]
    if len(order) == len(states) and all(
        key in tensors and shape in (None, tensors[key].shape)
        for key, shape in zip(order, shapes, strict=True)
    ):
        return dict(zip(order, states, strict=True))
    # Regrouped, say by weight decay: a group that has every tensor of a shape keeps their order.
    keys_of = defaultdict(list)
    for key in keys:
        keys_of[tensors[key].shape].append(key)
    found: dict[str, dict[str, Any]] = {}
    for group in groups:
        states_of = defaultdict(list)
        for index in group["params"]:
            state = saved["state"].get(index, {})
            states_of[_shape(state)].append(state)
        for shape, alike in states_of.items():
            if len(alike) == len(keys_of[shape]):
                found |= zip(keys_of[shape], alike, strict=True)
    return found


def _shape(state: dict[str, Any]) -> Any:
    return next((v.shape for v in state.values() if isinstance(v, Tensor) and v.ndim), None)


def _laid_out(value: Any, parameter: Tensor) -> Any:
    return (placed_like if isinstance(parameter, DTensor) else laid_out_like)(parameter, value)


def _carry_scaler(trainer: Trainer, entries: dict[str, Any]) -> str:
    saved = next(_dictionaries_with({"scale", GROWTH_TRACKER}, entries), None)
    if saved is None:
        return "not carried, the file has no GradScaler state"
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None:
        return f"not carried, precision {trainer.precision} uses none"
    progress = {name: saved[name] for name in ("scale", GROWTH_TRACKER)}
    scaler.load_state_dict(scaler.state_dict() | progress)
    return f"carried, at scale {saved['scale']:g}"


def _carry_epoch(trainer: Trainer, entries: dict[str, Any]) -> str:
    """`epoch` is read as Lightning and timm write it: the last one finished, counted from 0."""
    if "onward" in entries:
        done = entries["onward"]["position"]["epoch"]
    elif isinstance(entries.get("epoch"), int):
        done = entries["epoch"] + 1
    else:
        return "not carried, the file has no whole number under `epoch`"
    if trainer.max_epochs is not None and 0 <= trainer.max_epochs <= done:
        return (
            f"not carried, the file has {done} done, which leaves nothing of "
            f"trainer.max_epochs={trainer.max_epochs}"
        )
    start_at(trainer, done)
    for config in trainer.lr_scheduler_configs:
        config.scheduler.load_state_dict({"last_epoch": trainer.global_step})
    return f"carried, {done} are done"


def _dictionaries_with(keys: set[str], value: Any) -> Iterator[dict[str, Any]]:
    """Entries are known by what they hold, because every loop has its own names for them."""
    if isinstance(value, dict) and keys <= value.keys():
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _dictionaries_with(keys, inner)
