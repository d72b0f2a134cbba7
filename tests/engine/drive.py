"""Onward's command, on a disk that behaves like Google Drive's FUSE mount or like NFS.

It has no hard links, modes or folder syncs, and keeps a deleted file while that is open. It prints
a line for each checkpoint that is copied.
"""

import errno
import os
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem

from onward.cli import main

fsync, unlink, copyfile = os.fsync, os.unlink, shutil.copyfile
put_file = AbstractFileSystem.put_file


def refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


def sync_files_only(descriptor):
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        raise OSError(errno.EINVAL, "Invalid argument")
    fsync(descriptor)


def unlink_when_closed(path, **where):
    for descriptor in range(3, 100):
        with suppress(OSError):
            if not where and os.path.samestat(os.fstat(descriptor), os.lstat(path)):
                return Path(path).rename(Path(path).with_name(f".nfs{descriptor}"))
    return unlink(path, **where)


def counted(copy):
    def counted_copy(*arguments, **options):
        if ".ckpt" in str(arguments[-2]):
            os.write(1, f"copied to {arguments[-1]}\n".encode())
        return copy(*arguments, **options)

    return counted_copy


if __name__ == "__main__":
    os.link = os.chmod = os.utime = refuse
    os.fsync, os.unlink, shutil.copyfile = sync_files_only, unlink_when_closed, counted(copyfile)
    AbstractFileSystem.put_file = counted(put_file)
    sys.exit(main())
