import gzip
import io
import json
import struct
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from onward.engine.errors import UserError
from tests.tasks.images.data.building import (
    build,
    data_module,
    fitting,
    photo,
    plain_pixels,
    write_classes,
)


def write_shard(path, labels, names=None):
    cells = []
    for row in range(len(labels)):
        photo((path.name, row)).save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {"info": {"features": {"label": {"names": names}}}}
    metadata = {"huggingface": json.dumps(features)} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": cells, "label": labels}, metadata=metadata)
    pq.write_table(table, path, row_group_size=3)


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_a_hub_data_set_gives_its_splits_and_class_names(root, cache_gb):
    write_shard(root / "data/train-00000-of-00001.parquet", [0, 1, 0, 1, 1], ["dog", "cat"])
    write_shard(root / "data/validation-00000-of-00001.parquet", [1, 0], ["dog", "cat"])
    write_shard(root / "data/test-00000-of-00001.parquet", [-1, -1], ["dog", "cat"])
    data = build(root, cache_gb=cache_gb)
    assert data.description()["counts"] == {"train": 5, "val": 2, "test": 0, "skipped": 0}
    train = data.datasets["train"]
    assert [data.classes[label] for label in train.labels] == ["dog", "cat", "dog", "cat", "cat"]
    expected = fitting().fit(photo(("train-00000-of-00001.parquet", 4)))
    assert torch.equal(train.plain(4), expected)


def test_one_parquet_file_is_split(root):
    write_shard(root / "all.parquet", ["a", "b"] * 5 + [None])
    counts = build(root / "all.parquet").description()["counts"]
    assert counts == {"train": 8, "val": 2, "test": 0, "skipped": 1}


def test_a_parquet_file_beside_class_folders_is_not_the_data(root):
    write_classes(root, cat=3, dog=3)
    pq.write_table(pa.table({"note": ["x"]}), root / "metadata.parquet")
    assert build(root).classes == ["cat", "dog"]


def test_a_damaged_parquet_file_is_named(root):
    root.mkdir()
    (root / "train.parquet").write_text("version 1")
    with pytest.raises(UserError, match=r"train\.parquet is not a readable"):
        build(root)


def test_an_mnist_like_data_set_is_read_from_its_archives(root):
    root.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (14, 28, 28), dtype=np.uint8)
    for part, count, first in (("train", 10, 4), ("t10k", 4, 0)):
        images = struct.pack(">4I", 0x803, count, 28, 28) + pixels[first:][:count].tobytes()
        labels = struct.pack(">2I", 0x801, count) + bytes([1, 8] * (count // 2))
        (root / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (root / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    data = build(root, preprocessing=fitting(28, 28), dataset="FashionMNIST")
    assert data.description()["counts"] == {"train": 8, "val": 2, "test": 4, "skipped": 0}
    assert (data.classes, data.datasets["test"].labels) == (["Bag", "Trouser"], [1, 0, 1, 0])
    assert (plain_pixels(data, "test") == pixels[:4, None]).all()
    assert len(list(root.iterdir())) == 4


def test_a_mistyped_data_set_gets_the_nearest_name():
    with pytest.raises(UserError, match="Did you mean FashionMNIST"):
        build(None, dataset="Fashion-MNIST")


@pytest.mark.parametrize("cache_gb", [1, 2e-4, 0])
def test_a_row_group_is_read_once(root, monkeypatch, cache_gb):
    write_shard(root / "all.parquet", ["a", "b"] * 60)
    groups, read = Counter(), pq.ParquetFile.read_row_group

    def counted(self, group, **options):
        groups[group] += 1
        return read(self, group, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counted)
    list(data_module(root, cache_gb=cache_gb).train_dataloader())
    assert groups == Counter(range(40))
