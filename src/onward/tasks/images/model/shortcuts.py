"""Whether a shortcut gives what the user's own code would.

There are three: cached features, the closed-form fit of the head, and using the network without its
LightningModule. Each is judged by what the code does, so an edited copy and a subclass count alike.
An obstacle is the end of a sentence, such as "Features are not cached: ...".
"""

import copy
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler, WeightedRandomSampler

from onward.engine.resume.seeding import seeded
from onward.engine.torch_internals import forward_hooks
from onward.tasks.images.data.block_shuffle import BlockShuffle
from onward.tasks.images.data.datasets import ImageSplits, collate
from onward.tasks.images.model.network import CachedImages, FrozenPrefix, Network

log = logging.getLogger(__name__)
TRIALS, TRIAL_IMAGES = 6, 4  # an edit may act at random
FEATURE_SCALE = 30  # a new head then gives logits of about 1, on which two losses differ
CHANGES_IMAGES = "your code changes the images before the network gets them, or hooks its layers"


class Obstacles(NamedTuple):
    cache: str | None = None
    head_fit: str | None = None


def data_obstacle(data: Any) -> str | None:
    """Whether the loaders give anything but the normalised images of `data.splits`."""
    try:
        data, splits = copy.copy(data), data.splits  # the trial must not move its counters
        with seeded("shortcuts"):
            train, val = data.train_dataloader(), data.val_dataloader()
        if train.dataset is not splits["train"] or val.dataset is not splits["val"]:
            return "your data module has data sets of its own"
        usual = WeightedRandomSampler if splits.balanced else RandomSampler
        drawing = train.sampler.sampler if type(train.sampler) is BlockShuffle else train.sampler
        if type(drawing) is not usual or len(drawing) < len(train.dataset):
            return "your data module samples the images in its own way"
        if _changes_batches(data, train, "train") or _changes_batches(data, val, "val"):
            return "your data module changes the batches"
    except Exception as error:  # the user's code may raise anything
        return f"your data module cannot be tried without a Trainer ({error!r:.100})"
    return None


def warn_of_own_preprocessing(data: Any) -> None:
    """Inference has no data module, so the model would see other inputs than it was scored on."""
    with suppress(Exception):  # the hook needs a Trainer, or batches of the user's own kind
        if _changes_batches(copy.copy(data), data.val_dataloader(), "val"):
            log.warning(
                "Your data module changes the validation batches. predict, export and serve do not "
                "run it: if the model depends on that change, move it into `forward`."
            )


def _changes_batches(data: Any, loader: Any, split: str) -> bool:
    if not (images := data.splits.image_sets[split]):
        return False
    items = [(images.plain(index), images.labels[index]) for index in _spread(len(images))]
    plain, labels = collate(items)
    expected = data.splits.normalize(plain)
    for trial in range(TRIALS):
        with seeded("shortcuts", trial):
            batch = data.on_before_batch_transfer(loader.collate_fn(copy.deepcopy(items)), 0)
            found, targets = data.on_after_batch_transfer(batch, 0)
        if not (found.equal(expected.to(found.dtype)) and targets.equal(labels)):
            return True
    return False


def model_obstacles(
    build: Callable[[Network], Any],
    network: Network,
    splits: ImageSplits,
    usual_loss: Callable[[Tensor, Tensor], Tensor],
) -> Obstacles:
    """From a few training steps of a module that is built around a copy of `network`."""
    (twin := copy.deepcopy(network)).dropout = 0
    with seeded("shortcuts"):
        module = build(twin)
    module.log = module.log_dict = lambda *_, **__: None
    obstacle = None
    if not _is_same(module.network, network):
        obstacle = "your module changes the network"
    elif any(p.requires_grad for p in {*module.parameters()} - {*twin.parameters()}):
        obstacle = "your module has more to train than the network"
    images = splits.image_sets["train"]
    indices = _spread(len(images))
    labels = torch.as_tensor(images.labels)[indices]

    def load() -> Tensor:
        return splits.normalize(torch.stack(list(map(images.plain, indices))))

    for trial in range(TRIALS):
        with seeded("shortcuts", trial):
            rows = FEATURE_SCALE * torch.randn(len(indices), network.num_features)
            batch = CachedImages.of(twin, FrozenPrefix(network.num_features), rows, load)
            takes = len(inspect.signature(module.training_step).parameters)
            try:
                loss = module.training_step(*((batch, labels), trial)[:takes])
            except Exception as error:  # the user's code may raise anything
                why = f"your training_step cannot be tried without a Trainer ({error!r:.100})"
                return Obstacles(head_fit=why)
        if not batch.was_used:
            return Obstacles(CHANGES_IMAGES, CHANGES_IMAGES)
        loss = loss.get("loss") if isinstance(loss, dict) else loss
        if not (obstacle or _is_same_loss(loss, usual_loss(twin.logits(rows), labels), twin.head)):
            obstacle = "your training_step has a loss of its own"
    return Obstacles(head_fit=obstacle)


def layout_of(network: nn.Module) -> tuple[str, int]:
    """It changes when a layer or a hook is added, removed or replaced by another kind."""
    return repr(network), sum(map(forward_hooks, network.modules()))


@torch.no_grad()
def is_only_network(module: Any, network: Network, layout: tuple[str, int]) -> bool:
    """Whether `forward` just calls `network`, and that still has the `layout` it was built with."""
    if module.network is not network or layout_of(network) != layout:
        return False
    modes = {m: m.training for m in module.modules()}
    with seeded("shortcuts"):
        images, logits = (
            torch.randn(2, *network.input_shape),
            torch.randn(2, network.head.out_features),
        )
        before = images.clone(), logits.clone()
        vars(network)["forward"] = lambda given: logits if given is images else None
        try:
            is_passed_on = module.eval()(images) is logits
        except Exception:  # it does more with the network than to call it
            return False
        finally:
            del vars(network)["forward"]
            for layer, training in modes.items():
                layer.training = training
    return is_passed_on and images.equal(before[0]) and logits.equal(before[1])


def _spread(count: int) -> list[int]:
    return torch.linspace(0, count - 1, min(count, TRIAL_IMAGES)).long().tolist()


def _is_same(one: nn.Module, other: nn.Module) -> bool:
    if layout_of(one) != layout_of(other):
        return False
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(a.requires_grad == b.requires_grad and a.equal(b) for a, b in pairs)


def _is_same_loss(loss: Any, usual: Tensor, head: nn.Linear) -> bool:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        return False
    slopes = [torch.autograd.grad(x, head.weight, materialize_grads=True)[0] for x in (loss, usual)]
    return bool((slopes[0] - slopes[1]).norm() <= 1e-4 * slopes[1].norm()) and loss.allclose(usual)
