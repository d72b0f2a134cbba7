"""Running the frozen layers once for each view of a picture, instead of once an epoch."""

import hashlib
import platform
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor

from onward.engine.console import track
from onward.engine.resume.seeding import seeded
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.model.feature_sets import Rows, TrainingFeatures, ValidationFeatures
from onward.tasks.images.model.feature_store import BYTES_A_VALUE, FeatureStore
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import Network
from onward.tasks.images.model.prefix import FrozenPrefix

CHUNK = 16  # kernels round by the batch size, so rows are always computed in the same batches
PART_BYTES = 2**27
PART_CHUNKS = 32  # a kill loses one part at most


def bytes_needed(data: ImageData, prefix: FrozenPrefix, views: int) -> int:
    rows = len(data.picture_sets["train"]) * views + len(data.picture_sets["val"])
    return rows * prefix.width * BYTES_A_VALUE


class FeatureCache(Callback):
    """Exchanges the training and validation sets for the prefix's output, until epoch `until`."""

    def __init__(
        self, data: ImageData, prefix: FrozenPrefix, views: int, until: float, seed: int, bound: int
    ) -> None:
        self.data, self.prefix, self.views = data, prefix, views
        self.until, self.seed, self.bound = until, seed, bound
        self.uncached = data.train_dataloader().dataset
        self.rows: dict[tuple[str, int], Rows] = {}
        self.validation: ValidationFeatures | None = None
        self.expired = False

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """The first hook at which a resumed run has its weights."""
        if self.expired:
            return
        self.fill(pl_module.network, trainer.global_rank)
        train, val = self.data.picture_sets["train"], self.data.picture_sets["val"]
        views = [self.rows["train", view] for view in range(self.views)]
        self.validation = ValidationFeatures(val, self.rows["val", 0])
        self.data.datasets["train"] = TrainingFeatures(train, views, self.until, self.uncached)
        self.data.datasets["val"] = self.validation

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.expired = trainer.current_epoch >= self.until
        if self.validation is not None:
            self.validation.expired.value = self.expired

    def state_dict(self) -> dict[str, Any]:
        return {"expired": self.expired}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.expired = state_dict["expired"]

    def fill(self, network: Network, rank: int) -> None:
        """Map every view, computing what is not on disk."""
        if self.rows:
            return
        store = FeatureStore(self._key(network))
        store.make_room(bytes_needed(self.data, self.prefix, self.views), self.bound)
        chunks = PART_BYTES // (CHUNK * self.prefix.width * BYTES_A_VALUE)
        length = CHUNK * min(max(chunks, 1), PART_CHUNKS)
        wanted = [("val", 0), *(("train", view) for view in range(self.views))]
        counts = {split: len(pictures) for split, pictures in self.data.picture_sets.items()}
        jobs = [(*view, start) for view in wanted for start in range(0, counts[view[0]], length)]
        parts: dict[tuple[str, int, int], np.ndarray] = {}
        for split, view, start in jobs[rank:] + jobs[:rank]:  # each rank begins elsewhere
            indices = range(counts[split])[start : start + length]
            name = f"{split}-{start}" + (f"-view{view}-seed{self.seed}" if view else "")
            compute = partial(self._compute, network, split, view, indices)
            parts[split, view, start] = store.part(name, (len(indices), self.prefix.width), compute)
        self.rows = {view: Rows([parts[job] for job in jobs if job[:2] == view]) for view in wanted}

    def _compute(
        self, network: Network, split: str, view: int, indices: range, rows: np.ndarray
    ) -> None:
        count = len(self.data.picture_sets[split])
        job = f"Caching features: {split} {indices.start + 1}-{indices.stop} of {count}"
        for start in track(
            range(0, len(indices), CHUNK), job + (f", view {view + 1}" * bool(view))
        ):
            pictures = [self._picture(split, view, i) for i in indices[start : start + CHUNK]]
            with network.evaluating():
                batch = as_input(self.data, pictures, network)
                rows[start : start + CHUNK] = self.prefix.start(network, batch).cpu().numpy()

    def _picture(self, split: str, view: int, index: int) -> Tensor:
        pictures = self.data.picture_sets[split]
        if view == 0:
            return pictures.plain(index)
        with seeded(self.seed, "view", view, index):
            return pictures[index][0]

    def _key(self, network: Network) -> str:
        """A digest of all that can change a bit of a row."""
        device = network.head.weight.device
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device), torch.get_float32_matmul_precision()
        else:
            hardware = platform.machine(), torch.backends.cpu.get_cpu_capability()
        facts = [self.data.fingerprint, network.architecture, self.prefix, CHUNK]
        facts += [device.type, hardware, torch.get_num_threads(), torch.__version__]
        digest = hashlib.sha1(repr(facts).encode(), usedforsecurity=False)
        for tensor in _frozen_tensors(network, self.prefix.block):
            digest.update(tensor.detach().cpu().contiguous().numpy())
        return digest.hexdigest()


def as_input(data: ImageData, pictures: list[Tensor], network: Network) -> Tensor:
    batch = torch.stack(pictures).to(network.head.weight.device)
    return data.on_after_batch_transfer((batch, None), 0)[0]


def _frozen_tensors(network: Network, block: str | None) -> Iterator[Tensor]:
    for layer in divide(network.backbone):
        if layer.name == block:
            return
        yield from layer.parameters()
        yield from (buffer for module in layer.modules for buffer in module.buffers(recurse=False))
