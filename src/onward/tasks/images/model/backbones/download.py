"""What to tell the user when a model cannot be fetched."""

from collections.abc import Iterator
from contextlib import contextmanager

from onward.engine.errors import OnwardError, UserError


@contextmanager
def fetching(name: str, cache_variable: str) -> Iterator[None]:
    """Turn a failed download into one message. HTTP clients share no common exception."""
    try:
        yield
    except (OnwardError, MemoryError):
        raise
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Could not load the pretrained model {name}: {reason}",
            "Check the name, the connection (HTTPS_PROXY, HF_HUB_OFFLINE) and, for a private "
            f"model, HF_TOKEN. Without a connection, copy the cache that {cache_variable} names "
            "from a machine that has the model, start from a file with model.weights=FILE, or "
            "train from scratch with model=small_cnn.",
        ) from error
