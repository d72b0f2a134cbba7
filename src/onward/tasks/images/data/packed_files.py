"""Finding what `data.root` names, and the stores of images in archives and behind URLs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onward.engine.errors import UserError, suggest
from onward.tasks.images.data import inventory
from onward.tasks.images.data.decode import NamedBytes, Source, UnreadableImage
from onward.tasks.images.data.file_index import NOTES
from onward.tasks.images.data.listing import Files, encoded_names
from onward.tasks.images.data.storage.location import ARCHIVE, Location
from onward.tasks.images.data.storage.volume import AnyPath, Volume, VolumePath


@dataclass(frozen=True)
class PackedFiles(Files):
    root: VolumePath  # type: ignore[assignment]

    def fetch(self, name: str) -> Source:
        try:
            content = NamedBytes(self.root.volume.read(self.root.prefix + name))
        except OSError as error:
            raise UnreadableImage(f"cannot be opened ({error.strerror})") from error
        content.name = self.describe(name)
        return content

    def stamp(self, name: str) -> str:
        return self.root.volume.identity(self.root.prefix + name)

    def reserve(self) -> int:
        return self.root.volume.ranges.room

    def known_digests(self, names: Sequence[str]) -> np.ndarray:
        return self.root.volume.digests(self.from_top(encoded_names(names)))

    def prefetched(self, names: Iterable[str | None], by_block: bool) -> Iterator[str | None]:
        prefix, volume = self.root.prefix, self.root.volume
        if not volume.location.is_remote:
            return iter(names)
        whole = volume.prefetched((name and prefix + name for name in names), by_block)
        return (name and name.removeprefix(prefix) for name in whole)

    def from_top(self, names: np.ndarray) -> np.ndarray:
        return (
            np.strings.add(encoded_names([self.root.prefix]), names) if self.root.prefix else names
        )


class Shards(PackedFiles):
    """WebDataset's tars."""

    has_blocks = True

    def blocks(self, names: np.ndarray) -> np.ndarray:
        return self.root.volume.blocks(self.from_top(names))


def files_under(root: AnyPath) -> Files:
    return PackedFiles(root) if isinstance(root, VolumePath) else Files(root)


def open_root(text: str, limit: int) -> tuple[AnyPath, list[str]]:
    """The folder that `text` names, and the files below it. `limit` bounds the cache."""
    location = Location.of(text)
    if not (location.is_remote or location.pattern):
        _require_folder(Path(location.base))
    found = location.names()
    if not (location.pattern or _are_archives_the_data(found)):
        if not location.is_remote:
            return Path(location.base), found
        found = [name for name in found if not ARCHIVE.search(name)]
    elif not location.is_remote and not any(map(ARCHIVE.search, found)):
        return Path(location.base), found
    root = Volume.at(location, found, limit).root / location.inner
    names = root.volume.names()
    if location.inner:
        names = [name.removeprefix(root.prefix) for name in names if name.startswith(root.prefix)]
    return root, names


def open_table_at(text: str, root: AnyPath | None, limit: int) -> AnyPath:
    """It may be behind a URL, or inside an archive."""
    location = Location.of(text, is_file=True)
    if isinstance(root, VolumePath) and text.startswith(f"{root}/"):
        return root / text.removeprefix(f"{root}/")
    if not (location.is_remote or location.inner):
        return Path(text).expanduser()
    return Volume.at(location, location.names(), limit).root / (location.inner or location.pattern)


def _are_archives_the_data(names: list[str]) -> bool:
    """Beside images or Parquet files, they may only be what those were unpacked from."""
    if not (stems := {ARCHIVE.sub("", name) for name in names if ARCHIVE.search(name)}):
        return False
    # A shard may have an index or a table of the same name beside it.
    others = [
        name.lower()
        for name in names
        if not (ARCHIVE.search(name) or name.rpartition(".")[0] in stems)
    ]
    others = [name for name in others if name.endswith(".parquet") or not name.endswith(NOTES)]
    below = [name for name in others if "/" in name]
    if any(n.endswith(".parquet") for n in others) or any(
        n.endswith(inventory.IMAGES) for n in below
    ):
        return False
    return max(len(below), sum(name.endswith(inventory.IMAGES) for name in others)) <= len(stems)


def _require_folder(root: Path) -> None:
    if root.is_dir():
        return
    if root.exists():
        raise UserError(
            f"data.root={root} is a file, not a folder.",
            "Give a folder, a zip, a tar or a Parquet file. A table goes in data.labels.",
        )
    beside = sorted(path for path in root.parent.glob("[!.]*") if path.is_dir())
    raise UserError(
        f"data.root={root} does not exist.",
        f"Check the path. {suggest(root.name, (path.name for path in beside)) if beside else ''}",
    )
