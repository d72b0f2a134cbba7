"""Keeping the trackers' clients off the network."""

import select
import socket
from contextlib import contextmanager


@contextmanager
def trackers_offline(monkeypatch, tmp_path):
    """All reporting is off, and each address that W&B knows is a socket of ours."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        switches = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": url,
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url,
            **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
            **{f"WANDB_{part}_DIR": str(tmp_path / part) for part in ("CACHE", "CONFIG", "DATA")},
        }
        for name, value in switches.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield
        assert not select.select([listener], [], [], 0)[0]
