"""Small image files, and the real path from settings to ImageSplits."""

import io
import random
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from onward.config.compose import compose
from onward.config.request import Request
from onward.task import Context
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.file_index import FileIndex
from onward.tasks.images.data.folders import ClassFolders, Folder
from onward.tasks.images.data.layout import Layout
from onward.tasks.images.data.listing import Files, LabelRules, Listing
from onward.tasks.images.data.preparing import DataStats, prepare_splits, resolve_data
from onward.tasks.images.preprocessing import Preprocessing

DEFAULTS = ImageDataConfig.parse(compose(Request("train")))


def photo(key, size=(60, 48)):
    """Smooth random blotches, the same for the same key."""
    blotches = random.Random(str(key)).randbytes(12 * 12 * 3)
    return Image.frombytes("RGB", (12, 12), blotches).resize(size, Image.Resampling.BICUBIC)


def write(root, *names, size=(60, 48)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        photo(name, size).save(root / name, "JPEG" if name.endswith(".jpg") else "PNG")
    return root


def write_classes(root, splits=("",), size=(60, 48), **counts):
    names = [
        str(Path(split, label, f"{number}.png"))
        for split in splits
        for label, count in counts.items()
        for number in range(count)
    ]
    return write(root, *names, size=size)


def png(key, size=(60, 48)):
    photo(key, size).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_tar(path, members, **options):
    """`members` has the content of each name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", **options) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5  # a fraction, as WebDataset writes it
            tar.addfile(info, io.BytesIO(content))
    return path


def write_shards(root, classes=3, shards_a_class=2, each=10, name="shard", size=(60, 48)):
    """WebDataset shards, sorted by class."""
    for number in range(classes * shards_a_class):
        members = {}
        for key in range(number * each, (number + 1) * each):
            members[f"{key:05}.png"] = png((name, key), size)
            members[f"{key:05}.cls"] = b"%d" % (number // shards_a_class)
        write_tar(root / f"{name}-{number:03}.tar", members)
    return root


def fitting(size=32, resize=36):
    return Preprocessing(size, resize, "bicubic", (0.4, 0.5, 0.6), (0.2, 0.25, 0.3))


def build(root, context=None, preprocessing=None, seed=0, allow_data_change=False, **data):
    data = {"root": root and str(root), "num_workers": 0, "batch_size": 4, "fit": "crop"} | data
    config = DEFAULTS.updated(
        {"seed": seed, "allow_data_change": allow_data_change}
        | {f"data.{key}": value for key, value in data.items()}
    )
    context, stats = context or Context(), DataStats.of(config.data)
    config = resolve_data(config, stats, context.device)
    return prepare_splits(config, context, stats, preprocessing or fitting())


def data_module(root, *arguments, batch_size=4, **data):
    return ImageData(batch_size=batch_size, splits=build(root, *arguments, **data))


def names(data, split):
    return [image.name for image in data.selection.of(split)]


def plain_pixels(data, split="train"):
    images = data.datasets[split]
    return np.stack([images.plain(index).numpy() for index in range(len(images))])


def list_table(table, root, files):
    """Without a look at the disk, so `files` need not exist."""
    listing, index = Listing(Files(root), []), FileIndex(root, files)
    layout = Layout(listing, index, ClassFolders(Folder(root, "", [])), {}, LabelRules())
    return layout.read({table: None}, [], files)
