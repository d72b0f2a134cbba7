"""Turning an error from deep inside a library into a cause and a fix."""

import errno
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from onward.engine.diagnose.classics import CLASSICS
from onward.engine.errors import OnwardError, UserError
from onward.engine.hardware.memory import is_out_of_memory

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
FRAME = re.compile(r'File "([^"<]+)", line (\d+)')
# torch passes a loader worker's error on as text, if it cannot make that class from one string.
OURS_FROM_A_WORKER = re.compile(r"onward\.engine\.errors\.(\w+): (.*)\nFix: (.*)", re.DOTALL)


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Its frames would keep a failed loader's workers alive, and the exit would wait for them.
        traceback.clear_frames(error.__traceback__)
        if (explained := explain(error)) and explained is not error:
            raise explained from error
        raise


def explain(error: Exception) -> OnwardError | None:
    """None for an error that we do not know, which should keep its traceback."""
    if isinstance(error, OnwardError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return OnwardError(
            f"Could not write {error.filename or 'to the disk'}: {error.strerror}. "
            "Every earlier checkpoint is intact.",
            "Free some space on that disk or move the run folder to another, then continue.",
        )
    text = f"{type(error).__name__}: {error}"
    if ours := OURS_FROM_A_WORKER.search(text):
        return (UserError if ours[1] == "UserError" else OnwardError)(ours[2], ours[3].strip())
    if is_out_of_memory(error):  # `train` has its own advice, with a whole command
        return OnwardError(
            f"Out of memory: {text.splitlines()[0]}{whereabouts(error)}",
            "Raise trainer.accumulate_grad_batches, which computes the same batch in smaller "
            "parts, or choose a smaller model or data.image_size.",
        )
    whole = "".join(traceback.format_exception(error))
    for classic in CLASSICS:
        if (found := re.search(classic.pattern, text)) and re.search(classic.during, whole):
            cause = classic.cause.format_map(found.groupdict())
            return classic.kind(cause + whereabouts(error), classic.fix)
    return None


def whereabouts(error: BaseException) -> str:
    """A line that names the innermost code that is neither a library's nor the engine's."""
    frames = FRAME.findall("".join(traceback.format_exception(error, chain=False)))
    own = [
        f"{file}:{line}"
        for file, line in frames
        if not file.startswith(LIBRARIES) and not re.search(r"onward/(engine|commands)/", file)
    ]
    return f"\nIt happened at {own[-1]}." if own else ""
