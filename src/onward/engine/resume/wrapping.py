"""Which wrapper each of the user's loaders gets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from onward.engine.resume.exact import ExactResume
from onward.engine.resume.lightning_internals import preparing_loaders, stop_workers
from onward.engine.resume.loader import ScoringLoader, SeekableLoader, TrainingLoader, is_seekable
from onward.engine.resume.stream import StreamLoader


@contextmanager
def wrapping_loaders(trainer: Any, resume: ExactResume | None = None) -> Iterator[None]:
    """Training loaders begin where `resume` says. Those of a prediction are left to Lightning."""
    with_workers: list[DataLoader] = []

    def wrap(loader: Any, shared_out: Callable[[Any], Any]) -> Any:
        if trainer.predicting:
            return shared_out(loader)
        if isinstance(loader, SeekableLoader | StreamLoader):
            loader = loader.source  # a CombinedLoader that is used again holds the last wrappers
        if not (trainer.training and resume):
            wrapper = ScoringLoader(loader, trainer) if is_seekable(loader) else shared_out(loader)
        elif is_seekable(loader):
            wrapper = TrainingLoader(loader, trainer, resume.position)
        else:
            wrapper = StreamLoader(
                shared_out(loader), trainer, resume.position, resume.stream_place()
            )
        if isinstance(wrapper, SeekableLoader):
            with_workers.append(wrapper.fetcher.loader)
        elif isinstance(wrapper, StreamLoader) and isinstance(wrapper.source, DataLoader):
            with_workers.append(wrapper.source)
        return wrapper

    try:
        with preparing_loaders(trainer, wrap):
            yield
    finally:
        if resume:
            resume.let_go(trainer)
        for loader in with_workers:
            stop_workers(loader)
