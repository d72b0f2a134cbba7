"""Running the frozen layers so that an image's features do not depend on its batch."""

import hashlib
import math
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import zip_longest
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from onward.engine.budget import OutOfTime
from onward.engine.console import Tally
from onward.engine.errors import UserError
from onward.engine.resume.seeding import derive_seed
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.model import cpu_kernels
from onward.tasks.images.model.feature_store import BYTES_A_VALUE, KeyedRows, KeyedStore
from onward.tasks.images.model.layers import divide
from onward.tasks.images.model.network import FrozenPrefix, Network
from onward.tasks.images.preprocessing import Preprocessing, memory_format

PART_BYTES = 2**27
PART_CHUNKS = 32  # a kill loses one part at most
INT8 = "int8"
HALVES = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
Loaders = Mapping[int, Callable[[], Tensor]]
"""For each row's key, what gives its uint8 image."""
Batch = tuple[int | None, ...]
"""The key in each place of a batch. None is padding."""
_known_trials: WeakKeyDictionary[Network, dict[str, dict[bool, Tensor]]] = WeakKeyDictionary()
"""By `Encoder.key`. They take seconds on a CPU, and a run needs those of its model search again."""


@dataclass
class Encoder:
    network: Network
    prefix: FrozenPrefix
    preprocessing: Preprocessing
    chunk: int
    """Kernels round by the batch size, so every batch has this one."""
    precision: str = "32-true"
    """`int8` is for training images only, so that scores are those of the float model."""
    deadline: float = math.inf
    """By `time.time`. A pass that is not done by then raises OutOfTime."""
    times: dict[bool, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The seconds that each batch took, by whether it was in 8 bits."""

    def pace(self, training: bool) -> float:
        """The seconds that an image has taken of late. The first batch is slow, and left out."""
        way = training and self.precision == INT8
        while len(self.times[way]) < 2:
            self._timed(self._noise(), way)
        return statistics.mean(self.times[way][1:][-PART_CHUNKS:]) / self.chunk

    def row_key(self, key: int, training: bool) -> int:
        """An image's 8-bit row is not its float row."""
        return derive_seed(key, INT8) if training and self.precision == INT8 else key

    def store(
        self, loaders: Loaders, bound: int, rank: int = 0, training: Collection[int] = ()
    ) -> KeyedStore:
        """With a row for each key. Only those that are not on disk are computed."""
        store = KeyedStore(self._store_key, self.prefix.width)
        store.open(set(loaders), bound)
        parts, length = [], self.chunks_a_part()
        for kind in (True, False):
            keys = [k for k in loaders if k not in store.places and (k in training) == kind]
            batches = self._batches(keys, kind)
            parts += [(kind, batches[at : at + length]) for at in range(0, len(batches), length)]
        parts = parts[rank:] + parts[:rank]  # ranks begin apart
        images = sum(key is not None for _, part in parts for batch in part for key in batch)
        with Tally("Caching features", images, "images") as tally:
            for kind, part in parts:
                keys = [key for batch in part for key in batch if key is not None]
                before = tally.done
                store.add(keys, partial(self._fill, loaders, part, kind, tally))
                tally.show(before + len(keys))  # another rank may have made this part
        return store

    def rows(
        self, images: Sequence[ImageRecord], plain: Callable[[ImageRecord], Tensor], bound: int
    ) -> KeyedRows:
        """Of unaugmented images. They are the rows that a run on these splits reads."""
        keys = [self.row_key(image.digest, image.split == "train") for image in images]
        loaders = {key: partial(plain, p) for key, p in zip(keys, images, strict=True)}
        training = {key for key, p in zip(keys, images, strict=True) if p.split == "train"}
        return self.store(loaders, bound, training=training).rows(keys)

    def missing(self, images: Sequence[ImageRecord]) -> int:
        """How many of them `rows` would have to compute."""
        keys = {self.row_key(image.digest, image.split == "train") for image in images}
        return len(keys - KeyedStore(self._store_key, self.prefix.width).has(keys))

    def chunks_a_part(self) -> int:
        chunks = PART_BYTES // (self.chunk * self.prefix.width * BYTES_A_VALUE)
        return min(max(chunks, 1), PART_CHUNKS)

    def encode(self, images: list[Tensor], training: bool = False) -> Tensor:
        device, half = self.network.device, HALVES.get(self.precision)
        batch = self.preprocessing.normalize(torch.stack(images).to(device))
        batch = batch.contiguous(memory_format=memory_format())
        with self.network.evaluating(), ExitStack() as modes:
            modes.enter_context(torch.autocast(device.type, half, enabled=bool(half)))
            if self.precision == INT8:
                modes.enter_context(cpu_kernels.class_token_only(self.network))
                modes.enter_context(cpu_kernels.with_forwards(self._int8 if training else {}))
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
        device = self.network.device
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
    def _int8(self) -> dict[nn.Module, cpu_kernels.Int8Linear]:
        return cpu_kernels.int8_forwards(self.network.blocks().values())

    @cached_property
    def _store_key(self) -> str:
        rows = torch.cat([trial[0] for trial in self._trials.values()])
        return self.key(self.preprocessing, rows)

    @cached_property
    def _trials(self) -> dict[bool, Tensor]:
        """For each way to encode, the rows of one image of noise from every place of a batch."""
        ways = (False, True) if self.precision == INT8 else (False,)
        known = _known_trials.setdefault(self.network, {})
        if (key := self.key((self.preprocessing, self.network), torch.empty(0))) not in known:
            known[key] = {way: self._timed(self._noise(), way) for way in ways}
        return known[key]

    def _noise(self) -> list[Tensor]:
        shape = 3, *self.preprocessing.shape
        noise = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        return [noise.to(torch.uint8)] * self.chunk

    def _timed(self, images: Iterable[Tensor], training: bool) -> Tensor:
        started = time.monotonic()
        rows = self.encode(list(images), training)
        self.times[training and self.precision == INT8].append(time.monotonic() - started)
        return rows

    def _batches(self, keys: list[int], training: bool) -> list[Batch]:
        """Where kernels also round by the place in the batch, a key always gets the same place."""
        trial = self._trials.get(training, self._trials[False])
        by_order = bool((trial == trial[0]).all())
        places = defaultdict(list)
        for number, key in enumerate(keys):
            places[(number if by_order else key) % self.chunk].append(key)
        return list(zip_longest(*(places[place] for place in range(self.chunk))))

    def _fill(
        self, loaders: Loaders, batches: list[Batch], training: bool, tally: Tally, rows: np.ndarray
    ) -> None:
        blank, done = torch.zeros(3, *self.preprocessing.shape, dtype=torch.uint8), 0
        for batch in batches:
            if time.time() > self.deadline:
                raise OutOfTime
            images = (blank if key is None else loaders[key]() for key in batch)
            output = self._timed(images, training)
            output = output[[key is not None for key in batch]]
            rows[done : done + len(output)] = output.numpy()
            done += len(output)
            tally.show(tally.done + len(output))


def _frozen_tensors(network: Network, block: str | None) -> Iterator[Tensor]:
    for layer in divide(network.backbone):
        if layer.name == block:
            return
        yield from layer.parameters()
        yield from (buffer for module in layer.modules for buffer in module.buffers(recurse=False))
