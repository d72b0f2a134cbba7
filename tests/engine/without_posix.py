"""Onward's command, without the names and the syncs that Windows lacks.

Loader workers are spawned, and import this file as their main module. The other differences of
Windows are not imitated: its paths, its own locks, and that an open file cannot be replaced.
"""

import errno
import fcntl
import multiprocessing
import os
import select
import signal
import sys

# These choose their code by the platform's name, which stays as it is.
import psutil  # noqa: F401

if "--help" not in sys.argv:
    import multiprocessing.resource_tracker

    import torch._dynamo  # noqa: F401

MISSING = {
    signal: "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGPIPE SIGCONT SIGSTOP SIGQUIT SIGALRM pthread_kill",
    os: "fork register_at_fork lockf F_TEST F_TLOCK sched_getaffinity sched_setaffinity "
    "getpgid getpgrp killpg setsid pread pwrite fdatasync getloadavg",
    select: "poll epoll",
}
open_descriptor, fsync = os.open, os.fsync


def open_files_only(path, flags, *more, **options):
    # shutil.rmtree opens folders too, but only where the platform can.
    if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"].startswith("onward"):  # noqa: PTH112
        raise PermissionError(errno.EACCES, "Permission denied", path)
    return open_descriptor(path, flags, *more, **options)


def sync_written_only(descriptor):
    is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    if is_read_only:
        raise OSError(errno.EBADF, "Bad file descriptor")
    fsync(descriptor)


for module, names in MISSING.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(fcntl=None, resource=None)
os.open, os.fsync = open_files_only, sync_written_only

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    from onward.cli import main

    sys.exit(main())
