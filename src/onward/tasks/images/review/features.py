"""Features for a review, from weights that have not learnt the labels under review."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import UserError
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.data.cache import ImageCache
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.model.backbones import BUILT_IN, OWN
from onward.tasks.images.model.cpu_kernels import has_int8_kernels
from onward.tasks.images.model.encoding import INT8, Encoder
from onward.tasks.images.model.feature_store import KeyedRows
from onward.tasks.images.model.network import FrozenPrefix, Network, restore_network
from onward.tasks.images.preprocessing import Preprocessing

log = logging.getLogger(__name__)
BATCH = 1024
MEMORISED = (
    "This model's backbone was trained on some of these labels, so it may have learnt the wrong "
    "ones, which then go unseen. For a fair review, review a run with finetune=probe on a "
    "pretrained backbone."
)


@dataclass(frozen=True)
class Features:
    """On disk, in the feature cache, so that their number is not bounded by the memory."""

    rows: KeyedRows
    widths: list[int]
    chosen: Tensor | None = None
    """If given, place 0 is the first of these rows, and so on."""

    def batches(self, places: Tensor) -> Iterator[Tensor]:
        for part in (places if self.chosen is None else self.chosen[places]).split(BATCH):
            yield torch.stack([self.rows[place] for place in part.tolist()])


def fair_network(
    config: ImageConfig, checkpoint: Checkpoint, manifest: SplitManifest, images: list[ImageRecord]
) -> tuple[Network, list[str]]:
    """The run's own, or else its backbone as first published. With a note if neither is fair."""
    architecture = checkpoint.task["architecture"]
    history, present = getattr(manifest.splitter, "history", None), {p.digest for p in images}
    is_new = not config.model.weights or bool(history and not history.trained & present)
    is_fair = is_new and config.finetune.strategy == "probe"
    is_published = architecture["library"] not in (OWN, *BUILT_IN.values())
    if not is_fair and is_published and config.starts_trained:
        try:
            return Network(architecture | {"lora": None}, 1, pretrained=True).eval(), []
        except UserError as error:
            log.warning("The backbone's published weights are not at hand. %s", error.cause)
    own = restore_network(checkpoint.task, checkpoint.contents["state_dict"])
    return own, [] if is_fair else [MEMORISED]


def encoder_for(config: ImageConfig, network: Network, preprocessing: Preprocessing) -> Encoder:
    """As the run of these settings had it, as far as this machine allows."""
    device, precision = torch.device(config.trainer.accelerator), config.finetune.cache_precision
    if not (has_int8_kernels(device.type) if precision == INT8 else device.type == "cuda"):
        precision = "32-true"
    prefix, chunk = FrozenPrefix(network.num_features), config.finetune.cache_batch_size
    return Encoder(network.to(device), prefix, preprocessing, chunk, precision)


def features_of(
    config: ImageConfig, network: Network, cache: ImageCache, images: list[ImageRecord]
) -> Features:
    """A probe has left most of them in the cache."""
    encoder = encoder_for(config, network, cache.reader.preprocessing)

    def plain(image: ImageRecord) -> Tensor:
        return encoder.preprocessing.fit_pixels(cache[image])

    rows = encoder.rows(images, plain, int(config.finetune.cache_gb * 10**9))
    return Features(rows, network.widths)
