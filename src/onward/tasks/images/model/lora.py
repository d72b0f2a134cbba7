"""Low-rank adapters: peft adds them, and merging them needs only the tensors."""

from torch import Tensor, nn

from onward.engine.errors import import_extra
from onward.tasks.images.model.layers import find_blocks

DOWN, UP, BASE = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer."


def add_adapters(backbone: nn.Module, rank: int, alpha: float) -> None:
    """Adapt each plain linear and convolutional layer of the blocks, and freeze all else."""
    peft = import_extra("peft", "peft", "finetune=lora")
    targets = [
        name
        for prefix, block in find_blocks(backbone).items()
        for name, layer in block.named_modules(prefix=prefix)
        # Subclasses pad in their own way, or have their weight read past their forward.
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    peft.inject_adapter_in_model(config, backbone)


def merge_adapters(state: dict[str, Tensor], rank: int, alpha: float) -> dict[str, Tensor]:
    """The state dict of the unadapted network that computes the same."""
    merged = {k.replace(BASE, "."): v for k, v in state.items() if not k.endswith((DOWN, UP))}
    for layer in [key.removesuffix(DOWN) for key in state if key.endswith(DOWN)]:
        weight = merged[f"{layer}.weight"]
        delta = state[layer + UP].flatten(1) @ state[layer + DOWN].flatten(1)
        merged[f"{layer}.weight"] = weight + delta.reshape(weight.shape) * (alpha / rank)
    return merged
