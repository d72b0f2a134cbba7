"""A backbone from any library with a new linear head, and cutting it after its frozen layers."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from onward.engine.checkpoint.renaming import Renaming
from onward.engine.checkpoint.snapshot import map_tensors
from onward.engine.errors import UserError
from onward.engine.torch_internals import forward_hooks
from onward.tasks.images.model.backbones import OWN, SIZE_ERRORS, HubLibrary, library
from onward.tasks.images.model.cpu_kernels import use_onednn
from onward.tasks.images.model.layers import (
    add_adapters,
    find_blocks,
    merge_adapters,
    with_channels_last,
)
from onward.tasks.images.preprocessing import Size, memory_format, size_in_words
from onward.tasks.images.standalone import sides

PROJECTION = "teacher_projection"
"""The layer that a student has beside its network, only to be trained."""
OTHERS = "module."
"""In an export's tensors, the prefix of those that are not the network's."""


class Network(nn.Module):
    """Normalised images in, logits out.

    `architecture` holds the plain values that rebuild it: `library`, `name`, `config`,
    `image_size`, `taps` and `lora`; also `revision`, `bgr`, `tap_spread`, `flip_average` and a
    regression's `scale` where they apply. With taps, the head also reads the mean output of that
    many earlier blocks, which suit unusual images better than the last one does. `tap_spread`
    adds the last block to those, and each one's deviation over the image.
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
        build = source.build
        if isinstance(source, HubLibrary):
            build = partial(source.build, revision=architecture.get("revision"))
        self.backbone = build(name, architecture["config"], size, pretrained)
        if architecture["library"] != OWN:  # a user's `.view` would fail on channels-last
            self.backbone.to(memory_format=memory_format())
            use_onednn(self.backbone)
        self.dropout = dropout
        self.tapped: dict[str, Tensor] = {}
        self.taps = self._tap(architecture.get("taps", 0))
        self._extract = source.features
        self._held: list[nn.Module] = []
        self.widths = self.widths_at(size, "Set data.image_size to the model's own, often 224.")
        self.num_features = sum(self.widths)
        self.head = nn.Linear(self.num_features, class_count)
        nn.init.normal_(self.head.weight, std=0.03 / self.head.in_features**0.5)
        nn.init.zeros_(self.head.bias)
        self._note_as_built()
        if architecture.get("lora"):
            self.add_lora(**architecture["lora"])
        self.train()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return 3, *sides(self.architecture["image_size"])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.features(inputs))

    def logits(self, features: Tensor) -> Tensor:
        if self.dropout and self.training:
            features = nn.functional.dropout(features, self.dropout)
        device = features.device.type
        if not torch.is_autocast_enabled(device):
            return self._outputs(features)
        # A fitted head's large terms cancel each other, which half precision cannot follow.
        with torch.autocast(device, enabled=False):
            return self._outputs(features.float())

    def with_features(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """For inference: the logits, and what the head made them from."""
        features = self.features(inputs)
        return self._outputs(features), features

    def features(self, inputs: Tensor) -> Tensor:
        """What the head reads: (images, `num_features`)."""
        if isinstance(inputs, CachedImages):
            # A hook that the user has put on a frozen layer needs that layer to run.
            if (
                inputs.network is self
                and inputs.is_unchanged()
                and self._hooks() == self._own_hooks
            ):
                inputs.was_used = True
                return inputs.prefix.finish(self, inputs.rows)
            inputs = inputs.images
        if self.architecture.get("flip_average") and not self.training:
            both = torch.cat(self.feature_parts(torch.cat([inputs, inputs.flip(3)])), dim=1)
            return both.reshape(2, -1, both.shape[1]).mean(0)
        return torch.cat(self.feature_parts(inputs), dim=1)

    def feature_parts(self, images: Tensor) -> list[Tensor]:
        """Each tap's vector, then the backbone's own."""
        if self.architecture.get("bgr"):
            images = images.flip(1)
        last = self._extract(self.backbone, images)
        taps = [_by_image(self.tapped.pop(name), last.shape[0]) for name in self.taps]
        return [*(tap.to(images.dtype) for tap in taps), last]  # they are pooled in float32

    def as_input(self, images: Tensor) -> Tensor:
        """On the device of the weights, and of their type."""
        weight = next(self.parameters(), images)
        return images.to(weight.device, weight.dtype)

    def blocks(self) -> dict[str, nn.Module]:
        """The backbone's repeated parts: the units of freezing, recomputing and sharding."""
        return find_blocks(self.backbone)

    def add_lora(self, rank: int, alpha: float) -> None:
        add_adapters(self.backbone, rank, alpha)
        self.architecture["lora"] = {"rank": rank, "alpha": alpha}
        self._note_as_built()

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

    def widths_at(self, size: Size, fix: str) -> list[int]:
        """The widths of `feature_parts`, from a trial that shows whether `size` works at all."""
        try:
            with self.evaluating():
                parts = self.feature_parts(self.as_input(torch.zeros(1, 3, *sides(size))))
        except SIZE_ERRORS as error:
            name = self.architecture["name"]
            raise UserError(
                f"{name} cannot take images of {size_in_words(size)}: {error}", fix
            ) from error
        return [part.shape[1] for part in parts]

    def _note_as_built(self) -> None:
        self.never_trained = {n for n, p in self.backbone.named_parameters() if not p.requires_grad}
        self._own_hooks = self._hooks()

    def _hooks(self) -> int:
        return sum(map(forward_hooks, self.backbone.modules()))

    def _outputs(self, features: Tensor) -> Tensor:
        if scale := self.architecture.get("scale"):  # so the head's weights are small in any unit
            return scale[0] + scale[1] * self.head(features)
        return self.head(features)

    def _tap(self, count: int) -> list[str]:
        blocks = self.blocks()
        names = list(blocks)
        places = {len(names) * (tap + 1) // (count + 1) for tap in range(count)} - {0}
        if places and self.architecture.get("tap_spread"):
            places.add(len(names))
        taps = [names[place - 1] for place in sorted(places)]
        for name in taps:
            blocks[name].register_forward_hook(partial(self._pool, name))
        return taps

    def _pool(self, name: str, block: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        hidden = with_channels_last(hidden, *self.input_shape[1:])
        if hidden.ndim == 2:
            self.tapped[name] = hidden
            return
        patches = hidden.flatten(1, -2).to(torch.promote_types(hidden.dtype, torch.float32))
        pooled = patches.mean(1)
        if self.architecture.get("tap_spread"):
            variance = (patches - pooled[:, None]).square().mean(1)
            pooled = torch.cat([pooled, (variance + 1e-6).sqrt()], dim=1)  # a finite slope at 0
        self.tapped[name] = pooled


def _by_image(tap: Tensor, count: int) -> Tensor:
    """A block may see each image as several neighbouring rows of its batch, as in MobileViT."""
    return tap if tap.shape[0] == count else tap.reshape(count, -1, tap.shape[1]).mean(1)


def network_state(architecture: dict[str, Any], state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The network's part of a checkpoint's weights, with LoRA merged."""
    prefix = "network."
    state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    return merge_adapters(state, **architecture["lora"]) if architecture.get("lora") else state


def restore_network(description: dict[str, Any], state_dict: dict[str, Tensor]) -> Network:
    """Rebuild a checkpoint's network for inference, with no download and with LoRA merged."""
    architecture = description["architecture"]
    network = Network(architecture | {"lora": None}, len(description["classes"]))
    load_stored(network, network_state(architecture, state_dict), architecture["name"])
    return network.eval().requires_grad_(False)


def load_stored(module: nn.Module, state: dict[str, Tensor], name: str) -> None:
    try:
        module.load_state_dict(Renaming.between(state, module).weights(state))
    except RuntimeError as error:
        raise UserError(
            f"The stored weights do not fit {name}: {str(error)[:600]}",
            "Use the model's code that wrote them, and the library versions that `onward inspect` "
            "lists.",
        ) from error


@dataclass(frozen=True)
class FrozenPrefix:
    """`start` runs the layers before the cut, giving one flat row an image. `finish` the rest.

    Both work through hooks, so they need no knowledge of the backbone's `forward`.
    """

    width: int
    block: str | None = None
    """The first block that trains. With none, the cut is just before the head."""
    shape: tuple[int, ...] = ()
    channels_last: bool = False
    taps: tuple[str, ...] = ()

    def start(self, network: Network, images: Tensor) -> Tensor:
        if self.block is None:
            return network.features(images)
        hidden, tapped = _run_until(network, self.block, images)
        return torch.cat([*tapped.values(), hidden.flatten(1)], dim=1)

    def finish(self, network: Network, rows: Tensor) -> Tensor:
        """Send one blank image up to the cut, and there exchange it for the whole batch."""
        if self.block is None:
            return rows
        widths = network.widths[: len(self.taps)]
        *tapped, flat = rows.split([*widths, self.width - sum(widths)], dim=1)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        hidden = flat.unflatten(1, self.shape).clone(memory_format=layout)

        def exchange(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            network.tapped.update(zip(self.taps, tapped, strict=True))
            return (hidden, *args[1:])

        with network.backbone.get_submodule(self.block).register_forward_pre_hook(exchange):
            return network.features(rows.new_zeros(1, *network.input_shape))


class CachedImages(Tensor):
    """A batch of images for which the frozen prefix has been run already.

    `network` starts from its `rows`. For any other code it is the images themselves, which are
    loaded when first used. So a step gives the same result as it would without the cache.
    """

    ABOUT_THE_SHAPE = frozenset(
        ("shape", "size", "ndim", "dim", "__len__", "numel", "dtype", "is_floating_point", "device")
    )
    network: Network
    prefix: FrozenPrefix
    rows: Tensor
    load: Callable[[], Tensor]
    was_used = False

    @classmethod
    def of(
        cls, network: Network, prefix: FrozenPrefix, rows: Tensor, load: Callable[[], Tensor]
    ) -> "CachedImages":
        batch = rows.new_full((), math.nan).expand(len(rows), *network.input_shape).as_subclass(cls)
        batch.network, batch.prefix, batch.rows, batch.load = network, prefix, rows, load
        return batch

    @cached_property
    def images(self) -> Tensor:
        self._as_loaded = self.load()
        return self._as_loaded.clone()

    def is_unchanged(self) -> bool:
        if "images" not in vars(self):
            return True
        return not self.images.requires_grad and self.images.equal(self._as_loaded)

    def for_replay(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A CUDA graph reads the rows alone, so it cannot record code that needs the images."""

        def refuse() -> Tensor:
            raise RuntimeError("forward reads the images, whose features are cached")

        if not self.is_unchanged():
            return self.images, lambda images: images
        self.was_used = True
        return self.rows, partial(self.of, self.network, self.prefix, load=refuse)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name in cls.ABOUT_THE_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        real = map_tensors((args, kwargs or {}), lambda _, t: t.images if type(t) is cls else t)
        result = func(*real[0], **real[1])
        # An operation that gives its input back, such as `.float()`, keeps the cache usable.
        return args[0] if args and result is real[0][0] else result


def cut_before(network: Network, block: str | None) -> FrozenPrefix | None:
    """The prefix before `block`, or None if the two halves do not compute what the whole does.

    That happens if a skip connection bypasses the block, or an earlier layer trains.
    """
    if block is None:
        trains = any(parameter.requires_grad for parameter in network.backbone.parameters())
        return None if trains else FrozenPrefix(network.num_features)
    if network.architecture.get("flip_average"):
        return None
    noise = torch.randn(2, *network.input_shape, generator=torch.Generator().manual_seed(0))
    images, training = network.as_input(noise), network.training
    try:
        hidden, tapped = _run_until(network.eval(), block, images)
        width = hidden[0].numel() + sum(tap.shape[1] for tap in tapped.values())
        channels_last = hidden.is_contiguous(memory_format=torch.channels_last)
        prefix = FrozenPrefix(width, block, tuple(hidden.shape[1:]), channels_last, tuple(tapped))
        rows = prefix.start(network, images)
        whole, halves = network.features(images), prefix.finish(network, rows)
        same = whole.shape == halves.shape and (whole - halves).norm() <= 1e-4 * whole.norm()
        return prefix if same and not rows.requires_grad else None
    except (*SIZE_ERRORS, LookupError, AttributeError):
        return None  # such a block takes something else than one batch-first tensor
    finally:
        network.tapped.clear()
        network.train(training)


class _AtCut(Exception):
    """Ends the forward pass at the cut."""


def _run_until(network: Network, block: str, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The input of `block`, and the taps before it."""
    inputs: list[Tensor] = []

    def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
        inputs.append(args[0])
        raise _AtCut

    with network.backbone.get_submodule(block).register_forward_pre_hook(stop), suppress(_AtCut):
        network.features(images)
    reached = [tap for tap in network.taps if tap in network.tapped]
    return inputs[0], {tap: _by_image(network.tapped.pop(tap), len(images)) for tap in reached}
