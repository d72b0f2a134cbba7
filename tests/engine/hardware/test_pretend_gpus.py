"""Which GPU each rank takes and asks, and how it starts its workers."""

import re

import pytest

from onward.config import hardware
from onward.config.settings import Settings
from onward.engine.hardware import devices
from tests.config.typed import composed
from tests.engine.hardware.tasks import ENV, NOISY, pids
from tests.engine.hardware.test_launchers import free_port
from tests.engine.hardware.test_slurm import tasks
from tests.pretend_gpu.machine import Card, Machine

slow = pytest.mark.slow
ON_GPUS = (*(word for word in NOISY if word != "trainer.accelerator=cpu"), "trainer.max_steps=2")
OLD, NEW = Card("Old", (7, 5), gigabytes=4), Card("New", (9, 0), gigabytes=80)


def resolved(*words):
    hardware.cores_per_rank = lambda _: 64  # in a process of its own
    config = hardware.resolve_hardware(Settings.parse(composed("experiment=tabular", *words)))
    hardware.check_batch(config)
    return config


def choices(*words):
    config = resolved(*words)
    return hardware.precision_in_use(config), devices.total_bytes("cuda", config.trainer.devices)


def gpus_taken(output):
    return re.findall(r"Rank \d on \S+: (cuda:\d)", output)


@pytest.mark.parametrize(
    ("cards", "words", "expected"),
    [
        ((OLD, NEW), ["trainer.devices=[1]"], ("bf16-mixed", 80e9)),
        ((NEW, OLD), ["trainer.devices=[1]"], ("16-mixed", 4e9)),
        ((NEW, OLD), ["trainer.devices=[1]", "trainer.precision=bf16"], ("32-true", 4e9)),
        ((NEW, OLD), ["trainer.devices=1"], ("bf16-mixed", 80e9)),
        ((NEW, OLD), [], ("16-mixed", 4e9)),
    ],
)
def test_precision_and_memory_are_those_of_the_runs_own_gpus(cards, words, expected):
    assert Machine("cuda", cards).call(choices, *words) == expected


def test_the_defaults_suit_seven_gpus_and_leave_cores_to_others(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    config = Machine.named("cuda:7").call(resolved, "data.batch_size=auto")
    assert (config.trainer.devices, config.data.batch_size, config.threads) == (7, 49, 4)
    assert Machine.named("cuda").call(resolved, "trainer.accelerator=cpu").threads == 64


@slow
def test_every_rank_forks_its_workers(onward, tmp_path):
    data = "data._target_=tests.engine.hardware.tasks.Unpicklable"
    onward(*ON_GPUS, data, "data.num_workers=1", "run_dir=run", on="cuda:2")
    assert [len(processes) > 1 for processes in pids(tmp_path / "run")] == [True, True]


@slow
@pytest.mark.parametrize(("machine", "taken"), [("cuda", "00"), ("cuda:2", "01")])
def test_ranks_with_no_local_numbers_find_their_gpus(onward, machine, taken):
    """Pods that are given one GPU each, and two processes on a host with two."""
    env = ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [onward.start(*ON_GPUS, env=env | {"RANK": rank}, on=machine) for rank in "01"]
    first, _ = (rank.finish() for rank in ranks)
    assert gpus_taken(first.output) == [f"cuda:{number}" for number in taken]


@slow
def test_a_task_that_srun_shows_one_gpu_takes_it_with_a_warning(onward):
    refusal = onward(*ON_GPUS, env=tasks(0, 0)[0], on="cuda", status=2)
    assert "torch sees 1" in refusal.output
    envs = tasks(0, 0, SLURM_GPUS_PER_TASK=1)
    first, _ = [task.finish() for task in [onward.start(*ON_GPUS, env=e, on="cuda") for e in envs]]
    assert gpus_taken(first.output) == ["cuda:0"] * 2 and "--gpu-bind=none" in first.output
