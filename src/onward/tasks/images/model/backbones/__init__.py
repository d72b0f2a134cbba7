"""Backbones by name. Each library has one module, imported only when it is asked for."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, cast, runtime_checkable

from torch import Tensor, nn

from onward.engine.errors import OnwardError, UserError, require_choice
from onward.tasks.images.preprocessing import Preprocessing, Size

SMALL_CNN, OWN, TRANSFORMERS = "small_cnn", "own", "transformers"
BUILT_IN = {SMALL_CNN: "onward", "lean_cnn": "lean_cnn"}  # each is its own library
LIBRARY_MODULES = {
    "onward": "small_cnn",
    "lean_cnn": "lean_cnn",
    OWN: "own",
    "timm": "from_timm",
    "torchvision": "from_torchvision",
    TRANSFORMERS: "from_transformers",
}
SIZE_ERRORS = (RuntimeError, ValueError, AssertionError, TypeError)
"""What backbones raise on images of a size that they cannot take."""


@dataclass(frozen=True)
class BackboneSpec:
    """What is known of a backbone before it is built."""

    config: dict[str, Any]
    """Plain values from which its library builds it with no download."""
    preprocessing: Preprocessing
    """What its weights expect, at the size they were trained on."""
    stride: int
    """Image sizes are best a multiple of this."""
    fixed_size: bool = False
    """Whether it keeps its own image size unless another is asked for."""
    bgr: bool = False
    """Whether it takes blue first. The Network reorders, so that every input stays RGB."""
    takes_size: Callable[[int], bool] = field(default=lambda size: True, compare=False)
    """A trial, for a library that does not say which sizes its models take."""


class Library(Protocol):
    def look_up(self, name: str) -> BackboneSpec: ...

    def build(self, name: str, config: dict[str, Any], size: Size, pretrained: bool) -> nn.Module:
        """The library's own model without its classifier, for images of `size` pixels."""

    def features(self, backbone: nn.Module, images: Tensor) -> Tensor:
        """One vector an image."""


@runtime_checkable
class HubLibrary(Library, Protocol):
    """One whose models may come from the Hugging Face hub, at a chosen commit."""

    def commit(self, name: str, revision: str | None, pretrained: bool) -> str | None:
        """What `revision` stands for, or None if nothing is taken from the hub."""

    def look_up(self, name: str, revision: str | None = None) -> BackboneSpec: ...

    def build(
        self,
        name: str,
        config: dict[str, Any],
        size: Size,
        pretrained: bool,
        revision: str | None = None,
    ) -> nn.Module: ...


def library_name(model_name: str, own: object = None) -> str:
    if own:
        return OWN
    if model_name in BUILT_IN:
        return BUILT_IN[model_name]
    owner = model_name.partition("/")[0]
    return owner if owner in ("timm", "torchvision") else TRANSFORMERS


def library(name: str) -> Library:
    require_choice("architecture.library", name, LIBRARY_MODULES)
    return cast(Library, importlib.import_module(f"{__name__}.{LIBRARY_MODULES[name]}"))


@contextmanager
def fetching(name: str, cache_variable: str) -> Iterator[None]:
    """Turn a failed download into one message. HTTP clients share no common exception."""
    try:
        yield
    except (OnwardError, MemoryError):
        raise
    except Exception as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        in_timm = "" if "/" in name else f"For a model of timm, write model.name=timm/{name}. "
        raise UserError(
            f"Could not load the pretrained model {name}: {reason}",
            f"{in_timm}Check the name, model.revision, the connection (HTTPS_PROXY, "
            "HF_HUB_OFFLINE) and, for a private model, HF_TOKEN. Without a connection, copy the "
            f"cache that {cache_variable} names from a machine that has the model, start from a "
            "file with model.weights=FILE, or train from scratch with model=small_cnn.",
        ) from error
