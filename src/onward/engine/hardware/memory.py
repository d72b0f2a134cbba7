"""How much memory a device has left, and knowing when it has run out."""

import gc
import logging
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from onward.engine.hardware.allocator import GLIBC
from onward.engine.hardware.cores import cgroup_memory
from onward.engine.hardware.devices import describe_device
from onward.engine.hardware.world import World

log = logging.getLogger(__name__)
HEADROOM = 0.1  # for fragmentation, and for batches heavier than those tried
OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "Cannot allocate memory", "std::bad_alloc"),
    *("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"),
    "could not create a primitive\n",  # oneDNN; other faults go on with "descriptor"
)
SHARED_MEMORY = Path("/dev/shm")
BATCHES_A_WORKER = 6
"""Two prefetched and one being built, for the training loader and for the validation loader."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError | OSError)
        and any(words in f"{error}\n" for words in OUT_OF_MEMORY)
    )


def release_memory() -> None:
    gc.collect()
    if GLIBC:
        GLIBC.malloc_trim(0)
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def free_bytes(device: torch.device, ranks_on_host: int) -> int:
    """What this process may still take."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free, allowed - torch.cuda.memory_reserved(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    process = psutil.Process()
    used = process.memory_info()
    rooms = [psutil.virtual_memory().available // ranks_on_host]
    rooms += [limit // ranks_on_host - used.rss for limit in cgroup_memory()]
    if sys.platform == "linux":
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                rooms.append(limit - taken)
    return min(rooms)


@contextmanager
def short_of_memory(device: torch.device, ranks_on_host: int, kept_back: int) -> Iterator[None]:
    """Reserve `kept_back` bytes and some headroom. Using more than the rest raises an error."""
    free = max(0, free_bytes(device, ranks_on_host))
    with ExitStack() as undo:
        if device.type == "cpu" and sys.platform == "linux":
            # Without a limit, Linux grants any request and kills the process when it is used.
            process = psutil.Process()
            before = process.rlimit(psutil.RLIMIT_DATA)
            undo.callback(process.rlimit, psutil.RLIMIT_DATA, before)
            limit = process.memory_info().data + free
            limit = limit if before[0] == psutil.RLIM_INFINITY else min(limit, before[0])
            process.rlimit(psutil.RLIMIT_DATA, (limit, before[1]))
        ballast = torch.empty(kept_back + int(HEADROOM * free), dtype=torch.uint8, device=device)
        yield
        del ballast


class DeviceReport(Callback):
    """Logs each rank's device and memory after the first step; for a CPU, to run.log only."""

    def __init__(self, world: World) -> None:
        self.world, self._first_step, self._logged = world, 0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._logged or trainer.global_step == self._first_step:
            return
        self._logged, device = True, trainer.strategy.root_device
        level = logging.DEBUG if device.type == "cpu" else logging.INFO
        lines = self.world.all_gather(f"on {socket.gethostname()}: {describe_device(device)}")
        for rank, line in enumerate(lines):
            log.log(level, "Rank %d %s.", rank, line)


def workers_that_fit(workers: int, batch_bytes: int, folder: Path = SHARED_MEMORY) -> int:
    """`workers`, or as many as have room for their batches. The count never changes a result."""
    if not workers or not folder.is_dir():
        return workers
    free = shutil.disk_usage(folder).free
    fitting = min(workers, free // (BATCHES_A_WORKER * batch_bytes))
    if fitting < workers:
        needed = workers * BATCHES_A_WORKER * batch_bytes // 10**6
        lack = f"{free // 10**6} MB free and {workers} loader workers need {needed} MB"
        fix = "Enlarge it (for Docker, --shm-size=8g) to use them all."
        log.warning("%s has %s, so %d are used. %s", folder, lack, fitting, fix)
    return fitting
