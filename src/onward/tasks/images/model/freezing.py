"""The fine-tuning strategies. Each only says from which epoch on a layer trains."""

import logging
import math
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from lightning import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from onward.engine.errors import UserError, require_choice, suggest
from onward.engine.run import note_event
from onward.engine.text import table
from onward.engine.torch_internals import NormLayer
from onward.tasks.images.config import STRATEGIES
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import Network

log = logging.getLogger(__name__)
HEAD = "head"


def first_epochs(
    strategy: str, layers: list[str], blocks: int | list[str], probe_epochs: int, every: int
) -> dict[str, int]:
    """The epoch in which each layer starts to train. One that never does is left out."""
    match strategy:
        case "probe":
            return {}
        case "partial":
            return dict.fromkeys(_selected(layers, blocks), 0)
        case "gradual":
            if not isinstance(blocks, int):
                raise UserError(
                    "finetune=gradual takes a number of blocks, not names.",
                    "Set finetune.blocks to how many to unfreeze at a time.",
                )
            from_last = enumerate(reversed(layers))
            return {name: probe_epochs + place // blocks * every for place, name in from_last}
        case "probe_then_full":
            return dict.fromkeys(layers, probe_epochs)
    return dict.fromkeys(layers, 0)  # under LoRA, a layer's adapters are all that it can train


def _selected(layers: list[str], blocks: int | list[str]) -> list[str]:
    if isinstance(blocks, int):
        if blocks > len(layers) - 1:
            raise UserError(
                f"finetune.blocks={blocks}, but this backbone has {len(layers) - 1} blocks.",
                "Choose fewer, or finetune=full.",
            )
        return layers[-blocks:]
    selected = []
    for wanted in blocks:
        found = [name for name in layers if f"{name}.".startswith(f"{wanted}.")]
        if not found:
            raise UserError(
                f"finetune.blocks: there is no block {wanted}.", suggest(wanted, layers)
            )
        selected += found
    return selected


@dataclass(frozen=True)
class Caching:
    """How the output of the frozen layers is cached: the `finetune` keys of the same names."""

    views: int = 1
    cache_gb: float = 10
    cache_batch_size: int = 16
    cache_precision: str = "32-true"


@dataclass
class FreezeSchedule:
    """What trains when, and at what share of the learning rate.

    It holds names and finds the tensors when asked, because FSDP replaces them.
    """

    starts: dict[str, int]
    backbone_lr: float = 1.0
    layer_decay: float = 1.0
    freeze_batchnorm: bool = False
    fixed: set[str] = field(default_factory=set)
    """Backbone parameters that stay frozen in any layer, such as those that LoRA adapts."""
    caching: Caching | None = None

    @classmethod
    def of(
        cls, network: Network, strategy: str = "full", blocks: int = 2, **fields: Any
    ) -> "FreezeSchedule":
        """One of the strategies, without a config. It freezes `network` for the first epoch."""
        require_choice("strategy", strategy, [name for name in STRATEGIES if name != "lora"])
        layers = [layer.name for layer in divide(network.backbone)]
        return cls(first_epochs(strategy, layers, blocks, 1, 1), **fields).begin(network)

    def begin(self, network: Network) -> "FreezeSchedule":
        self.fixed = network.never_trained
        self.apply(network, 0)
        return self

    def first_training(self, network: Network) -> str | None:
        """The earliest layer that trains in the first epoch."""
        training = self.layers_training(0)
        return next((la.name for la in divide(network.backbone) if la.name in training), None)

    def changes(self) -> list[int]:
        """The epochs that begin with an unfreeze."""
        return sorted(set(self.starts.values()) - {0})

    def layers_training(self, epoch: float) -> set[str]:
        return {name for name, start in self.starts.items() if start <= epoch}

    def apply(self, network: Network, epoch: float, only_late: bool = False) -> None:
        """Freeze what does not train in `epoch`: its weights, its statistics and its dropout.

        `only_late` changes only the layers that are unfrozen later. The user may have set others.
        """
        training = self.layers_training(epoch)
        able = self._able_to_train(network)
        held: list[nn.Module] = []
        for layer in divide(network.backbone):
            is_ours = not only_late or self.starts.get(layer.name)
            for parameter in layer.parameters() if is_ours else ():
                parameter.requires_grad_(layer.name in training and parameter in able)
            frozen = layer.name not in training
            held += [m for m in layer.modules if frozen or self._is_fixed(m) or _is_frozen_norm(m)]
        network.hold_in_eval(held)

    def parameters(self, model: Any) -> dict[str, list[nn.Parameter]]:
        """By layer, from the stem to the head, every parameter that will ever train.

        All that `model` has outside the backbone counts as its head.
        """
        network = getattr(model, "network", model)
        able, backbone = self._able_to_train(network), set(network.backbone.parameters())
        return {
            layer.name: [
                p
                for p in layer.parameters()
                if p.requires_grad or (p in able and layer.name in self.starts)
            ]
            for layer in divide(network.backbone)
        } | {HEAD: [p for p in model.parameters() if p.requires_grad and p not in backbone]}

    def shares(self, network: Network) -> dict[str, float]:
        """Each layer's share of the learning rate."""
        from_last = enumerate(reversed(divide(network.backbone)))
        shares = {layer.name: self.backbone_lr * self.layer_decay**n for n, layer in from_last}
        return shares | {HEAD: 1.0}

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The head's come first. Norms, biases and tokens get no weight decay."""
        shares = self.shares(getattr(model, "network", model))  # type: ignore[arg-type]
        decayed = {p for n, p in model.named_parameters() if _takes_decay(n, p)}
        groups: dict[tuple[float, bool], dict[str, Any]] = {}
        for name, parameters in reversed(self.parameters(model).items()):
            for parameter in parameters:
                decays = parameter in decayed
                group = groups.setdefault((shares[name], decays), {"params": []})
                group |= {"share": shares[name]} | ({} if decays else {"weight_decay": 0.0})
                group["params"].append(parameter)
        return list(groups.values())

    @staticmethod
    def scale_rates(optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            group["lr"] *= group.pop("share")

    def _able_to_train(self, network: Network) -> set[nn.Parameter]:
        backbone = network.backbone
        norms = {p for m in backbone.modules() if self._is_fixed(m) for p in m.parameters()}
        return {p for name, p in backbone.named_parameters() if name not in self.fixed} - norms

    def _is_fixed(self, module: nn.Module) -> bool:
        return self.freeze_batchnorm and isinstance(module, NormLayer)


def _is_frozen_norm(module: nn.Module) -> bool:
    return isinstance(module, NormLayer) and module.affine and not module.weight.requires_grad


def _takes_decay(name: str, parameter: nn.Parameter) -> bool:
    return name.endswith("weight") and sum(side > 1 for side in parameter.shape) > 1


class Freezing(Callback):
    """Unfreezes the layers of the module's `network` in the epochs that `plan` gives them."""

    derives_freezing = True  # so after a change of settings, the checkpoint's flags do not count

    def __init__(self, plan: FreezeSchedule) -> None:
        self.plan = plan

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # DDP averages only the gradients of what is trainable at the moment it wraps the model.
        if stage == "fit":
            self.plan.apply(pl_module.network, math.inf, only_late=True)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.plan.apply(pl_module.network, trainer.current_epoch, only_late=True)
        self.shown = trainer.current_epoch
        self._show(trainer, pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        epoch = trainer.current_epoch
        if batch_idx > 0 or epoch not in self.plan.changes():
            return
        self.plan.apply(pl_module.network, epoch, only_late=True)
        new = [name for name, start in self.plan.starts.items() if start == epoch]
        order = [layer.name for layer in divide(pl_module.network.backbone)]
        note_event(trainer, "unfreeze", f"Unfroze {_span(sorted(new, key=order.index))}")
        if epoch != self.shown:
            self._show(trainer, pl_module)

    def _show(self, trainer: Trainer, module: Any) -> None:
        rate = trainer.optimizers[0].defaults["lr"]
        rows = group_rows(self.plan, module, trainer.current_epoch, rate)
        headers = ["layers", "trainable", "frozen", "peak rate"]
        log.info("Training from step %d:\n%s", trainer.global_step, table(headers, rows))


def group_rows(plan: FreezeSchedule, model: Any, epoch: int, rate: float) -> list[list[str]]:
    """One row for each run of neighbouring layers that train, or that do not."""
    network = getattr(model, "network", model)
    tensors = {layer.name: layer.parameters() for layer in divide(network.backbone)}
    names = [name for name in tensors if tensors[name]]
    runs = [list(run) for _, run in groupby(names, plan.layers_training(epoch).__contains__)]
    tensors[HEAD] = plan.parameters(model)[HEAD]
    shares = plan.shares(network)
    rows = []
    for run in [*runs, [HEAD]]:
        trainable = sum(p.numel() for name in run for p in tensors[name] if p.requires_grad)
        frozen = sum(p.numel() for name in run for p in tensors[name]) - trainable
        rates = _span([f"{rate * shares[name]:.2g}" for name in run]) if trainable else "-"
        rows.append([_span(run), f"{trainable:,}", f"{frozen:,}", rates])
    return rows


def _span(items: list[str]) -> str:
    return items[0] if items[0] == items[-1] else f"{items[0]} to {items[-1]}"
