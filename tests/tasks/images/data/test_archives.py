import gzip
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.engine.cache import size_of
from onward.engine.errors import UserError
from onward.tasks.images.data.listing import Question
from onward.tasks.images.data.storage import archives
from onward.tasks.images.data.storage.archives import scan_tar
from tests.runs import flip_bit
from tests.tasks.images.data.building import (
    build,
    names,
    plain_pixels,
    png,
    write,
    write_classes,
    write_shards,
    write_tar,
)


def assert_same_data(one, other):
    assert one.description() == other.description()
    assert np.array_equal(plain_pixels(one), plain_pixels(other))


def packed(root, form):
    return Path(shutil.make_archive(root.with_name("packed"), form, root.parent, root.name))


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_of_class_folders_is_the_folder(root, form):
    write_classes(root, cat=6, **{"crème": 6, "x" * 120: 6})
    write(root, ".hidden/0.png", "__MACOSX/cat/0.png", "cat/._0.png")
    (root / "cat/broken.png").write_text("no image")
    os.link(root / "cat/0.png", root / "cat/hard.png")
    (root / "cat/soft.png").symlink_to("../cat/1.png")
    archive = packed(root, form)
    data = build(archive)
    assert_same_data(pickle.loads(pickle.dumps(data)), build(root))
    assert data.selection.skipped.keys() == {f"{archive}/photos/cat/broken.png"}
    assert_same_data(build(f"{archive}/photos"), data)


def test_tables_in_an_archive_are_found_or_named(root):
    write(root, *(f"{number}.png" for number in range(12)))
    for table, labels in (("labels.csv", "ab"), ("other.csv", "xyz")):
        rows = [f"{n}.png,{labels[n % len(labels)]}" for n in range(12)]
        (root / table).write_text("\n".join(["file,label", *rows]))
    archive = packed(root, "zip")
    with pytest.raises(Question) as asked:
        build(archive)
    first, second = (answer["data.labels"] for answer in asked.value.answers)
    assert build(archive, labels=first).classes == ["a", "b"]
    assert build(None, labels=second).classes == ["x", "y", "z"]
    assert build(archive, labels=str(root / "other.csv")).classes == ["x", "y", "z"]


def test_a_folder_of_archives_is_read_as_if_each_were_unpacked(root, tmp_path):
    write_classes(root, cat=5, dog=5)
    for name in ("cat", "dog"):
        shutil.make_archive(tmp_path / "tars" / name, "tar", root / name)
    assert_same_data(build(tmp_path / "tars"), build(root))
    shutil.copy(tmp_path / "tars/cat.tar", root / "leftover.tar")
    assert build(root).classes == ["cat", "dog"]


def test_a_zip_from_windows_or_a_mac_has_its_names(root, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(5):
            archive.writestr(f"thXX\\{number}.png", png(number))
            archive.writestr(f"cat\\{number}.png", png(-number - 1))
    content = (tmp_path / "a.zip").read_bytes().replace(b"thXX", "thé".encode())
    (tmp_path / "a.zip").write_bytes(content)
    assert build(tmp_path / "a.zip").classes == ["cat", "thé"]


def test_a_members_name_never_decides_where_a_file_is_written(tmp_path, cache_folder):
    members = {f"../../cat/{n}.png": png(n) for n in range(5)}
    members |= {f"/dog/{n}.png": png(-n - 1) for n in range(5)}
    archive = write_tar(tmp_path / "in/here/a.tar.gz", members)
    assert build(archive).classes == ["cat", "dog"]
    assert not list(tmp_path.parent.glob("cat")) + list(tmp_path.rglob("*.png"))


def test_a_compressed_tar_is_unpacked_once(root, tmp_path, cache_folder, monkeypatch):
    archive = packed(write_classes(root, cat=5, dog=5), "gztar")
    opened = []
    monkeypatch.setitem(
        archives.DECOMPRESSORS, "gz", lambda f: opened.append(f) or gzip.GzipFile(fileobj=f)
    )
    expected, size = build(archive), size_of(cache_folder / "pictures")
    assert_same_data(build(shutil.copy(archive, tmp_path / "scratch.tgz")), expected)
    assert (len(opened), size_of(cache_folder / "pictures")) == (1, size)
    for piece in cache_folder.glob("pictures/copies-*/[!.]*"):
        flip_bit(piece)
    shutil.rmtree(expected.datasets["val"].cache.entry.folder)
    assert_same_data(build(archive), expected)
    assert len(opened) == 2


def test_what_does_not_fit_into_the_cache_is_refused(root, cache_folder):
    archive = packed(write_classes(root, cat=5, dog=5), "gztar")
    with pytest.raises(UserError, match=r"(?s)does not fit.*data\.cache_gb"):
        build(archive, cache_gb=1e-5)
    assert not size_of(cache_folder / "pictures")


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_a_bomb_is_refused(root, cache_folder, monkeypatch, form):
    monkeypatch.setattr(archives, "SMALL", 10**6)
    root.mkdir()
    (root / "zeros.png").write_bytes(bytes(20 * 10**6))
    with pytest.raises(UserError, match="more than 200 times its size"):
        build(packed(root, form))
    assert not size_of(cache_folder / "pictures")


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.6])
def test_an_archive_that_is_cut_short_is_named(root, form, kept):
    archive = packed(write_classes(root, cat=5, dog=5), form)
    os.truncate(archive, int(archive.stat().st_size * kept) // 512 * 512)
    with pytest.raises(UserError, match=f"{archive} is cut short"):
        build(archive)


def test_a_damaged_member_of_a_zip_is_skipped(root):
    archive = packed(write_classes(root, cat=5, dog=5), "zip")
    flip_bit(archive, 0.25)
    assert list(build(archive).selection.skipped.values()) == [
        "cannot be opened (it is damaged inside the zip)"
    ]


PARTS = st.text("abcé 雪-_", min_size=1, max_size=45)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.lists(PARTS, min_size=1, max_size=3).map("/".join), st.binary(max_size=1100)
    ),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]),
    st.integers(0, 10**6),
)
def test_a_tar_is_scanned_as_it_was_written_or_refused(members, form, seed):
    stream, written = io.BytesIO(), {}
    with tarfile.open(fileobj=stream, mode="w", format=form) as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            with suppress(ValueError):  # too long for the oldest form
                tar.addfile(info, io.BytesIO(content))
                written[name] = content
    content = bytearray(stream.getvalue())
    found, rest = scan_tar(stream, 0, "a.tar")
    assert {name: content[at : at + size] for name, at, size, *_ in found} == written and not rest
    content[random.Random(seed).randrange(512)] ^= 0x20
    try:
        assert scan_tar(io.BytesIO(content), 0, "a.tar")[0] == found  # the sum's own padding
    except ValueError as error:
        assert "byte 0" in str(error)


