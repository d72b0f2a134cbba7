"""srun's tasks, with faked environments. Every node is this host's loopback."""

import os
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from onward.engine.errors import OnwardError
from onward.engine.hardware import rendezvous, slurm
from onward.engine.hardware.world import World
from tests.engine.hardware.tasks import ENV, NOISY
from tests.engine.hardware.test_launchers import free_port
from tests.runs import assert_same_runs

slow = pytest.mark.slow


def tasks(*nodes, **more):
    """The environment of each task of a step. `nodes` has the node of each."""
    counts = [nodes.count(node) for node in sorted(set(nodes))]
    step = {
        "SLURM_JOB_ID": 7,
        "SLURM_NTASKS": len(nodes),
        "SLURM_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_TASKS": len(nodes),
        "SLURM_STEP_NUM_NODES": len(counts),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, counts)),
        "MASTER_PORT": free_port(),
    }
    own = [
        {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": nodes[:rank].count(node)}
        for rank, node in enumerate(nodes)
    ]
    return [{name: str(value) for name, value in (ENV | step | o | more).items()} for o in own]


@slow
@pytest.mark.parametrize("nodes", [(0, 1, 0, 1), (0, 0, 1), (0, 1, 1)], ids=str)
def test_any_layout_trains_as_one_node_does(onward, tmp_path, nodes):
    onward(*NOISY, f"trainer.devices={len(nodes)}", "run_dir=whole")
    for task in [onward.start(*NOISY, "run_dir=run", env=env) for env in tasks(*nodes)]:
        task.finish()
    assert len(list(tmp_path.glob("run/weights-*"))) == len(nodes)
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_a_command_typed_after_srun_pty_runs_alone(onward):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as shell:
        env = tasks(0, 0, SLURM_PTY_PORT=1, SLURM_TASK_PID=shell.pid)[0]
        output = onward(*NOISY, "trainer.max_epochs=1", env=env).output
    assert "srun --pty" in output and "Hardware: 1 x" in output


def test_an_srun_typed_there_starts_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", tasks(0, 0, SLURM_PTY_PORT=1, SLURM_TASK_PID=os.getpid())[0])
    assert World.from_launcher().size == 2


@pytest.mark.parametrize(("node", "count"), [(0, 3), (1, 3), (2, 1)])
def test_the_tasks_on_each_node_are_read(monkeypatch, node, count):
    env = {"SLURM_STEP_TASKS_PER_NODE": "3(x2),1", "SLURM_NODEID": str(node)}
    monkeypatch.setattr(os, "environ", env)
    assert slurm.tasks_on_node() == count


@pytest.mark.parametrize(
    ("asked", "binds"),
    [
        ({}, False),
        ({"SLURM_GPUS_PER_TASK": 1}, True),
        ({"SLURM_TRES_PER_TASK": "gpu:1"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:per_task:1"}, True),
        ({"SLURM_GPUS_PER_TASK": 1, "SLURM_GPU_BIND": "none"}, False),
        ({"SLURM_TRES_PER_TASK": "gpu:1", "SLURM_TRES_BIND": "gres/gpu:none"}, False),
    ],
)
def test_a_binding_of_gpus_is_noticed(monkeypatch, asked, binds):
    monkeypatch.setattr(os, "environ", tasks(0, 0, **asked)[0])
    assert slurm.binds_gpus() == binds


@pytest.mark.parametrize("asked", [{}, {"SLURM_GPUS_PER_TASK": "1"}])
def test_the_script_hides_no_gpu_from_the_other_ranks(tmp_path, asked):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\necho "$@"')
    srun.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1"}
    script = Path(__file__).parents[3] / "scripts/slurm.sbatch"
    words = subprocess.check_output(["bash", script], env=env | asked, text=True).split()
    assert ("--gpu-bind=none" in words) == bool(asked) and "run_dir=runs/slurm-7" in words


@pytest.mark.parametrize(("rank", "absent"), [(0, "2 ranks of 3 (1, 2)"), (2, "1 rank of 3 (0)")])
def test_ranks_that_never_come_are_named(monkeypatch, caplog, rank, absent):
    monkeypatch.setattr(os, "environ", tasks(0, 0, 1)[rank])
    for name in ("NOTICE_SECONDS", "LONG_NOTICE_SECONDS"):
        monkeypatch.setattr(rendezvous, name, 0.01)
    with pytest.raises(OnwardError, match="GLOO_SOCKET_IFNAME") as failure:
        rendezvous.launcher_store(World.from_launcher(), timedelta(seconds=0.05))
    for said in (caplog.text, str(failure.value)):
        assert f"waiting for {absent} at 127.0.0.1" in said


@slow
def test_a_wrong_interface_or_a_taken_port_is_named(onward):
    envs = tasks(0, 1, GLOO_SOCKET_IFNAME="absent0")
    for task in [onward.start(*NOISY, env=env) for env in envs]:
        output = task.finish(1).output
        assert "Traceback" not in output and "GLOO_SOCKET_IFNAME" in output
    with socket.create_server(("127.0.0.1", int(envs[0]["MASTER_PORT"]))):
        assert "MASTER_PORT" in onward(*NOISY, env=envs[0], status=1).output
