"""Pictures for weights that are not float32: `16-true`, `bf16-true` and `64-true`."""

from typing import Any

from onward.engine.errors import UserError
from onward.engine.hardware.precision import WEIGHT_TYPES
from onward.task import Context
from onward.tasks.images.config import ImageConfig, PictureConfig
from onward.tasks.images.data.datamodule import ImageData


def with_converted_batches(data: ImageData, config: PictureConfig) -> ImageData:
    """Lightning converts a batch before its transfer, when the pictures are still bytes."""
    if dtype := WEIGHT_TYPES.get(str(config.trainer.precision)):
        normalized = data.on_after_batch_transfer

        def converted(batch: Any, dataloader_idx: int) -> Any:
            pictures, labels = normalized(batch, dataloader_idx)
            return pictures.to(dtype), labels

        data.on_after_batch_transfer = converted  # type: ignore[method-assign]
    return data


def without_shortcuts(config: ImageConfig, context: Context) -> ImageConfig:
    """The feature cache and the fitted head are made in float32."""
    if config.trainer.precision not in WEIGHT_TYPES or not context.training:
        return config
    config = config.resolve({"finetune.cache": False, "finetune.fit_head": False})
    if config.finetune.cache or (config.finetune.fit_head and not context.remembered):
        key = "finetune.cache" if config.finetune.cache else "finetune.fit_head"
        raise UserError(
            f"{key} needs float32 weights, which trainer.precision={config.trainer.precision} "
            "does not have.",
            f"Add {key}=false, or use a mixed precision.",
        )
    return config
