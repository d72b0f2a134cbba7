"""Any other Hugging Face name, or a folder that `save_pretrained` wrote."""

import functools
import inspect
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from onward.engine import console
from onward.engine.errors import UserError
from onward.tasks.images.model.backbones import SIZE_ERRORS, BackboneSpec, fetching, hub
from onward.tasks.images.model.backbones.processor import imitate, to_patches
from onward.tasks.images.preprocessing import Size

log = logging.getLogger(__name__)
# Stored settings that change nothing here, or that would make the library fetch code.
IGNORED = ("id2label", "label2id", "auto_map", "architectures", "dtype")
# Only pretraining uses the first. The second is resized bicubically in each forward pass, and on
# CUDA the gradient of that is not deterministic.
NEVER_TRAINED = ("mask_token", "position_embeddings")


def commit(name: str, revision: str | None, pretrained: bool) -> str | None:
    return None if Path(name).exists() else hub.commit_of(name, revision)


def look_up(name: str, revision: str | None = None) -> BackboneSpec:
    _silence()
    config = _fetch(transformers.AutoConfig.from_pretrained, name, revision)
    config = getattr(config, "vision_config", config)  # the vision tower of models like CLIP
    processor = _fetch(transformers.AutoImageProcessor.from_pretrained, name, revision)
    patch = getattr(config, "patch_size", None)
    stride = patch if isinstance(patch, int) and patch >= 8 else 32
    values = _plain(json.loads(config.to_json_string(use_diff=False)))
    if "mask_ratio" in values:  # a masked autoencoder hides patches even in eval mode
        values["mask_ratio"] = 0.0
    own_size = getattr(config, "image_size", None)
    preprocessing, bgr = imitate(name, processor, own_size if isinstance(own_size, int) else 224)
    trial = functools.partial(_takes_size, name, values)
    return BackboneSpec(values, preprocessing, stride, bgr=bgr, takes_size=trial)


def build(
    name: str, config: dict[str, Any], size: Size, pretrained: bool, revision: str | None = None
) -> nn.Module:
    _silence()
    settings = _settings(name, config)
    options = {"dtype": torch.float32, "trust_remote_code": False}
    missing: list[str] = []
    if pretrained:
        # Whatever the environment says: a resume builds it from its config, with no hub kernels.
        load = functools.partial(transformers.AutoModel.from_pretrained, use_kernels=False)
        model, report = _fetch(
            load, name, revision, config=settings, output_loading_info=True, **options
        )
        missing = sorted(report["missing_keys"])
    else:
        model = transformers.AutoModel.from_config(settings, **options)
    if share := _masked_share(model):  # an earlier run, which keeps the model that it began with
        log.warning(
            "%s was stored with a random %.0f%% of each image hidden, even in validation and "
            "prediction. A new run from its pretrained weights hides nothing.",
            name,
            100 * share,
        )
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


def features(backbone: nn.Module, images: Tensor) -> Tensor:
    output = backbone(**_arguments(backbone, images))
    pooled = getattr(output, "pooler_output", None)
    if pooled is not None:
        return pooled.flatten(1)
    hidden = output.last_hidden_state
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    has_class_token = hasattr(getattr(backbone, "embeddings", None), "cls_token")
    return hidden[:, 0] if has_class_token else hidden.mean(1)


def _takes_size(name: str, config: dict[str, Any], size: int) -> bool:
    """Tried on a blank copy, because Swin shrinks its windows for good on a small image."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with torch.device("meta"):
            model = build(name, config, size, pretrained=False)
        model.to_empty(device="cpu").eval()
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.zero_()
        try:
            features(model, torch.zeros(1, 3, size, size))
        except SIZE_ERRORS:
            return False
    return True


def _silence() -> None:
    if console.owns_process:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()


def _settings(name: str, config: dict[str, Any]) -> Any:
    try:
        settings = transformers.AutoConfig.for_model(**_plain(config))
        kind = transformers.MODEL_MAPPING[type(settings)]
    except (KeyError, ValueError) as error:
        raise UserError(
            f"transformers {transformers.__version__} cannot build {name}, a model of type "
            f"{config.get('model_type')}: {str(error).partition('. ')[0]}.",
            "Upgrade transformers, or choose another model.name.",
        ) from error
    if hasattr(kind, "forward") and "pixel_values" not in _parameters(kind.forward):
        raise UserError(f"{name} does not take images as pixels.", "Choose another model.name.")
    return settings


def _arguments(backbone: Any, images: Tensor) -> dict[str, Any]:
    taken, patch = _parameters(type(backbone).forward), getattr(backbone.config, "patch_size", None)
    arguments: dict[str, Any] = {"pixel_values": images}
    if "interpolate_pos_encoding" in taken:
        arguments["interpolate_pos_encoding"] = True
    if "spatial_shapes" in taken and isinstance(patch, int):
        arguments |= to_patches(images, patch)
    if "noise" in taken and isinstance(patch, int) and not _masked_share(backbone):
        # Or a masked autoencoder shuffles its patches at random.
        order = torch.arange((images.shape[-1] // patch) ** 2, device=images.device)
        arguments["noise"] = order.float().expand(images.shape[0], -1)
    return arguments


def _masked_share(model: Any) -> float:
    return model.config.mask_ratio if model.config.model_type == "vit_mae" else 0.0


@functools.cache
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _fetch(load: Callable[..., Any], name: str, revision: str | None, **options: Any) -> Any:
    """Prefer the local copy: asking the hub whether it is current costs seconds."""
    options |= {"trust_remote_code": False, "revision": revision or "main"}
    with fetching(hub.at(name, revision), "HF_HOME"):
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
