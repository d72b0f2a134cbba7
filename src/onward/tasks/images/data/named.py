"""torchvision's classification data sets, by name."""

import gzip
import hashlib
import inspect
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from onward.engine.cache import create_entry
from onward.engine.errors import UserError, require_choice
from onward.engine.files import cache_home, replacing, writing
from onward.engine.torch_internals import LABEL_LISTS
from onward.engine.walk import walk_files
from onward.tasks.images.data.decode import Source
from onward.tasks.images.data.listing import SPLITS, ImageRecord, ImageStore, Listing, file_stamp

log = logging.getLogger(__name__)

_BY_FLAG: dict[str, dict[str, Any]] = {"train": {"train": True}, "test": {"train": False}}
_BY_NAME = {split: {"split": split} for split in SPLITS}
_NO_VAL = {split: _BY_NAME[split] for split in ("train", "test")}
SPLIT_ARGUMENTS: dict[str, dict[str, dict[str, Any]]] = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "USPS"), _BY_FLAG),
    **dict.fromkeys(("CIFAR10", "CIFAR100"), _BY_FLAG),
    **dict.fromkeys(("SVHN", "STL10", "Food101", "GTSRB", "FER2013", "StanfordCars"), _NO_VAL),
    **dict.fromkeys(("Flowers102", "DTD", "FGVCAircraft", "PCAM", "RenderedSST2"), _BY_NAME),
    **dict.fromkeys(("EuroSAT", "Caltech101", "Caltech256", "SUN397"), {"all": {}}),  # noqa: RUF024
    "Country211": _NO_VAL | {"val": {"split": "valid"}},
    "Imagenette": {split: _BY_NAME[split] for split in ("train", "val")},
    "OxfordIIITPet": _NO_VAL | {"train": {"split": "trainval"}},
}
"""Each data set has its own way to be asked for a split."""


@dataclass(frozen=True)
class Items(ImageStore):
    """The store of images named `PART/INDEX`."""

    root: Path
    parts: dict[str, Any]
    files_stamp: str

    def fetch(self, name: str) -> Source:
        part, index = name.split("/")
        images = self.parts[part]
        if isinstance(images, np.ndarray):
            return images[int(index)]
        return images[int(index)][0]

    def stamp(self, name: str) -> str:
        return self.files_stamp


def list_named(name: str, root: Path | None) -> Listing:
    """List the data set `name` from `root`, downloading it if it is not there."""
    require_choice("data.dataset", name, sorted(SPLIT_ARGUMENTS))
    kind = getattr(datasets, name)
    root = root or _cache_entry(name)
    folder = _with_archives_unpacked(kind, root)
    parts = {part: _open(kind, folder, how) for part, how in SPLIT_ARGUMENTS[name].items()}
    images = []
    for part, dataset in parts.items():
        classes = getattr(dataset, "classes", None) or getattr(dataset, "categories", None)
        for index, target in enumerate(_targets(dataset)):
            label = classes[target] if classes else str(target)
            label = label if isinstance(label, str) else label[0]  # some list synonyms
            images.append(
                ImageRecord(f"{part}/{index:06d}", label, part if part in SPLITS else None)
            )
    if issubclass(kind, datasets.MNIST | datasets.CIFAR10):
        # These are arrays already, and a detour through Pillow would take ten times as long.
        parts = {part: np.ascontiguousarray(dataset.data) for part, dataset in parts.items()}
    return Listing(Items(Path(name), parts, _stamp(list(walk_files(folder)), name)), images)


def _cache_entry(name: str) -> Path:
    folder = cache_home() / "datasets" / name
    with writing(folder, "Set ONWARD_CACHE to a folder that you can write to."):
        create_entry(folder)
    return folder


def _open(kind: Any, folder: Path, how: dict[str, Any]) -> Any:
    try:
        return kind(str(folder), **how)
    except (RuntimeError, OSError) as error:
        problem = error
    if "download" in inspect.signature(kind).parameters:
        log.info("Downloading %s to %s.", kind.__name__, folder)
        try:
            return kind(str(folder), **how, download=True)
        except (RuntimeError, OSError, ValueError) as error:
            problem = RuntimeError(str(error).strip().splitlines()[-1])
    raise UserError(
        f"{kind.__name__} is not in {folder} and could not be downloaded ({problem}).",
        "Check the network, or set data.root to a folder that holds the data set.",
    ) from problem


def _targets(dataset: Any) -> list[int]:
    """The labels, without decoding every image where the data set lists them."""
    for attribute in LABEL_LISTS:
        targets = getattr(dataset, attribute, None)
        if targets is not None and getattr(targets, "ndim", 1) == 1:
            return targets.tolist() if hasattr(targets, "tolist") else list(targets)
    return [dataset[index][1] for index in range(len(dataset))]


def _with_archives_unpacked(kind: Any, root: Path) -> Path:
    """An MNIST-like data set may be a folder of its .gz files, perhaps a read-only one."""
    if kind not in (datasets.MNIST, datasets.FashionMNIST, datasets.KMNIST):
        return root
    archives = [root / name for name, _ in kind.resources]
    if not all(archive.is_file() for archive in archives):
        return root
    folder = _cache_entry(_stamp(archives, kind.__name__))
    raw = folder / kind.__name__ / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for archive in archives:
        if (raw / archive.stem).exists():
            continue
        try:
            with replacing(raw / archive.stem) as temporary:
                temporary.write_bytes(gzip.decompress(archive.read_bytes()))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{archive} is damaged ({error}).", "Download it again.") from error
    return folder


def _stamp(files: list[Path], name: str) -> str:
    stamps = repr([(file.name, file_stamp(file)) for file in files])
    return f"{name}-{hashlib.sha256(stamps.encode()).hexdigest()[:16]}"
