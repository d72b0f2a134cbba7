import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from onward.engine.errors import UserError
from onward.engine.walk import walk_folders, walk_names


@contextmanager
def nested(root, depth):
    """A file under `depth` folders. Python's own tools recurse, and cannot remove so many."""
    with ExitStack() as undo:
        for _ in range(depth):
            (root := root / "d").mkdir()
            undo.callback(root.rmdir)
        (root / "file").touch()
        undo.callback((root / "file").unlink)
        yield


def test_a_hundred_nested_folders_are_walked(tmp_path):
    with nested(tmp_path, 100):
        assert list(walk_names(tmp_path)) == ["d/" * 100 + "file"]


@pytest.mark.parametrize("depth", [101, 1100])
@pytest.mark.parametrize("walk", [walk_names, walk_folders])
def test_more_are_refused(tmp_path, depth, walk):
    with nested(tmp_path, depth), pytest.raises(UserError, match="d/d/d goes on to more than 100"):
        list(walk(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["runs input=deep", "train -cd deep"])
def test_a_command_refuses_them(onward, tmp_path, command):
    (tmp_path / "deep").mkdir()
    with nested(tmp_path / "deep", 1100):
        assert "100 nested folders" in onward(*command.split(), status=2).output


def test_a_path_too_long_for_the_system_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(20):
        Path("n" * 250).mkdir()
        os.chdir("n" * 250)
    with pytest.raises(UserError, match="cannot be listed: File name too long"):
        list(walk_names(tmp_path))


def test_folders_that_all_link_to_each_other_are_refused(tmp_path):
    for one in range(12):
        (tmp_path / str(one)).mkdir()
        for other in range(12):
            (tmp_path / f"{one}/{other}").symlink_to(tmp_path / str(other))
    with pytest.raises(UserError, match="in more than 1,000 ways"):
        list(walk_names(tmp_path))
