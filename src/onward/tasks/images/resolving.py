"""Resolving the image task's `auto`s, step by step. The values are those of defaults.py."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from torch import nn

from onward.config.schema import AUTO
from onward.config.settings import USUAL_BATCH
from onward.config.tree import Tree
from onward.engine.errors import UserError
from onward.engine.hardware.devices import nearest_batch, total_bytes
from onward.engine.hardware.precision import WEIGHT_TYPES, is_native
from onward.engine.intervals import is_whole
from onward.engine.torch_internals import has_int8_product
from onward.task import Context
from onward.tasks.images import cross_validation, defaults
from onward.tasks.images.config import ImageConfig, ImageDataConfig
from onward.tasks.images.data.augment import WITHOUT_MIRRORING
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.preparing import DataStats
from onward.tasks.images.data.selection import require_held_out
from onward.tasks.images.defaults import Situation
from onward.tasks.images.model.backbones import BUILT_IN, OWN
from onward.tasks.images.model.building import NetworkBuilder
from onward.tasks.images.model.cpu_kernels import has_int8_kernels
from onward.tasks.images.model.encoding import INT8
from onward.tasks.images.model.layers import compile_obstacle, weight_size
from onward.tasks.images.model.shortcuts import Obstacles
from onward.tasks.images.objectives.multiclass import MOST_RANKED
from onward.tasks.images.preprocessing import Preprocessing, mean_side

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageDataConfig)
Edits = Callable[[], Obstacles]
"""Tries the user's module and data module, for what in them rules a shortcut out."""


def situation(config: ImageDataConfig, stats: DataStats, device: str) -> Situation:
    count, side = max(stats.train_count(config.data), 1), stats.typical.short_side
    memory = total_bytes(device, config.trainer.devices)
    if config.data.fit == "squash":
        side = mean_side([side, stats.typical.long_side])
    return Situation(count, side, device, memory, config.data.problem, stats.is_square)


def residence(config: C, situation: Situation, stats: DataStats, fit: Preprocessing) -> C:
    fits = config.data.decode_first and defaults.fits_on_device(situation, stats.decoded_bytes(fit))
    return config.resolve({"data.resident": fits and config.data.augment_on == "device"})


def batch(config: ImageConfig, situation: Situation) -> ImageConfig:
    """For a new run. Only the usual backbone and the built-in one are known to fit a larger one."""
    size = USUAL_BATCH
    if "data.batch_size" not in config.resolved:
        return config
    if _tunes_hub_weights(config) and defaults.halves_batch(situation):
        size //= 2
    elif config.model.name in defaults.SMALL and config.finetune.strategy != "probe":
        size *= defaults.batch_multiple(situation, mean_side(config.data.image_size))
    shares = config.trainer.world_size * config.trainer.micro_batches
    return config.updated({"data.batch_size": nearest_batch(size, shares)})


def _tunes_hub_weights(config: ImageConfig) -> bool:
    """All or most of them, for a new task. The other strategies change a model gently."""
    is_whole = config.finetune.strategy in ("full", "probe_then_full")
    return bool(config.model.pretrained) and (is_whole or defaults.is_student(config))


def backbone(
    config: ImageConfig, situation: Situation, builder: NetworkBuilder, built_in: bool
) -> ImageConfig:
    model, stored = config.model, builder.stored_architecture
    _require_suitable_settings(config)
    if model.carry_over and not model.weights:
        raise UserError("model.carry_over=true has no file to read.", "Add model.weights=FILE.")
    own = model.backbone and model.backbone.get("_target_")
    usual = own or stored.get("name") or defaults.model_name(not built_in)
    name = usual if model.name == AUTO else model.name
    if name != own and (
        model.backbone or (stored.get("library"), stored.get("name")) == (OWN, name)
    ):
        raise UserError(
            f"The backbone is {name}, and model.backbone names {own or 'no class'}.",
            "Name your own nn.Module as model.backbone._target_, and leave model.name out.",
        )
    has_hub_weights = not (own or name in BUILT_IN or model.weights)
    config = config.resolve({"model.name": name, "model.pretrained": has_hub_weights})
    if model.keep_strategy and stored.get("name") == name and not builder.checkpoint_metadata:
        config = _as_earlier_run(config, Tree(builder.stored["settings"]))
    strategy = defaults.strategy(situation, config.model.pretrained, defaults.is_student(config))
    config = config.resolve({"finetune.strategy": strategy})
    smooths = _tunes_hub_weights(config) and config.data.problem != "regression"
    smooths &= "label_smoothing" in model.extra_arguments() and not builder.checkpoint_metadata
    config = config.resolve({"model.label_smoothing": defaults.TUNING_SMOOTHING * smooths})
    if defaults.is_student(config):  # it sees fresh crops, and has a loss of its own
        config = config.resolve({"finetune.cache": False, "finetune.fit_head": False})
    return config.resolve({"data.resident": False} if config.data.unlabeled else {})


