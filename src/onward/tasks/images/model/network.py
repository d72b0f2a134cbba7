"""A backbone from any library with a new linear head."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import OWN, library
from onward.tasks.images.model.layers import find_blocks
from onward.tasks.images.model.lora import add_adapters, merge_adapters


class Prefix(Protocol):
    def finish(self, network: "Network", rows: Tensor) -> Tensor:
        """The features for rows that the frozen layers computed earlier."""


class Network(nn.Module):
    """Normalised pictures in, logits out.

    `architecture` holds the plain values that rebuild it: `library`, `name`, `config`,
    `image_size`, `taps` and `lora`. With taps, the head also reads the mean output of that many
    earlier blocks, which suit unusual pictures better than the last one does.
    """

    def __init__(
        self,
        architecture: dict[str, Any],
        class_count: int,
        pretrained: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.architecture: dict[str, Any] = architecture | {"lora": None}
        source = library(architecture["library"])
        name, size = architecture["name"], architecture["image_size"]
        self.backbone = source.build(name, architecture["config"], size, pretrained)
        if architecture["library"] != OWN:  # a user's `.view` would fail on channels-last
            self.backbone.to(memory_format=torch.channels_last)
        self.dropout = dropout
        self.prefix: Prefix | None = None
        self.tapped: dict[str, Tensor] = {}
        self.taps = self._tap(architecture.get("taps", 0))
        self._extract = source.features
        self._held: list[nn.Module] = []
        self.widths = self.widths_at(size, "Set data.image_size to the model's own, often 224.")
        self.head = nn.Linear(sum(self.widths), class_count)
        nn.init.normal_(self.head.weight, std=0.03 / self.head.in_features**0.5)
        nn.init.zeros_(self.head.bias)
        if architecture.get("lora"):
            self.add_lora(**architecture["lora"])
        self.train()

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.features(inputs)
        if self.dropout and self.training:
            features = nn.functional.dropout(features, self.dropout)
        device = features.device.type
        if not torch.is_autocast_enabled(device):
            return self.head(features)
        # A fitted head's large terms cancel each other, which half precision cannot follow.
        with torch.autocast(device, enabled=False):
            return self.head(features.float())

    def features(self, inputs: Tensor) -> Tensor:
        """What the head reads, from pictures or from rows that the frozen prefix made of them."""
        if self.prefix is not None and inputs.ndim == 2:
            return self.prefix.finish(self, inputs)
        return torch.cat(self.feature_parts(inputs), dim=1)

    def feature_parts(self, pictures: Tensor) -> list[Tensor]:
        """Each tap's vector, then the backbone's own."""
        last = self._extract(self.backbone, pictures)
        return [*(self.tapped.pop(name) for name in self.taps), last]

    def blocks(self) -> dict[str, nn.Module]:
        """The backbone's repeated parts: the units of freezing, recomputing and sharding."""
        return find_blocks(self.backbone)

    def add_lora(self, rank: int, alpha: float) -> None:
        add_adapters(self.backbone, rank, alpha)
        self.architecture["lora"] = {"rank": rank, "alpha": alpha}

    def hold_in_eval(self, modules: Iterable[nn.Module]) -> None:
        """Keep these modules, and no others, in eval mode whoever calls `train()`."""
        self._held = list(modules)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._held:
            module.training = False
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        training = self.training
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            self.train(training)

    def widths_at(self, size: int, fix: str) -> list[int]:
        """The widths of `feature_parts`, from a trial that shows whether `size` works at all."""
        try:
            with self.evaluating():
                parts = self.feature_parts(torch.zeros(1, 3, size, size))
        except (RuntimeError, ValueError, AssertionError, TypeError) as error:
            name = self.architecture["name"]
            raise UserError(
                f"{name} cannot take pictures of {size} pixels: {error}", fix
            ) from error
        return [part.shape[1] for part in parts]

    def _tap(self, count: int) -> list[str]:
        blocks = self.blocks()
        names = list(blocks)
        places = {len(names) * (tap + 1) // (count + 1) for tap in range(count)} - {0}
        taps = [names[place - 1] for place in sorted(places)]
        for name in taps:
            blocks[name].register_forward_hook(partial(self._keep_mean, name))
        return taps

    def _keep_mean(self, name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.ndim == 4 and hidden.shape[2] == hidden.shape[3]:
            hidden = hidden.permute(0, 2, 3, 1)  # pictures are square, so channels came first
        self.tapped[name] = hidden.flatten(1, -2).float().mean(1) if hidden.ndim > 2 else hidden


def network_state(architecture: dict[str, Any], state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The network's part of a checkpoint's weights, with LoRA merged."""
    prefix = "network."
    state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    return merge_adapters(state, **architecture["lora"]) if architecture.get("lora") else state


def restore_network(description: dict[str, Any], state_dict: dict[str, Tensor]) -> Network:
    """Rebuild a checkpoint's network for inference, with no download and with LoRA merged."""
    architecture = description["architecture"]
    network = Network(architecture | {"lora": None}, len(description["classes"]))
    try:
        network.load_state_dict(network_state(architecture, state_dict))
    except RuntimeError as error:
        raise UserError(
            f"The stored weights do not fit {architecture['name']}: {str(error)[:600]}",
            "Use another checkpoint, or the library versions that `onward inspect` lists for it.",
        ) from error
    return network.eval().requires_grad_(False)
