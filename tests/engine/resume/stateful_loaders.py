"""A script that trains from torchdata's or litdata's loader, on rows with random noise."""

import os
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tests.script import Net, fit_with_crashes

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

ROWS, BATCH = 37, 4


def augmented(index):
    """The row's number, and noise from each of the three global generators."""
    noise = [torch.rand(()).item(), random.random(), np.random.rand()]
    return torch.tensor([index, *noise], dtype=torch.float32)


class Table(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return augmented(index)


class Stream(IterableDataset):
    """Splits itself by rank and by worker. The first worker runs out well before the others."""

    def share(self):
        group, worker = torch.distributed, get_worker_info()
        rank, ranks = (
            (group.get_rank(), group.get_world_size()) if group.is_initialized() else (0, 1)
        )
        rows = list(range(ROWS - ROWS % ranks))[rank::ranks]
        if worker is None:
            return rows
        return rows[5:][worker.id - 1 :: worker.num_workers - 1] if worker.id else rows[:5]

    def __iter__(self):
        return map(augmented, random.sample(self.share(), len(self.share())))


class StreamWithState(Stream):
    """Rewinds itself at its end, and takes another order each time."""

    def __init__(self):
        self.place = np.zeros(2, int)

    def __iter__(self):
        rows = np.random.default_rng(self.place[0]).permutation(self.share())
        for index in rows[self.place[1] :]:
            self.place[1] += 1
            yield augmented(index)
        self.place[:] = self.place[0] + 1, 0

    def state_dict(self):
        return {"place": self.place.tolist()}

    def load_state_dict(self, state):
        self.place = np.array(state["place"])


def write_chunks(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=5)
    for index in range(ROWS):
        cache[index] = index
    cache.done()
    cache.merge()


def torchdata(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset(), BATCH, **options)


def litdata(folder="chunks", shuffle=True, drop_last=None, copies=1, **options):
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset

    first, *others = parts = [
        StreamingDataset(folder, shuffle=shuffle, drop_last=drop_last, transform=augmented, seed=n)
        for n in range(copies)
    ]
    dataset = CombinedStreamingDataset(parts) if others else first
    return StreamingDataLoader(dataset, batch_size=BATCH, **options)


WORKERS = {"num_workers": 2}
KEPT = WORKERS | {"persistent_workers": True}
LOADERS = {
    "torchdata, a table": partial(torchdata, Table, shuffle=True, **WORKERS),
    "torchdata, no workers": partial(torchdata, StreamWithState),
    "torchdata, workers": partial(torchdata, StreamWithState, **WORKERS),
    "torchdata, persistent workers": partial(torchdata, StreamWithState, **KEPT),
    "torchdata, few snapshots": partial(
        torchdata, StreamWithState, snapshot_every_n_steps=3, **WORKERS
    ),
    "torchdata, a stream with no state": partial(torchdata, Stream, **WORKERS),
    "litdata, no workers": litdata,
    "litdata, workers": partial(litdata, **WORKERS),
    "litdata, persistent workers": partial(litdata, **KEPT),
    "litdata, combined": partial(litdata, copies=2, **WORKERS),
}


class Reader(Net):
    """It notes the rows of each batch."""

    def __init__(self, loader, crash_at=None):
        super().__init__(crash_at)
        self.loader, self.rows = loader, []

    def train_dataloader(self):
        return LOADERS[self.loader]()

    def training_step(self, batch, batch_idx):
        loss = super().training_step((batch / ROWS, batch[:, 1:2]), batch_idx)
        self.rows.append(batch[:, 0].tolist())
        return loss


if __name__ == "__main__":  # under torchrun
    for name in sys.argv[1:]:
        for folder, crashes in (("whole", []), ("run", [(0, 2), (1, 0), (1, 3), (2, 1)])):
            fit_with_crashes(
                Path(name, folder), crashes, lambda: {"devices": 2}, partial(Reader, name)
            )
