import logging

import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty cache for every test."""
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "photos"


@pytest.fixture
def said(caplog, monkeypatch):
    """What the user is told, in `.text`."""
    monkeypatch.setattr(logging.getLogger("onward"), "propagate", True)
    caplog.set_level(logging.INFO, "onward")
    return caplog
