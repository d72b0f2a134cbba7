"""Loader workers hand batches over through /dev/shm, which a container often keeps tiny."""

import logging
import shutil
from pathlib import Path

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
BATCHES_A_WORKER = 6
"""Two prefetched and one being built, for the training loader and for the validation loader."""


def workers_that_fit(workers: int, batch_bytes: int, folder: Path = SHARED_MEMORY) -> int:
    """`workers`, or as many as have room for their batches. The count never changes a result."""
    if not workers or not folder.is_dir():
        return workers
    free = shutil.disk_usage(folder).free
    fitting = min(workers, free // (BATCHES_A_WORKER * batch_bytes))
    if fitting < workers:
        log.warning(
            "%s has %d MB free and %d loader workers need %d MB, so %d are used. "
            "Enlarge it (for Docker, --shm-size=8g) to use them all.",
            folder,
            free // 10**6,
            workers,
            workers * BATCHES_A_WORKER * batch_bytes // 10**6,
            fitting,
        )
    return fitting
