"""DataLoader subclasses whose own `__iter__` changes the batches."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader


def has_own_iter(loader: object) -> bool:
    """One that has a state, as torchdata's does, only overrides it to keep its place."""
    is_overridden = isinstance(loader, DataLoader) and type(loader).__iter__ != DataLoader.__iter__
    return is_overridden and not hasattr(loader, "load_state_dict")


def through_own_iter(loader: DataLoader, batches: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The loader's own `__iter__`, in which `super().__iter__()` gives `batches()`."""
    if not has_own_iter(loader):
        return batches()
    source = type("Fed", (DataLoader,), {"__iter__": lambda _: batches()})
    twin: Any = object.__new__(type(type(loader).__name__, (type(loader), source), {}))
    twin.__dict__ = vars(loader)
    return iter(twin)


def can_be_fed(loader: DataLoader) -> bool:
    """Whether it makes one pass over what `super().__iter__()` gives."""

    def stop() -> Iterator[Any]:
        raise _Asked

    if has_own_iter(loader) and type(loader).__len__ != DataLoader.__len__:
        return False
    with suppress(_Asked):
        next(through_own_iter(loader, stop), None)
        return False
    return True


class _Asked(BaseException):
    pass
