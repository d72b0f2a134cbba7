"""The lock on a run's folder.

It is freed however its process ends, no loader worker keeps it, and asking about it does not take
it. POSIX has such a lock. On Windows filelock holds one, and a record says which process has it.
"""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from onward.engine.hardware.world import ProcessId

NATIVE_LOCK = ".lock-held"
"""filelock's file, beside the record. filelock removes it itself."""


@contextmanager
def holding(file: BinaryIO) -> Iterator[None]:
    """Lock a file that is open for appending. If it is taken, the error is EAGAIN or EACCES."""
    if hasattr(os, "lockf"):
        # Unlike filelock's flock, it is not inherited by forked workers, which may outlive us.
        os.lockf(file.fileno(), os.F_TLOCK, 0)
        yield  # closing the file frees it
        return
    from filelock import FileLock, Timeout

    try:
        held = FileLock(Path(file.name).with_name(NATIVE_LOCK)).acquire(timeout=0.2)
    except Timeout:
        raise OSError(errno.EAGAIN, "the lock is taken") from None
    with held:
        file.truncate(0)
        file.write(json.dumps(asdict(ProcessId.own())).encode())
        file.flush()
        try:
            yield
        finally:
            file.truncate(0)


def is_held(path: Path) -> bool:
    """Never of this process's own lock: on POSIX, asking would free it."""
    try:
        with path.open("rb") as file:
            if hasattr(os, "lockf"):
                os.lockf(file.fileno(), os.F_TEST, 0)
            else:
                with suppress(ValueError, TypeError):  # no record
                    return ProcessId(**json.load(file)).is_here()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
