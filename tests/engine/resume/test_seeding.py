"""Random streams that differ under a stock Trainer differ under Onward, and still resume."""

import json
import multiprocessing
import random
import signal
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, DistributedSampler

from tests.engine.resume.draws import generator_of, train_under_stock
from tests.runs import assert_same_runs, load, summary

TRAIN = (
    *("train", "data=null", "model=null", "+model._target_=tests.engine.resume.draws.Draws"),
    *("trainer.max_epochs=3", "trainer.val_check_interval=0.5", "checkpoint.every_n_steps=1"),
    *("logger=csv", "threads=1"),
)
KILLED = {"env": {"KILL_AT": "6"}, "status": -signal.SIGKILL}


def draws(folder):
    """By rank, place, the count of visits to that place, and generator."""
    found, visits = {}, Counter()
    for file in Path(folder).glob("draws-*.jsonl"):
        for place, values in map(json.loads, file.read_text().splitlines()):
            visits[here := (file.stem, place)] += 1
            found |= {(*here, visits[here], name): value for name, value in values.items()}
    return found


def of(found, place, name):
    return [value for key, value in found.items() if key[1] == place and key[3] == name]


@pytest.fixture(scope="module")
def whole(module_onward):
    module_onward(*TRAIN, "run_dir=whole")
    return module_onward.cwd / "whole"


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_no_two_streams_are_equal_that_differ_under_a_stock_trainer(onward, tmp_path, devices):
    process = multiprocessing.get_context("forkserver").Process(
        target=train_under_stock, args=(tmp_path, devices)
    )
    ranks = (f"trainer.devices={devices}", f"+model.seeds_each_rank={devices > 1}")
    onward(*TRAIN, *ranks, "run_dir=run")
    process.start()
    process.join()
    assert process.exitcode == 0
    stock, ours = draws(tmp_path), draws(tmp_path / "run")
    assert stock.keys() <= ours.keys() and len(stock) > 1000
    alike = defaultdict(list)
    for key in stock:
        if key[3] != "index":
            alike[ours[key]].append(key)
    assert [keys for keys in alike.values() if len({stock[key] for key in keys}) > 1] == []


def test_hooks_draw_anew_in_each_epoch(whole):
    for hook in ("on_train_epoch_end", "on_validation_epoch_end", "validation_step 1"):
        values = of(draws(whole), hook, "numpy")
        assert len(set(values)) == len(values) >= 3


@pytest.mark.parametrize("kind", ["torch", "python", "new", "old"])
def test_a_data_sets_generators_are_equal_only_if_their_seeds_are(whole, kind):
    first, twin, second = (
        of(draws(whole), "training_step sample", f"{kind} {name}")
        for name in ("first", "twin", "second")
    )
    assert first == twin and len({*first, *second}) == 24


@pytest.mark.slow
def test_the_users_own_seeds_count(onward, tmp_path, whole):
    onward(*TRAIN, "+model.order_seed=2", "run_dir=order")
    onward(*TRAIN, "+model.data_seed=5", "run_dir=data")
    usual, order, data = map(draws, (whole, tmp_path / "order", tmp_path / "data"))
    place = "training_step sample"
    assert of(usual, place, "index") == of(data, place, "index") != of(order, place, "index")
    for kind in ("torch", "python", "new", "old"):
        assert of(usual, place, f"{kind} first") != of(data, place, f"{kind} first")


@pytest.mark.slow
def test_it_all_resumes_to_the_same_bits_and_eval_repeats_the_score(onward, tmp_path, whole):
    onward(*TRAIN, "run_dir=run", **KILLED)
    onward(*TRAIN, "run_dir=run", "ckpt_path=last")
    assert_same_runs(whole, tmp_path / "run")
    onward("eval", TRAIN[3], "run_dir=run", "output=scores.json")
    assert (
        json.loads((tmp_path / "scores.json").read_text())["metrics"] == summary(whole)["metrics"]
    )


@pytest.mark.slow
def test_a_resume_keeps_an_order_that_was_seeded_from_the_clock(onward, tmp_path):
    onward(*TRAIN, "+model.order_seed=clock", "run_dir=run", **KILLED)
    before = load(tmp_path / "run")["onward"]["training"]["seeds"]
    assert before.keys() == {"train", "val"}
    onward(*TRAIN, "+model.order_seed=clock", "run_dir=run", "ckpt_path=last")
    samples = of(draws(tmp_path / "run"), "training_step sample", "numpy")
    assert samples[6] == samples[7] and len(set(samples)) == 12  # the killed step is repeated
    assert load(tmp_path / "run")["onward"]["training"]["seeds"] == before


@pytest.mark.slow
def test_noise_that_a_hook_has_fixed_is_the_same_in_every_validation(onward, tmp_path):
    onward(*TRAIN, "+model.fixes_noise=true", "run_dir=run")
    for loader in (1, 2):
        values = of(draws(tmp_path / "run"), f"validation_step {loader}", "torch")
        assert values == values[:4] * 6 and len(set(values)) == 4


def test_a_distributed_samplers_seed_counts():
    from onward.engine.resume.position import order_seeds

    loaders = (DataLoader([0], sampler=DistributedSampler([0], 1, 0, seed=s)) for s in (1, 2))
    assert order_seeds(next(loaders)) != order_seeds(next(loaders))


@pytest.mark.parametrize("kind", ["python", "new", "old"])
def test_a_given_seed_is_told_from_the_systems(kind):
    from onward.engine.resume.generators import own_seeds

    def seen(seed):
        return own_seeds({"rng": generator_of(kind, seed)})["rng"]

    seeds = [0, *random.Random(0).sample(range(2**32), 50)]
    assert len(set(map(seen, seeds))) == len(seeds) and seen(seeds[1]) == seen(seeds[1])
    assert {seen(None) for _ in range(50)} == {"rng"}
