"""From the `finetune` settings to a Plan and a FeatureCache."""

import logging
import math

from torch import nn

from onward.commands.config.settings import Settings
from onward.commands.config.validation import auto, check, flag, number, one_of, whole
from onward.commands.wiring.image_network import starts_trained
from onward.tasks.images import defaults
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.feature_cache import FeatureCache, bytes_needed
from onward.tasks.images.model.freezing import STRATEGIES, FreezeSchedule, first_epochs
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.prefix import cut_before

log = logging.getLogger(__name__)

RULES = {
    "finetune.strategy": one_of(*STRATEGIES) | auto,
    "finetune.probe_epochs": whole(0),
    "finetune.unfreeze_every": whole(1),
    "finetune.lora_rank": whole(1),
    "finetune.lora_alpha": number(0.001, 10**4),
    "finetune.backbone_lr": number(1e-9, 100) | auto,
    "finetune.layer_decay": number(0.01, 1) | auto,
    "finetune.freeze_batchnorm": flag | auto,
    "finetune.fit_head": flag | auto,
    "finetune.cache": flag | auto,
    "finetune.views": whole(1) | auto,
    "finetune.cache_gb": number(0, 10**6),
}


def make_plan(
    settings: Settings, situation: defaults.Situation, network: Network, new_head: bool
) -> FreezeSchedule:
    layers = [layer.name for layer in divide(network.backbone)]
    strategy = settings["finetune.strategy"]
    settings.resolve("finetune.blocks", defaults.blocks(strategy, len(layers) - 1))
    wait, every = settings["finetune.probe_epochs"], settings["finetune.unfreeze_every"]
    starts = first_epochs(strategy, layers, _blocks(settings), wait, every)
    _settle_recipe(settings, situation, network, new_head, max(starts.values(), default=0))
    plan = FreezeSchedule(
        starts,
        settings["finetune.backbone_lr"],
        settings["finetune.layer_decay"],
        settings["finetune.freeze_batchnorm"],
        fixed={name for name, p in network.backbone.named_parameters() if not p.requires_grad},
    )
    plan.apply(network, 0)
    return plan


def _settle_recipe(
    settings: Settings,
    situation: defaults.Situation,
    network: Network,
    new_head: bool,
    last_unfreeze: int,
) -> None:
    """The length and the rates, which depend on the strategy and on how the head starts."""
    strategy, trained = settings["finetune.strategy"], starts_trained(settings)
    batchnorm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
    live_asked = (
        settings["finetune.freeze_batchnorm"] is False and batchnorm and strategy != "probe"
    )
    worth_fitting = trained and new_head and not live_asked and not _glance(settings)
    fitted = settings.resolve("finetune.fit_head", worth_fitting)
    fitted = fitted or (bool(network.taps) and not new_head)  # fitted by an earlier run
    epochs = defaults.epochs(situation, strategy, trained, fitted, last_unfreeze)
    settings.resolve("trainer.max_epochs", epochs)
    if settings["optimizer.lr"] is None:  # `auto` is the range test's
        adaptive = not settings["optimizer._target_"].endswith("SGD")
        settings.resolve("optimizer.lr", defaults.learning_rate(trained, fitted, adaptive))
    usually_still = batchnorm and defaults.freeze_batchnorm(trained, fitted)
    still = settings.resolve("finetune.freeze_batchnorm", usually_still)
    share, decay = defaults.backbone_rates(strategy, trained, fitted, batchnorm and not still)
    settings.resolve("finetune.backbone_lr", share)
    settings.resolve("finetune.layer_decay", decay)


def make_cache(
    settings: Settings,
    situation: defaults.Situation,
    data: ImageData,
    network: Network,
    plan: FreezeSchedule,
) -> FeatureCache | None:
    """The cache for the layers that are frozen at the start, or a line on why there is none."""
    blocks = list(network.blocks())
    training = plan.layers_training(0)
    first = next((layer.name for layer in divide(network.backbone) if layer.name in training), None)
    has_prefix = first is None or first in blocks[1:]
    views = settings.resolve("finetune.views", _usual_views(settings, situation))
    if not settings.resolve("finetune.cache", has_prefix and not _glance(settings)):
        return None
    obstacle = _obstacle(settings) if has_prefix else "no block is frozen ahead of those that train"
    prefix = None if obstacle else cut_before(network, first)
    bound = int(settings["finetune.cache_gb"] * 10**9)
    if prefix is None:
        obstacle = obstacle or f"this backbone cannot be cut in two before {first}"
    elif (needed := bytes_needed(data, prefix, views)) > bound:
        obstacle = f"they would take {needed / 1e9:.2g} GB, more than finetune.cache_gb"
    if obstacle or prefix is None:
        log.warning("Features are not cached: %s.", obstacle)
        return None
    until = min(plan.changes(), default=math.inf)
    log.info(
        "The frozen layers' output is cached%s: training sees each picture %s. "
        "finetune.views sets how many; finetune.cache=false augments afresh each epoch.",
        " until the first unfreeze" if plan.changes() else "",
        "in one view, unaugmented" if views == 1 else f"in {views} fixed views, one unaugmented",
    )
    network.prefix = prefix
    if not plan.changes():
        data.num_workers = 0  # reading a row is quicker than passing it between processes
    return FeatureCache(data, prefix, views, until, settings["seed"], bound)


def _blocks(settings: Settings) -> int | list[str]:
    blocks = settings["finetune.blocks"]
    if isinstance(blocks, str) or (isinstance(blocks, list) and blocks):
        return [blocks] if isinstance(blocks, str) else [str(name) for name in blocks]
    check(settings, {"finetune.blocks": whole(1)})
    return blocks


def _usual_views(settings: Settings, situation: defaults.Situation) -> int:
    typed = "data.augment" not in settings.get("resolved", [])
    if typed and settings["data.augment"] == "none" and not settings["data.transform"]:
        return 1
    asked = typed or settings["data.transform"] is not None
    return defaults.views(situation, settings["finetune.strategy"], asked)


def _obstacle(settings: Settings) -> str | None:
    if settings["model.mixup"] or settings["model.cutmix"]:
        return "mixup and cutmix make new pictures at every step"
    if settings["data.grow_epochs"]:
        return "data.grow_epochs changes the picture size"
    if settings.get("trainer.strategy") == "fsdp":
        return "FSDP shards the frozen layers"
    return None


def _glance(settings: Settings) -> bool:
    """Whether this is a debugging run, too short to repay a pass over all the data."""
    return bool(settings.get("trainer.fast_dev_run") or settings.get("trainer.overfit_batches"))


def warn_of_waste(settings: Settings, plan: FreezeSchedule) -> None:
    strategy, epochs = settings["finetune.strategy"], settings["trainer.max_epochs"]
    if strategy != "full" and not starts_trained(settings):
        log.warning("finetune=%s freezes layers whose weights are random.", strategy)
    if plan.changes() and 0 <= epochs <= plan.changes()[-1]:
        log.warning(
            "Some layers never train: the last unfreeze comes after %d epochs, and "
            "trainer.max_epochs is %d.",
            plan.changes()[-1],
            epochs,
        )
