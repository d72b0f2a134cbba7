"""Any other Hugging Face name, or a folder that `save_pretrained` wrote."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from onward.engine import console
from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import BackboneSpec, fetching
from onward.tasks.images.preprocessing import Preprocessing

# Stored settings that change nothing here, or that would make the library fetch code.
IGNORED = ("id2label", "label2id", "auto_map", "architectures", "dtype")
# Only pretraining uses the first. The second is resized bicubically in each forward pass, and on
# CUDA the gradient of that is not deterministic.
NEVER_TRAINED = ("mask_token", "position_embeddings")


def look_up(name: str) -> BackboneSpec:
    _silence()
    config = _fetch(transformers.AutoConfig.from_pretrained, name)
    config = getattr(config, "vision_config", config)  # the vision tower of models like CLIP
    processor = _fetch(transformers.AutoImageProcessor.from_pretrained, name)
    patch = getattr(config, "patch_size", None)
    stride = patch if isinstance(patch, int) and patch >= 8 else 32
    values = _plain(json.loads(config.to_json_string(use_diff=False)))
    return BackboneSpec(values, _preprocessing(processor), stride)


def build(name: str, config: dict[str, Any], size: int, pretrained: bool) -> nn.Module:
    _silence()
    settings = transformers.AutoConfig.for_model(**_plain(config))
    options = {"dtype": torch.float32, "trust_remote_code": False}
    missing: list[str] = []
    if pretrained:
        load = transformers.AutoModel.from_pretrained
        model, report = _fetch(load, name, config=settings, output_loading_info=True, **options)
        missing = sorted(report["missing_keys"])
    else:
        model = transformers.AutoModel.from_config(settings, **options)
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None  # classifiers skip this layer, so their files hold no weights for it
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not key.endswith(NEVER_TRAINED))
    if random := [key for key in missing if key in dict(model.named_parameters())]:
        raise UserError(
            f"{name} holds no weights for {len(random)} tensors, such as {random[0]}.",
            "Choose another model.name, or train it from scratch with model.pretrained=false.",
        )
    return model


def features(backbone: nn.Module, pictures: Tensor) -> Tensor:
    output = backbone(pixel_values=pictures, **_any_size(type(backbone).forward))
    pooled = getattr(output, "pooler_output", None)
    if pooled is not None:
        return pooled.flatten(1)
    hidden = output.last_hidden_state
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(backbone, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def _silence() -> None:
    if console.owns_process:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()


@functools.cache
def _any_size(forward: Callable[..., Any]) -> dict[str, bool]:
    option = "interpolate_pos_encoding"
    return {option: True} if option in inspect.signature(forward).parameters else {}


def _fetch(load: Callable[..., Any], name: str, **options: Any) -> Any:
    """Prefer the local copy: asking the hub whether it is current costs seconds."""
    options["trust_remote_code"] = False
    with fetching(name, "HF_HOME"):
        try:
            return load(name, local_files_only=True, **options)
        except (OSError, ValueError):
            return load(name, **options)


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in IGNORED and not key.startswith("_") and "implementation" not in key
    }


def _preprocessing(processor: Any) -> Preprocessing:
    size = resize = _side(processor.size)
    if getattr(processor, "crop_pct", None):
        resize = int(size / processor.crop_pct)
    elif getattr(processor, "do_center_crop", False):
        size = _side(processor.crop_size)
    normalised = getattr(processor, "do_normalize", False)
    return Preprocessing(
        size,
        max(size, resize),
        Image.Resampling(processor.resample).name.lower(),
        tuple(processor.image_mean) if normalised else (0.0, 0.0, 0.0),
        tuple(processor.image_std) if normalised else (1.0, 1.0, 1.0),
    )


def _side(size: Any) -> int:
    return size.get("shortest_edge") or size.get("height")
