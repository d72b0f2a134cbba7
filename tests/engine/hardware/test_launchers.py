"""Ranks that torchrun starts, or anything else that sets RANK and WORLD_SIZE."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from onward.config import hardware
from onward.config.settings import Settings
from onward.engine.hardware.launch import name_attempt
from onward.engine.hardware.world import ProcessId, World
from tests.config.typed import composed
from tests.engine.hardware.tasks import ENV, NOISY, assert_all_gone, strike, wait_for_the_end_of
from tests.processes import PATIENCE
from tests.runs import assert_same_runs, summary

slow = pytest.mark.slow
RESTARTABLE = (*NOISY, "run_dir=run", "ckpt_path=last")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "trainer.devices=2", "run_dir=whole")
    return module_onward.cwd / "whole"


@pytest.fixture
def torchrun(tmp_path):
    agents = []

    def start(*options, env):
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command += [*options, "-m", "onward", *RESTARTABLE]
        with (tmp_path / "agents.log").open("a") as log:
            output = {"stdout": log, "stderr": log}
            agents.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **output))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()
        agent.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(onward, env):
    place = ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [onward.start(*RESTARTABLE, env=env | place | {"RANK": str(rank)}) for rank in (0, 1)]


def test_each_attempt_on_one_store_gets_a_name_of_its_own():
    store, patience = dist.HashStore(), timedelta(seconds=PATIENCE)

    def meet(rank):
        time.sleep(0.05 * rank)  # so that the first rank sees the words of the dead
        return name_attempt(store, World(rank, 3), patience)

    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(meet, range(3))) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_ranks_with_no_local_numbers_find_out_who_shares_their_node(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "2", "WORLD_SIZE": "5"})
    assert (world := World.from_launcher()) == World(2, 5, local_rank=0, local_size=1)
    own, parent = ProcessId.own(), psutil.Process().parent()
    neighbour = ProcessId(own.host, parent.pid, parent.create_time())
    far, container = replace(neighbour, host="far"), replace(own)  # with the same name and number
    answers = iter([[far, neighbour, own, container, far], [0, 1, 1, 3, 0]])
    monkeypatch.setattr(World, "all_gather", lambda *_: next(answers))
    assert (world := world.located()) == World(2, 5, local_rank=1, local_size=2, node_rank=1)

    monkeypatch.setattr(hardware, "cores_per_rank", lambda ranks: 8 // ranks)
    config = hardware.resolve_hardware(Settings.parse(composed("experiment=tabular")))
    assert (config.trainer.world_size, config.threads) == (5, 8)
    assert hardware.with_shared_cores(config, None, world).threads == 4
    assert hardware.with_shared_cores(config, config, world).threads == 8  # a resume keeps them


@slow
def test_launched_ranks_stop_together_and_explain_a_lost_one(onward, tmp_path, unbroken):
    for rank in start_ranks(onward, strike(1, 3, "SIGUSR1")):
        rank.finish(128 + signal.SIGUSR1)
    assert summary(tmp_path / "run")["status"] == "stopped"
    first, _ = start_ranks(onward, strike(1, 6, "SIGKILL"))
    assert "lost its connection" in first.finish(1).output
    assert [rank.finish().output == "" for rank in start_ranks(onward, {})] == [False, True]
    assert_same_runs(unbroken, tmp_path / "run")


@slow
def test_torchrun_heals_a_killed_rank(torchrun, tmp_path, unbroken):
    options = ("--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}")
    agent = torchrun(*options, "--master-addr=127.0.0.1", env=ENV | strike(1, 6, "SIGKILL"))
    assert agent.wait(PATIENCE) == 0, (tmp_path / "agents.log").read_text()
    assert "resume" in [event["kind"] for event in summary(tmp_path / "run")["events"]]
    assert_same_runs(unbroken, tmp_path / "run")


@slow
def test_sigusr1_gets_through_torchrun_and_saves(torchrun, tmp_path):
    options = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    options += ("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",)
    agent = torchrun(*options, env=ENV | strike(1, 6, "pause"))
    log, deadline = tmp_path / "agents.log", time.monotonic() + PATIENCE

    def wait_until(condition):
        while not condition():
            assert agent.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)

    wait_until((tmp_path / "run" / "struck-6").exists)
    agent.send_signal(signal.SIGUSR1)
    wait_until(lambda: log.read_text().count("closing signal SIGUSR1") == 2)
    (tmp_path / "run" / "go").touch()
    agent.wait(PATIENCE)
    assert "Stopped by SIGUSR1, saved up to step 6" in log.read_text()


@slow
def test_two_nodes_finish_identically_after_one_is_killed(torchrun, tmp_path, unbroken):
    """The survivor has counted a restart by then, and the newcomer has not."""
    port = free_port()
    store = dist.TCPStore("127.0.0.1", port, is_master=True)  # so that either agent can be killed
    options = ("--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=test")
    options += (f"--rdzv-endpoint=127.0.0.1:{store.port}",)
    options += ("--rdzv-conf=is_host=0,keep_alive_interval=2,keep_alive_max_attempt=5",)
    env = ENV | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # see docs/hardware.md
    survivor, victim = (torchrun(*options, env=env | strike(1, 6, "pause")) for _ in range(2))
    deadline = time.monotonic() + PATIENCE
    while not (tmp_path / "run" / "struck-6").exists():
        assert survivor.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    (its_rank,) = psutil.Process(victim.pid).children()
    victim.kill()
    wait_for_the_end_of([its_rank.pid])
    (tmp_path / "run" / "go").touch()
    assert_all_gone(tmp_path / "run")
    newcomer = torchrun(*options, env=env)
    statuses = [agent.wait(PATIENCE) for agent in (survivor, newcomer)]
    assert statuses == [0, 0], (tmp_path / "agents.log").read_text()
    assert_same_runs(unbroken, tmp_path / "run")
