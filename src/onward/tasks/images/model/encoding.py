"""Running the frozen layers so that a picture's row has the same bits in any company."""

import hashlib
import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from onward.engine.console import track
from onward.engine.errors import UserError
from onward.tasks.images.model.feature_store import BYTES_A_VALUE, KeyedStore
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import FrozenPrefix, Network
from onward.tasks.images.preprocessing import Preprocessing

PART_BYTES = 2**27
PART_CHUNKS = 32  # a kill loses one part at most
HALVES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
Loaders = Mapping[int, Callable[[], Tensor]]
"""For each row's key, what gives its uint8 picture."""
Batch = tuple[int | None, ...]
"""The key in each place of a batch. None is padding."""


@dataclass
class Encoder:
    network: Network
    prefix: FrozenPrefix
    preprocessing: Preprocessing
    chunk: int
    """Kernels round by the batch size, so every batch has this one."""
    precision: str = "32-true"

    def store(self, loaders: Loaders, bound: int, rank: int = 0) -> KeyedStore:
        """With a row for each key. Only those that are not on disk are computed."""
        store = KeyedStore(self.key(self.preprocessing, self._trial[0]), self.prefix.width)
        store.open(set(loaders), bound)
        batches = self._batches([key for key in loaders if key not in store.places])
        length = self.chunks_a_part()
        parts = [batches[start : start + length] for start in range(0, len(batches), length)]
        for number, part in enumerate(parts[rank:] + parts[:rank], 1):  # ranks begin far apart
            title = f"Caching features, part {number} of {len(parts)}"
            keys = [key for batch in part for key in batch if key is not None]
            store.add(keys, partial(self._fill, loaders, part, title))
        return store

    def chunks_a_part(self) -> int:
        chunks = PART_BYTES // (self.chunk * self.prefix.width * BYTES_A_VALUE)
        return min(max(chunks, 1), PART_CHUNKS)

    def encode(self, pictures: list[Tensor]) -> Tensor:
        device, half = self.network.head.weight.device, HALVES.get(self.precision)
        batch = self.preprocessing.normalize(torch.stack(pictures).to(device))
        batch = batch.contiguous(memory_format=torch.channels_last)
        with self.network.evaluating(), torch.autocast(device.type, half, enabled=bool(half)):
            rows = self.prefix.start(self.network, batch).float().cpu()
        if half and not rows.isfinite().all():
            raise UserError(
                f"The frozen layers' output is not finite in {self.precision}.",
                "Add finetune.cache_precision=32-true.",
            )
        return rows

    def key(self, inputs: object, row: Tensor) -> str:
        """A digest of all that can change a bit of a row.

        One `row` stands for the backbone's code, which may change while its weights stay.
        """
        device = self.network.head.weight.device
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device), torch.get_float32_matmul_precision()
        else:
            hardware = platform.machine(), torch.backends.cpu.get_cpu_capability()
        facts = [inputs, self.prefix, self.chunk, self.precision, device.type, hardware]
        facts += [torch.get_num_threads(), torch.__version__]
        digest = hashlib.sha1(repr(facts).encode(), usedforsecurity=False)
        for tensor in (row, *_frozen_tensors(self.network, self.prefix.block)):
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    @cached_property
    def _trial(self) -> Tensor:
        """The rows of one picture of noise, from every place of a batch."""
        shape = 3, self.preprocessing.size, self.preprocessing.size
        noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        return self.encode([noise.to(torch.uint8)] * self.chunk)

    def _batches(self, keys: list[int]) -> list[Batch]:
        """Where kernels also round by the place in the batch, a key always gets the same place."""
        by_order = bool((self._trial == self._trial[0]).all())
        places = defaultdict(list)
        for number, key in enumerate(keys):
            places[(number if by_order else key) % self.chunk].append(key)
        return list(zip_longest(*(places[place] for place in range(self.chunk))))

    def _fill(self, loaders: Loaders, batches: list[Batch], title: str, rows: np.ndarray) -> None:
        size, done = self.preprocessing.size, 0
        blank = torch.zeros(3, size, size, dtype=torch.uint8)
        for batch in track(batches, title):
            output = self.encode([blank if key is None else loaders[key]() for key in batch])
            output = output[[key is not None for key in batch]]
            rows[done : done + len(output)] = output.numpy()
            done += len(output)


def _frozen_tensors(network: Network, block: str | None) -> Iterator[Tensor]:
    for layer in divide(network.backbone):
        if layer.name == block:
            return
        yield from layer.parameters()
        yield from (buffer for module in layer.modules for buffer in module.buffers(recurse=False))
