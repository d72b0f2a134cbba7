import shutil
from pathlib import Path

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with a user's code in it."""
    shutil.copy(Path(__file__).with_name("own.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    return tmp_path
