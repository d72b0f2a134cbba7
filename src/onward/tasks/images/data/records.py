"""Many ImageRecords in little memory, and their fingerprint."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple, overload

import numpy as np

from onward.tasks.images.data.listing import ImageRecord, composed, decoded_name, encoded_names

CHUNK = 4096


class Kind(NamedTuple):
    """What many images have in common."""

    label: str
    split: str | None
    group: str | None
    is_unscored: bool


class Records(Sequence[ImageRecord]):
    """The columns may be memory-mapped. What the search for duplicates found is not kept."""

    def __init__(
        self, columns: dict[str, np.ndarray], kinds: list[Kind], rows: np.ndarray | None = None
    ) -> None:
        """`rows` are those of the columns that it holds."""
        self.columns, self.kinds = columns, kinds
        self.rows = np.arange(len(columns["kind"]), dtype=np.uint32) if rows is None else rows

    @classmethod
    def of(cls, images: Sequence[ImageRecord]) -> "Records":
        if isinstance(images, Records):
            return images
        numbers: dict[Any, int] = {}
        kinds = ((p.label, p.split, p.group, p.is_unscored) for p in images)
        columns = {
            "name": encoded_names([image.name for image in images]),
            "digest": np.array([image.digest for image in images], np.uint64),
            "kind": np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds], np.uint32),
        }
        return cls(columns, list(map(Kind._make, numbers)))

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, place: int) -> ImageRecord: ...
    @overload
    def __getitem__(self, place: slice | np.ndarray) -> "Records": ...
    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice | np.ndarray):
            return Records(self.columns, self.kinds, self.rows[place])
        row, columns = self.rows.item(place), self.columns
        return self._record(
            columns["name"].item(row), columns["digest"].item(row), columns["kind"].item(row)
        )

    def __iter__(self) -> Iterator[ImageRecord]:
        for start in range(0, len(self), CHUNK):
            part = self[start : start + CHUNK]
            yield from map(
                self._record, *(part.column(k).tolist() for k in ("name", "digest", "kind"))
            )

    def column(self, key: str) -> np.ndarray:
        return self.columns[key][self.rows]

    def labels(self) -> list[str]:
        return np.array([kind.label for kind in self.kinds], object)[self.column("kind")].tolist()

    def scored_in(self, split: str) -> "Records":
        fits = [kind.split == split and not kind.is_unscored for kind in self.kinds]
        return self[np.array(fits, bool)[self.column("kind")]]

    def _record(self, name: bytes, digest: int, kind: int) -> ImageRecord:
        label, split, group, is_unscored = self.kinds[kind]
        return ImageRecord(decoded_name(name), label, split, group, digest, 0, (), is_unscored)


def fingerprint(images: Iterable[ImageRecord]) -> str:
    """A digest of names, labels, splits and content; not of times or of where the data is."""
    digest = hashlib.sha256()
    for image in images:
        digest.update(as_row(image).encode())
    return digest.hexdigest()[:32]


def as_row(image: ImageRecord, mark: str = "") -> str:
    """A JSON list, in a third of the time that `json.dumps` takes."""
    split = "null" if image.split is None else f'"{mark}{image.split}"'
    return (
        f'[{quoted(composed(image.name))}, {quoted(image.label)}, {split}, "{image.digest:016x}"]'
    )