def test_the_tar_program_writes_what_is_read(root, tmp_path):
    write_classes(root, cat=5, **{"d" * 110: 5})
    subprocess.run(["tar", "-cf", tmp_path / "a.tar", "-C", root, "."], check=True)
    assert_same_data(build(tmp_path / "a.tar"), build(root))


def test_a_scan_goes_on_after_the_last_segment_that_it_finished(root, monkeypatch):
    archive = packed(write_classes(root, cat=6, dog=6), "tar")
    monkeypatch.setattr(archives, "SEGMENT", 20_000)
    starts = []

    def scan(stream, start, place):
        starts.append(start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return scan_tar(stream, start, place)

    monkeypatch.setattr(archives, "scan_tar", scan)
    with pytest.raises(KeyboardInterrupt):
        build(archive)
    assert_same_data(build(archive), build(root))
    assert starts[3] == starts[2] and len(set(starts)) == len(starts) - 1


def test_shards_give_their_labels_and_splits(root, said):
    for name in ("train", "val", "extra"):
        write_shards(root, name=name, each=4)
    data = build(root)
    assert data.description()["counts"] == {"train": 24, "val": 24, "test": 0, "skipped": 0}
    assert data.classes == ["0", "1", "2"] and "24 images of the split with no name" in said.text
    assert data.datasets["train"].labels == [0] * 8 + [1] * 8 + [2] * 8
    assert names(data, "val")[5] == "val-001/00005.png"


@pytest.mark.parametrize(
    ("pattern", "count"), [("shard-{001..004}.tar", 40), ("shard-{000,005}.tar", 20), ("*5.tar", 0)]
)
def test_braces_and_stars_choose_shards(root, pattern, count):
    write_shards(root)
    if count:
        assert len(build(root / pattern).selection.images) == count
    else:
        with pytest.raises(UserError, match="two classes"):
            build(root / pattern)
    with pytest.raises(UserError, match=r"shard-006\.tar does not exist"):
        build(root / "shard-{000..006}.tar")


def test_json_beside_each_image_is_a_row_of_a_table(root):
    members = {"lost.json": b'{"label": "cat"}'}
    for key in range(40):
        facts = {"label": ["cat", "dog"][key % 2], "patient": f"p{key // 4}", "age": key / 3}
        members |= {f"{key}.png": png(key), f"{key}.json": json.dumps(facts).encode()}
        members[f"{key}.depth.png"] = png(-key)
    shard = write_tar(root / "all.tar", members)
    data = build(shard)
    assert data.classes == ["cat", "dog"] and "patient" in data.selection.grouped_by
    assert data.selection.skipped == {f"{shard}/lost": "it has no image"}
    assert not any("depth" in name for name in names(data, "train"))
    other = build(shard, **{"columns.label": "age", "columns.file": "depth.png"})
    assert other.selection.problem == "regression"
    assert all("depth" in name for name in names(other, "train"))


def test_two_images_in_a_sample_are_asked_about(root):
    fields = {"jpg": png(0), "png": png(1)}
    members = {
        f"{k}.{f}": c for k in range(8) for f, c in (fields | {"cls": b"%d" % (k % 2)}).items()
    }
    with pytest.raises(Question, match=r"data\.columns\.file=jpg"):
        build(write_tar(root / "all.tar", members))


def test_notes_beside_the_images_do_not_make_class_folders_shards(root):
    for path in write_classes(root, cat=5, dog=5).rglob("*.png"):
        path.with_suffix(".txt").write_text("a caption")
    assert_same_data(build(packed(root, "tar"), max_skipped=1), build(root, max_skipped=1))


def test_notes_beside_the_images_are_not_taken_for_labels(root):
    members = {f"images/{n}.png": png(n) for n in range(12)}
    members |= {f"images/{n}.txt": [b"day", b"night"][n % 2] for n in range(12)}
    table = "\n".join(["file,label", *(f"{n}.png,{'abc'[n % 3]}" for n in range(12))]).encode()
    assert build(write_tar(root / "a.tar", members | {"labels.csv": table})).classes == [*"abc"]
    with pytest.raises(Question, match=r"data\.columns\.label=txt"):
        build(write_tar(root / "b.tar", members))


def test_other_files_may_lie_beside_shards(root):
    (write_shards(root) / "scripts").mkdir()
    for name in ("scripts/make.py", "README.md", "shard-000.idx", "shard-000.parquet"):
        (root / name).write_text("something")
    assert len(build(write(root, "logo.png")).selection.images) == 60
