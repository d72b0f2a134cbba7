"""`timm/ARCHITECTURE` or `timm/ARCHITECTURE.TAG`."""

from typing import Any

import timm
from torch import nn

from onward.engine.errors import UserError, suggest
from onward.tasks.images.model.backbones import BackboneSpec, fetching, hub, small_cnn
from onward.tasks.images.preprocessing import Preprocessing, Size


def commit(name: str, revision: str | None, pretrained: bool) -> str | None:
    weights = _weights(name)
    if not (pretrained and weights.hf_hub_id):
        return None
    repository, _, own_revision = weights.hf_hub_id.partition("@")
    files = filter(None, (weights.hf_hub_filename, "model.safetensors", "pytorch_model.bin"))
    return hub.commit_of(repository, revision or own_revision or None, *files)


def look_up(name: str, revision: str | None = None) -> BackboneSpec:
    weights = _weights(name)  # from timm's own registry, and so the same at every revision
    size = weights.input_size[-1]
    resize = int(size / weights.crop_pct)
    mean, std = tuple(weights.mean), tuple(weights.std)
    config = {
        "model": ".".join(filter(None, (weights.architecture, weights.tag))),
        "needs_size": weights.fixed_input_size,
    }
    preprocessing = Preprocessing(size, resize, weights.interpolation, mean, std)
    return BackboneSpec(config, preprocessing, stride=32, fixed_size=weights.fixed_input_size)


def build(
    name: str, config: dict[str, Any], size: Size, pretrained: bool, revision: str | None = None
) -> nn.Module:
    # Only a name in timm's registry: it would follow a stored `hf-hub:` prefix to the hub.
    if not timm.is_model(config["model"]) or ":" in config["model"]:
        raise UserError(f"The installed timm has no model {config['model']}.", "Upgrade timm.")
    options: dict[str, Any] = {"num_classes": 0, "img_size": size if config["needs_size"] else None}
    if not pretrained:
        return timm.create_model(config["model"], **options)
    if revision:
        repository = _weights(name).hf_hub_id.partition("@")[0]
        options["pretrained_cfg_overlay"] = {"hf_hub_id": hub.at(repository, revision)}
    with fetching(hub.at(name, revision), "HF_HOME"):
        return timm.create_model(config["model"], pretrained=True, **options)


def _weights(name: str) -> Any:
    try:
        return timm.models.get_pretrained_cfg(name.removeprefix("timm/"), False)
    except RuntimeError as error:
        known = [f"timm/{model}" for model in (*timm.list_models(), *timm.list_pretrained())]
        raise UserError(f"timm has no model {name}.", suggest(name, known)) from error


features = small_cnn.features
