"""Streams that keep their own place in a `state_dict`, as torchdata's and litdata's loaders do."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import get_worker_info

from onward.engine.resume.lightning_internals import stop_workers
from onward.engine.resume.seeding import seed_host
from onward.engine.torch_internals import around_worker_fetches

log = logging.getLogger(__name__)
Place = dict[str, Any]


def keeper_of(source: Any) -> Any:
    """The loader or its data set, whichever has a state that this process can see."""
    dataset: Any = None if getattr(source, "num_workers", 0) else getattr(source, "dataset", None)
    for holder in (source, dataset):
        if hasattr(holder, "load_state_dict"):
            # litdata's data sets must be told their place, which only litdata's loader knows.
            needs = inspect.signature(holder.state_dict).parameters.values()
            if all(p.default is not p.empty or p.kind.name.startswith("VAR") for p in needs):
                return holder
    return None


class OwnPlace:
    """A place is the last state that a resume can rely on, and a count of the batches since."""

    def __init__(self, source: Any) -> None:
        self.source, self.keeper = source, keeper_of(source)
        self.workers = WorkerSeeds(getattr(source, "num_workers", 0))
        if self.workers.count:
            self.workers.start_worker, source.worker_init_fn = source.worker_init_fn, self.workers
        if hasattr(source, "next_iter_state"):  # torchdata's: what a data module has loaded
            source.next_iter_state = None
            source.load_state_dict({})
        self._place: Place = {}
        self.before: dict[int, Place] = {}
        """Before each of the latest batches. Lightning reads one ahead."""

    @property
    def covers_data_set(self) -> bool:
        """torchdata's loader has a state even if its data set has none."""
        return not _lacks_data_set(self._place["state"])

    def open(
        self, epoch: int, seed: int, is_cut: bool, saved: Place | None, done: int
    ) -> tuple[Iterator[Any], int]:
        """The epoch's batches from `saved` on, and the number of the first one."""
        if saved and len(saved.get("taken", self.workers.taken)) != self.workers.count:
            log.warning("num_workers has changed, so the stream starts anew. This is not exact.")
            saved = None
        if is_cut and self._place and getattr(self.source, "persistent_workers", False):
            saved = saved or self._place  # they have read past the cut, which no state shows
        within = saved if saved and saved["epoch"] == epoch else {}
        self._epoch, self._number = epoch, done - within.get("batches_since", done)
        if self.workers.count and saved:
            stop_workers(self.source)
        self.workers.begin(seed, within.get("taken"), _found(saved, "fetcher_ended"))
        if saved:  # also between epochs: a stream may go on where the epoch before left it
            if hasattr(self.source, "restore"):  # or litdata's next state names its first epoch
                self.source.dataset.set_epoch(saved["state"]["current_epoch"])
            self.keeper.load_state_dict(copy.deepcopy(saved["state"]))
            if not (within or saved["has_ended"]) and self.keeper is self.source:
                iter(self.source)  # what is left of that epoch
        if hasattr(self.source, "restore") and not self._number:
            self.source.restore = False  # litdata clears it only when it is read past its end
        batches = iter(self.source)
        # Asked before its first batch, litdata would spoil the state that it has been given.
        place = within or self._place_of(self.keeper.state_dict(), has_ended=False)
        self._keep(place | {"batches_since": 0})
        return batches, self._number

    def move_on(self, has_ended: bool, is_last: bool) -> None:
        place = self._place
        if not has_ended:
            self._number += 1
            self.workers.count_batch()
            place = place | {"batches_since": place["batches_since"] + 1}
        state = self.keeper.state_dict()
        is_of_use = (has_ended or is_last or _is_complete(state)) and not _lacks_data_set(state)
        self._keep(self._place_of(state, has_ended) if is_of_use else place)

    def _place_of(self, state: Any, has_ended: bool) -> Place:
        place = {"state": copy.deepcopy(state), "epoch": self._epoch, "has_ended": has_ended}
        return place | {"taken": list(self.workers.taken), "batches_since": 0}

    def _keep(self, place: Place) -> None:
        self._place = self.before[self._number] = place
        self.before.pop(self._number - 3, None)


class WorkerSeeds:
    """A `worker_init_fn`. It seeds each batch from how many its worker has made in this epoch.

    A loader's state leaves out the random state of its workers.
    """

    start_worker: Callable[[int], None]

    def __init__(self, count: int) -> None:
        self.count, self.taken = count, [0] * count
        """How many of each worker's batches the loader has given."""
        # In shared memory, as persistent workers are not started again for a new epoch.
        shared = torch.zeros(4, count, dtype=torch.int64).share_memory_()
        self._seed, self._first, self._made, self._has_ended = shared

    def begin(self, seed: int, taken: list[int] | None, have_ended: list[bool]) -> None:
        self.taken = list(taken or [0] * self.count)
        self._seed[:], self._first[:] = seed, torch.tensor(self.taken)
        self._has_ended[:] = torch.tensor(have_ended[: self.count] or False)

    def count_batch(self) -> None:
        """Workers take turns until they run out, so it came from the one that is most behind."""
        made = self._made.tolist()
        if ahead := [worker for worker, taken in enumerate(self.taken) if made[worker] > taken]:
            self.taken[min(ahead, key=self.taken.__getitem__)] += 1

    def __call__(self, worker: int) -> None:
        self.start_worker(worker)
        if get_worker_info():  # litdata's workers may be threads
            around_worker_fetches(lambda: self._begin(worker), lambda: self._making(worker))

    def _begin(self, worker: int) -> bool:
        self._own_seed, self._made[worker] = int(self._seed[worker]), self._first[worker]
        seed_host(self._own_seed, worker)
        has_ended, self._has_ended[worker] = bool(self._has_ended[worker]), False
        return has_ended

    @contextmanager
    def _making(self, worker: int) -> Iterator[None]:
        seed_host(self._own_seed, worker, int(self._made[worker]))
        yield
        self._made[worker] += 1


def _is_complete(state: Any) -> bool:
    if any(_found(state, "_steps_since_snapshot")):
        return False  # torchdata would catch up by itself, with other random numbers
    # litdata's plain CombinedStreamingDataset forgets which worker drew from which data set.
    is_mixed = any(isinstance(n, dict) and len(n) > 1 for n in _found(state, "num_samples_yielded"))
    return not is_mixed or bool(_found(state, "num_cycles") or _found(state, "mixer"))


def _lacks_data_set(state: Any) -> bool:
    parts = _found(state, "dataset_state") + _found(state, "dataset_iter_state")
    return bool(parts) and all(part is None for part in parts)


def _found(state: Any, key: str) -> list[Any]:
    """At any depth. torchdata's state has an entry for each worker, in their order."""
    if not isinstance(state, dict):
        return []
    return [state[key]] if key in state else [v for one in state.values() for v in _found(one, key)]
