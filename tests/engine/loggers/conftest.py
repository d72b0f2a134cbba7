import pytest

from tests.network import trackers_offline


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    with trackers_offline(monkeypatch, tmp_path):
        yield
