"""Where the ranks that torchrun or srun started find each other."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment

from onward.engine.errors import OnwardError
from onward.engine.hardware.team import Team

POLL_SECONDS = 0.02


def launcher_store(team: Team, patience: timedelta) -> dist.Store:
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        slurm = SLURMEnvironment(auto_requeue=False)
        os.environ.setdefault("MASTER_ADDR", slurm.main_address)
        os.environ.setdefault("MASTER_PORT", str(slurm.main_port))
    store, _, _ = next(dist.rendezvous("env://", team.rank, team.size))
    return dist.PrefixStore(name_attempt(store, team, patience), store)


def name_attempt(store: dist.Store, team: Team, patience: timedelta) -> str:
    """A name that the living ranks agree on, and that no earlier attempt had.

    torchrun keeps its store across restarts, and with it the addresses of the dead. Its restart
    count is no name, as each node counts for itself. So every rank calls out a random word, and the
    first rank answers each word that it sees, stale or not, until all ranks have heard.
    """
    word, deadline = uuid.uuid4().hex, time.monotonic() + patience.total_seconds()
    calls = [f"call/{rank}" for rank in range(team.size)]
    store.set(calls[team.rank], word)
    awaited = [f"heard/{word}/{rank}" for rank in range(1, team.size)]
    # Polling, because a blocking wait would be deaf to signals.
    while not store.check(awaited if team.is_first else [f"answer/{word}"]):
        for call in calls[1:] if team.is_first and store.check(calls) else []:
            store.set(f"answer/{store.get(call).decode()}", word)
        if time.monotonic() > deadline:
            raise OnwardError(
                f"Rank {team.rank} waited {patience} for the other ranks.",
                "Check that every node was started, with the same address and port.",
            )
        time.sleep(POLL_SECONDS)
    name = word if team.is_first else store.get(f"answer/{word}").decode()
    store.set(f"heard/{name}/{team.rank}", "")
    return name
