"""Running the frozen layers once for each view of a picture, instead of once an epoch."""

import hashlib
import math
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from lightning import Callback, Trainer
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from onward.engine.cache import create_entry, is_intact, make_room, mark_used, seal, warn_of_damage
from onward.engine.console import track
from onward.engine.errors import UserError
from onward.engine.files import TEMPORARY_SUFFIX, cache_home, remove, replacing, writing
from onward.engine.resume.batch_source import BatchSource
from onward.engine.resume.seeding import seeded
from onward.tasks.images.data.datamodule import ImageData, PictureSet
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import FrozenPrefix, Network

CHUNK = 16  # kernels round by the batch size, so rows are always computed in the same batches
PART_BYTES = 2**27
PART_CHUNKS = 32  # a kill loses one part at most
BYTES_A_VALUE = 4
HALVES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_FIX = "Free some space, point ONWARD_CACHE at another folder, or set finetune.cache=false."


@dataclass(frozen=True)
class Rows:
    """One view of a split, as mapped parts of equal length (but for the last)."""

    parts: list[np.ndarray]

    def __getitem__(self, index: int) -> torch.Tensor:
        part, row = divmod(index, len(self.parts[0]))
        return torch.from_numpy(np.array(self.parts[part][row]))


class FeatureSet(Dataset[Any]):
    """Cycles through a picture's cached views by epoch. From epoch `until` on, uses `uncached`."""

    def __init__(
        self, pictures: PictureSet, views: list[Rows], until: float, uncached: Dataset[Any]
    ) -> None:
        self.pictures, self.views, self.until, self.uncached = pictures, views, until, uncached
        self.labels, self.describe, self.plain = pictures.labels, pictures.describe, pictures.plain
        self.epoch = 0

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached[index]
        return self.views[(self.epoch + index) % len(self.views)][index], self.labels[index]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.pictures.set_epoch(epoch)


class ResidentFeatureSet(FeatureSet, BatchSource):
    uncached: BatchSource

    def batch(self, indices: list[int], draws: np.ndarray) -> Any:
        if self.epoch >= self.until or not self.views:
            return self.uncached.batch(indices, draws)
        return default_collate([self[index] for index in indices])


def bytes_needed(data: ImageData, prefix: FrozenPrefix, views: int) -> int:
    rows = len(data.picture_sets["train"]) * views + len(data.picture_sets["val"])
    return rows * prefix.width * BYTES_A_VALUE


