import os
import random

import pytest
from filelock import FileLock

from onward.engine.cache import create_entry, entry_lock, is_intact, make_room, seal


def entry(folder, used):
    create_entry(folder)
    (folder / "content").write_bytes(bytes(100))
    os.utime(folder, (used, used))
    return folder


def test_the_least_recently_used_entries_and_unfinished_ones_go(tmp_path):
    for used, name in enumerate(["keep", "old", "new", ".dead.1.partial", ".keep.2.partial"]):
        entry(tmp_path / name, used)
    with entry_lock(tmp_path / "keep"):
        make_room(199, keep=tmp_path / "keep")
    assert {path.name for path in tmp_path.glob("*/")} == {"keep", "new"}


@pytest.mark.parametrize("lock", ["busy.lock", "busy/part.lock"])
def test_an_entry_stays_while_it_is_locked(tmp_path, lock):
    busy = entry(tmp_path / "busy", used=0)
    with FileLock(tmp_path / lock):
        make_room(0, keep=tmp_path / "keep")
    assert busy.exists()
    make_room(0, keep=tmp_path / "keep")
    assert not busy.exists()


def test_only_what_onward_made_is_deleted(tmp_path):
    ours = entry(tmp_path / "ours", used=0)
    mine = [tmp_path / name for name in ("cats", "1b" * 16, ".mine.partial", "adopted")]
    for folder in mine:
        folder.mkdir()
        (folder / "photo.jpg").write_bytes(bytes(100))
    create_entry(tmp_path / "adopted")
    (tmp_path / "link").symlink_to(entry(tmp_path / "keep", used=0))
    make_room(0, keep=tmp_path / "keep")
    assert all((folder / "photo.jpg").exists() for folder in mine)
    assert (tmp_path / "link").exists()
    assert not ours.exists()


def test_any_flipped_bit_cut_or_zeroing_breaks_a_seal(tmp_path):
    chance, path = random.Random(0), tmp_path / "part"
    for _ in range(100):
        path.write_bytes(chance.randbytes(chance.randrange(1, 300)))
        seal(path)
        assert is_intact(path)
        whole = path.read_bytes()
        flipped = bytearray(whole)
        flipped[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        for damaged in (flipped, whole[: chance.randrange(len(whole))], bytes(len(whole))):
            path.write_bytes(damaged)
            assert not is_intact(path)
