import os

import pytest

from onward.config.request import Request, path_keys
from onward.engine.errors import UserError


@pytest.mark.parametrize("key", ["input", "ckpt_path", "replay", *sorted(path_keys())])
def test_a_typed_pipe_is_refused_before_anything_is_read(tmp_path, key):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe is a pipe or a device"):
        Request.parse(["train", f"{key}={tmp_path / 'pipe'}"])


@pytest.mark.parametrize(("flag", "name"), [("--config-dir", ""), ("--program", "mine.yaml")])
def test_so_is_one_behind_a_flag(tmp_path, flag, name):
    os.mkfifo(tmp_path / "mine.yaml")
    with pytest.raises(UserError, match=r"mine\.yaml is a pipe"):
        Request.parse(["train", flag, str(tmp_path / name)])
