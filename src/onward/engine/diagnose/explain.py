"""Classic errors, said in the user's terms."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from onward.engine.errors import OnwardError


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OnwardError(
            f"Could not write {error.filename or 'to the disk'}: {error.strerror}. "
            "Every earlier checkpoint is intact.",
            "Free some space on that disk or move the run folder to another, then continue.",
        ) from error