class FeatureCache(Callback):
    """Exchanges the training and validation sets for the prefix's output, until epoch `until`."""

    def __init__(
        self,
        data: ImageData,
        prefix: FrozenPrefix,
        views: int,
        until: float,
        seed: int,
        bound: int,
        chunk: int = CHUNK,
        precision: str = "32-true",
    ) -> None:
        self.data, self.prefix, self.views = data, prefix, views
        self.until, self.seed, self.bound = until, seed, bound
        self.chunk, self.precision = chunk, precision
        self.uncached = {"train": data.train_dataloader().dataset, "val": data.datasets["val"]}
        self.rows: dict[str, list[Rows]] = {"train": [], "val": []}
        self.expired = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Loaders may be made before a resumed run has its weights, so the rows follow later."""
        for split, views in self.rows.items():
            pictures, uncached = self.data.picture_sets[split], self.uncached[split]
            kind = ResidentFeatureSet if isinstance(uncached, BatchSource) else FeatureSet
            self.data.datasets[split] = kind(pictures, views, self.until, uncached)

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        self.expired = checkpoint["epoch"] >= self.until

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self.expired:
            self.fill(pl_module.network, trainer.global_rank)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.until < math.inf:
            self.data.datasets |= {split: self.data.picture_sets[split] for split in self.rows}

    def fill(self, network: Network, rank: int) -> None:
        """Map every view, computing what is not on disk."""
        if self.rows["val"]:
            return
        store = FeatureStore(self._key(network))
        store.make_room(bytes_needed(self.data, self.prefix, self.views), self.bound)
        views = {"train": range(self.views), "val": range(1)}
        jobs = [(s, view, part) for s in views for view in views[s] for part in self._parts(s)]
        mapped = {}
        for number, job in enumerate(jobs[rank:] + jobs[:rank], 1):  # each rank begins elsewhere
            split, view, part = job
            name = f"{split}-{part.start}" + (f"-view{view}-seed{self.seed}" if view else "")
            pictures = (self._picture(split, view, index) for index in part)
            shown = track(pictures, f"Caching features, part {number} of {len(jobs)}", len(part))
            compute = partial(self._compute, network, shown)
            mapped[job] = store.part(name, (len(part), self.prefix.width), compute)
        for split, numbers in views.items():
            for view in numbers:
                self.rows[split].append(Rows([mapped[split, view, p] for p in self._parts(split)]))

    def _parts(self, split: str) -> list[range]:
        chunks = PART_BYTES // (self.chunk * self.prefix.width * BYTES_A_VALUE)
        length = self.chunk * min(max(chunks, 1), PART_CHUNKS)
        indices = range(len(self.data.picture_sets[split]))
        return [indices[start : start + length] for start in indices[::length]]

    def _compute(self, network: Network, pictures: Iterator[Tensor], rows: np.ndarray) -> None:
        done, half = 0, HALVES.get(self.precision)
        mixed = torch.autocast(network.head.weight.device.type, half, enabled=bool(half))
        with network.evaluating(), mixed:
            while chunk := list(islice(pictures, self.chunk)):
                output = self.prefix.start(network, as_input(self.data, chunk, network))
                rows[done : done + self.chunk] = output.float().cpu().numpy()
                done += self.chunk
        if half and not np.isfinite(rows).all():
            raise UserError(
                f"The frozen layers' output is not finite in {self.precision}.",
                "Add finetune.cache_precision=32-true.",
            )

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
        facts = [self.data.fingerprint, network.architecture, self.prefix, self.chunk]
        facts += [self.precision] if self.precision in HALVES else []
        facts += [device.type, hardware, torch.get_num_threads(), torch.__version__]
        digest = hashlib.sha1(repr(facts).encode(), usedforsecurity=False)
        # One row stands for the backbone's code, which may change while its weights stay.
        first = self._picture("val", 0, 0)
        with network.evaluating():
            row = self.prefix.start(network, as_input(self.data, [first], network))
        for tensor in (row, *_frozen_tensors(network, self.prefix.block)):
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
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


class FeatureStore:
    """One key's parts. Any number of ranks and runs may fill and read it at once."""

    def __init__(self, key: str) -> None:
        self.folder = cache_home() / "features" / key

    def make_room(self, needed: int, bound: int) -> None:
        """Delete the least recently used keys until `needed` bytes fit under `bound`."""
        with writing(self.folder, _FIX):
            create_entry(self.folder)
            mark_used(self.folder)
            make_room(bound - needed, keep=self.folder)

    def part(
        self, name: str, shape: tuple[int, int], fill: Callable[[np.ndarray], None]
    ) -> np.ndarray:
        """Map a part, after having `fill` write its rows if it is missing or damaged."""
        path = self.folder / f"{name}.f32"
        with writing(self.folder, _FIX), FileLock(self.folder / f"{name}.lock"):
            if not is_intact(path):
                self._write(path, np.empty(shape, dtype=np.float32), fill)
            # NumPy's map keeps a descriptor, and macOS allows 256. Only a shared map closes it.
            try:
                rows = torch.from_file(str(path), True, math.prod(shape), dtype=torch.float32)
            except RuntimeError as error:
                raise OSError(str(error)) from error
            return rows.view(shape).numpy()

    def _write(self, path: Path, rows: np.ndarray, fill: Callable[[np.ndarray], None]) -> None:
        if path.exists():
            warn_of_damage(path)
        for leftover in self.folder.glob(f".{path.name}.*{TEMPORARY_SUFFIX}"):
            remove(leftover)
        fill(rows)
        with replacing(path) as temporary:
            temporary.write_bytes(rows.data)
            seal(temporary)