def _as_earlier_run(config: ImageConfig, earlier: Tree) -> ImageConfig:
    """With the strategy of the run that `model.weights` comes from."""
    if not (strategy := earlier.get("finetune.strategy")):
        if config.finetune.strategy == AUTO:
            log.warning(
                "An export does not say how it was trained, so every layer trains. "
                "finetune=probe trains only the head, which is much quicker."
            )
        return config
    config = config.resolve({"finetune.strategy": strategy})
    if config.finetune.strategy == strategy:
        config = config.resolve({"finetune.blocks": earlier.get("finetune.blocks")})
    tables, kept = earlier.get("data.corrections") or [], config.data.correction_tables
    for table in [tables] if isinstance(tables, str) else tables:
        if Path(table).resolve() not in {Path(name).expanduser().resolve() for name in kept}:
            log.warning(
                "The earlier run had the corrections in %s, and this one has not. To keep them, "
                "list them first: data.corrections=[OLD,NEW].",
                table,
            )
    return config


def _require_suitable_settings(config: ImageConfig) -> None:
    if config.teacher and (config.finetune.strategy == "probe" or config.finetune.cache is True):
        raise UserError(
            "A teacher changes what the student's backbone sees in each batch, so that backbone "
            "can be neither frozen nor cached.",
            "Leave finetune=probe and finetune.cache out.",
        )
    if config.teacher and config.cuda_graph:
        raise UserError("A CUDA graph hides the batch from the teacher.", "Leave cuda_graph out.")
    if config.data.unlabeled and config.data.resident is True:
        raise UserError("data.unlabeled is read batch by batch.", "Leave data.resident out.")
    if config.data.problem != "regression":
        return
    for key in ("label_smoothing", "class_weights"):
        if getattr(config.model, key) not in (AUTO, None, 0):
            raise UserError(
                f"model.{key} is for classes, and a regression has none.", "Leave it out."
            )
    if config.trainer.precision in ("16-true", "bf16-true"):
        raise UserError(
            f"trainer.precision={config.trainer.precision} would round a regression's values to "
            "two or three digits.",
            "Use a mixed precision, which keeps the head in float32.",
        )


def size(config: ImageConfig, situation: Situation, builder: NetworkBuilder) -> ImageConfig:
    """Weights from an earlier run bring their own."""
    name, spec, stored = config.model.name, builder.spec, builder.stored_architecture
    stored = stored if stored.get("name") == name else {}
    if config.model.revision == AUTO:
        config = config.resolve({"model.revision": builder.commit})
    is_student = defaults.is_student(config)
    usual = defaults.image_size(situation, name, spec, config.starts_trained, is_student)
    spread = stored.get("tap_spread", False) if stored else defaults.tap_spread(situation, name)
    config = config.resolve(
        {
            "model.taps": stored.get("taps", defaults.taps(config.model.pretrained)),
            "model.tap_spread": spread,
            "data.image_size": stored.get("image_size", usual),
        }
    )
    if config.data.fit == "crop":
        return config.resolve(
            {"model.crop": defaults.crop(situation, spec, mean_side(config.data.image_size))}
        )
    if config.model.crop not in (AUTO, 1):
        raise UserError(
            f"model.crop={config.model.crop} cuts off a margin, and data.fit={config.data.fit} "
            "keeps the whole image.",
            "Leave one of them out.",
        )
    return config.resolve({"model.crop": 1.0})


def augmentation(config: ImageConfig, situation: Situation, asked: ImageConfig) -> ImageConfig:
    """Now that the size and the weights are known."""
    if asked.data.augment not in (AUTO, None):
        return config
    usual, size = str(config.data.augment), mean_side(config.data.image_size)
    preset = defaults.augmentation(situation, usual, size, config.starts_trained)
    return config.updated({"data.augment": preset})


