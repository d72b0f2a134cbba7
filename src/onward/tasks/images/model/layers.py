"""Dividing any backbone into layers, from its structure alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

STEM = "stem"
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
FEWEST_BLOCKS = 8  # fewer repeated parts than this are stages, with the real blocks inside

Named = tuple[str, nn.Module]


@dataclass
class Layer:
    """A block with whatever follows it up to the next block; or the stem, which precedes them."""

    name: str
    modules: list[nn.Module] = field(default_factory=list)

    def parameters(self) -> list[nn.Parameter]:
        return [p for module in self.modules for p in module.parameters(recurse=False)]


def find_blocks(backbone: nn.Module) -> dict[str, nn.Module]:
    """The repeated parts by name, first to last: residual blocks, transformer layers..."""
    blocks = list(_repeated("", backbone))
    if len(blocks) < FEWEST_BLOCKS:
        blocks = [inner for block in blocks for inner in list(_repeated(*block)) or [block]]
    plain_layers = (nn.Conv2d, nn.Linear)  # all that a network like VGG has
    named = backbone.named_modules()
    return dict(blocks) or {name: part for name, part in named if isinstance(part, plain_layers)}


def divide(backbone: nn.Module) -> list[Layer]:
    """Put every module into exactly one layer. The stem comes first, and may be empty."""
    blocks = find_blocks(backbone)
    layers = [Layer(STEM)]
    for name, module in backbone.named_modules():
        if name in blocks:
            layers.append(Layer(name))
        layers[-1].modules.append(module)
    return layers


def _repeated(name: str, module: nn.Module) -> Iterator[Named]:
    """The outermost members of containers that are themselves built of weighted parts."""
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if not _is_composite(child):
            continue
        holds_blocks = type(child) in CONTAINERS and any(map(_is_composite, child.children()))
        if isinstance(module, CONTAINERS) and not holds_blocks:
            yield path, child
        else:
            yield from _repeated(path, child)


def _is_composite(module: nn.Module) -> bool:
    return any(p.ndim > 1 for child in module.children() for p in child.parameters())
