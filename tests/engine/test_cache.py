import os

import pytest
from filelock import FileLock

from onward.engine.cache import entry_lock, make_room


def entry(folder, used):
    folder.mkdir()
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