def mirroring(config: C, splits: ImageSplits) -> C:
    """Reading the images has shown whether their labels survive it."""
    plainer = splits.is_mirror_refused and WITHOUT_MIRRORING.get(str(config.data.augment))
    return config.updated({"data.augment": plainer}) if plainer else config


def all_folds(config: C, context: Context, splits: ImageSplits) -> C:
    """A cross-validation keeps to one data set, and its final model is not validated."""
    if (folder := context.folder) and not context.checkpoint_metadata:  # a resume has checked
        if config.data.is_on_all_folds:
            cross_validation.pool_outputs(folder, splits)
        elif cross_validation.is_fold(folder, config):
            cross_validation.finished_folds(folder.parent.parent, splits)
    if not config.data.is_on_all_folds:
        return config
    return config.updated({"trainer.limit_val_batches": 0 if context.training else None})


def require_recall(config: ImageConfig, context: Context, splits: ImageSplits) -> None:
    """Before the training, that it will be possible to promise `recall`."""
    if not (config.recall and context.training) or config.data.is_on_all_folds:
        return
    limit = config.trainer.limit_val_batches
    if (
        limit == 0
        or not is_whole(limit)
        or config.is_debug_run
        or len(splits.classes) > MOST_RANKED
    ):
        raise UserError(
            f"recall= needs every validation image, and at most {MOST_RANKED} classes.",
            "Leave it out, or leave out trainer.limit_val_batches and debug=.",
        )
    selection = splits.selection
    require_held_out(config.recall, selection.of("val"), selection.problem, splits.classes)


def true_precision(config: ImageConfig, context: Context) -> ImageConfig:
    """The feature cache and the fitted head are made in float32."""
    if config.trainer.precision not in WEIGHT_TYPES or not context.training:
        return config
    config = config.resolve({"finetune.cache": False, "finetune.fit_head": False})
    if config.finetune.cache or (config.finetune.fit_head and not context.checkpoint_metadata):
        key = "finetune.cache" if config.finetune.cache else "finetune.fit_head"
        raise UserError(
            f"{key} needs float32 weights, which trainer.precision={config.trainer.precision} "
            "does not have.",
            f"Add {key}=false, or use a mixed precision.",
        )
    return config


def recipe(
    config: ImageConfig, situation: Situation, builder: NetworkBuilder, edits: Edits
) -> ImageConfig:
    """The length and the rates, which depend on the strategy and on how the head starts."""
    network, strategy, trained = builder.network, config.finetune.strategy, config.starts_trained
    batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    live_asked = config.finetune.freeze_batchnorm is False and batchnorm and strategy != "probe"
    # A probe learns by the fit alone, so an earlier run's head would miss what is new in the data.
    is_again = strategy == "probe" and config.model.keep_strategy and builder.stored_architecture
    needs_head = builder.has_new_head or bool(is_again and not config.model.carry_over)
    worth_fitting = trained and needs_head and not live_asked and not config.is_debug_run
    if worth_fitting and config.finetune.fit_head == AUTO and (obstacle := edits().head_fit):
        log.info("The head is trained step by step, and not fitted in closed form: %s.", obstacle)
        worth_fitting = False
    is_student = defaults.is_student(config)
    blocks = defaults.blocks(strategy, len(network.blocks()), is_student)
    config = config.resolve({"finetune.blocks": blocks, "finetune.fit_head": worth_fitting})
    # A head that reads taps was fitted by the run that it comes from.
    fitted = config.finetune.fit_head or (bool(network.taps) and not builder.has_new_head)
    last_unfreeze = max(builder.first_epochs(config).values(), default=0)
    epochs = defaults.epochs(situation, strategy, trained, fitted, last_unfreeze)
    if strategy == "probe":  # each cached view is seen once
        epochs = max(epochs, _views(config, situation))
    elif is_student and trained:
        epochs = max(last_unfreeze + 1, defaults.student_epochs(len(builder.data["train"])))
    # Under live BatchNorm the fitted head is only scored, so that no run ends below the probe.
    is_bold = _tunes_hub_weights(config) and not (batchnorm and last_unfreeze)
    frozen = batchnorm and not is_bold and defaults.freeze_batchnorm(trained, fitted)
    has_head = config.finetune.fit_head or (trained and not builder.has_new_head)
    monitors = [str(v) for k, v in config.to_tree().flat().items() if k.endswith(".monitor") and v]
    is_scored = all(name == AUTO or name.startswith("val") for name in monitors)  # before a step
    is_tuned = has_head and (strategy != "probe" or bool(config.budget)) and not config.is_debug_run
    config = config.resolve(
        {
            "trainer.max_epochs": epochs,
            "finetune.freeze_batchnorm": frozen,
            "finetune.validate_first": is_tuned and is_scored,
        }
    )
    return _rates(config, builder, batchnorm, fitted, is_bold)


def _rates(
    config: ImageConfig, builder: NetworkBuilder, batchnorm: bool, fitted: bool, is_bold: bool
) -> ImageConfig:
    live, trained = batchnorm and not config.finetune.freeze_batchnorm, config.starts_trained
    fitted, adaptive = fitted and not live, not config.optimizer.target.endswith("SGD")
    share, decay = defaults.backbone_rates(config.finetune.strategy, trained, fitted, live)
    rate = defaults.learning_rate(trained, fitted, adaptive)
    if builder.checkpoint_metadata:  # another strategy must not inherit a bold one's rate
        if "optimizer.lr" in config.resolved and (stored := config.optimizer.lr or 0) > 2 * rate:
            share *= rate / stored
    elif is_bold and adaptive and live == batchnorm:
        size = weight_size(builder.network.backbone)
        rate, share, decay = defaults.tuning_rates(size, live, defaults.is_student(config))
        if live and not defaults.is_student(config):
            config = config.resolve({"scheduler.warmup": defaults.BATCHNORM_WARMUP})
    if config.optimizer.lr is None:  # `auto` is the rate finder's
        if "data.batch_size" in config.resolved:  # Adam's follows the root of the batch size
            rate *= (config.data.batch_size / USUAL_BATCH) ** (0.5 if adaptive else 1)
        config = config.resolve({"optimizer.lr": rate})
    return config.resolve({"finetune.backbone_lr": share, "finetune.layer_decay": decay})


def shortcuts(
    config: ImageConfig, situation: Situation, builder: NetworkBuilder, edits: Edits
) -> ImageConfig:
    """The feature cache and compilation."""
    strategy, epochs = config.finetune.strategy, config.trainer.max_epochs or 0
    compiles = config.model.compile == AUTO and defaults.worth_compiling(
        situation, strategy, epochs
    )
    if compiles and (lack := compile_obstacle(situation.device)):
        log.warning("This long run would be quicker compiled, which needs %s. %s", *lack)
        compiles = False
    is_open = config.finetune.cache == AUTO
    can_wait = config.data.decode_first and not config.is_debug_run  # for a pass over all images
    config = config.resolve(
        {
            "finetune.views": _views(config, situation),
            "finetune.cache": builder.has_frozen_start() and can_wait,
            "model.compile": compiles,
            "finetune.cache_batch_size": defaults.cache_batch_size(
                situation, mean_side(config.data.image_size)
            ),
        }
    )
    config = _with_cache_precision(config, situation)
    if config.finetune.cache and (obstacle := builder.cache_obstacle(config)):
        log.warning("Features are not cached: %s.", obstacle)
        return config.updated({"finetune.cache": False})
    if config.finetune.cache and is_open and (obstacle := edits().cache):
        log.info("Features are not cached: %s.", obstacle)
        return config.updated({"finetune.cache": False})
    return config


def _views(config: ImageConfig, situation: Situation) -> int:
    if config.finetune.views != AUTO:
        return config.finetune.views
    typed, transform = "data.augment" not in config.resolved, config.data.transform is not None
    augments = transform or (typed and config.data.augment != "none")
    strategy = config.finetune.strategy
    return 1 if typed and not augments else defaults.views(situation, strategy, augments)


def _with_cache_precision(config: ImageConfig, situation: Situation) -> ImageConfig:
    precision, usual = str(config.trainer.precision), "32-true"
    has_kernels = has_int8_kernels(situation.device) and has_int8_product()
    can_quantize = has_kernels and not config.model.compile
    is_mixed = situation.device == "cuda" and precision.endswith("-mixed")
    if is_mixed and is_native(precision, "cuda", config.trainer.devices):
        usual = precision
    elif can_quantize and defaults.worth_quantizing(situation, config.model.name):
        usual = INT8
    config = config.resolve({"finetune.cache_precision": usual})
    if config.finetune.cache_precision == INT8 and not can_quantize:  # a resume may have moved
        log.warning(
            "finetune.cache_precision=int8 needs an x86 CPU and no model.compile. Using %s.", usual
        )
        return config.updated({"finetune.cache_precision": usual})
    return config
