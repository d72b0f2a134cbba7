"""The image task through the real command."""

import csv
import json
import shutil

import pytest
import torch
import yaml

from onward.tasks.images.config import STRATEGIES
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.networks import changed_keys

EPOCHS, STEPS = 3, 2  # the first unfreeze comes at step 2
SMALL = ("model=small_cnn", "data.image_size=8", "data.batch_size=6", "logger=csv", "threads=1")
EVERY_STEP = ("checkpoint.every_n_steps=1", "checkpoint.keep_last=-1")


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    root = tmp_path_factory.mktemp("twelve")
    for split, count in {"train": 4, "val": 2}.items():
        write_images(root / split, ["a", "b", "c"], count, 16)
    return root


@pytest.fixture
def train(onward, twelve, tmp_path):
    def run(name, *settings, status=0):
        common = (*SMALL, f"data.root={twelve}", f"trainer.max_epochs={EPOCHS}", *EVERY_STEP)
        return onward("train", *common, f"run_dir={tmp_path / name}", *settings, status=status)

    return run


def saved(run, step=EPOCHS * STEPS):
    return torch.load(run / "checkpoints" / f"step-{step:08}.ckpt", weights_only=True)


def assert_same_end(one, other):
    ends = [saved(run) for run in (one, other)]
    states = [(end["state_dict"], end["optimizer_states"][0]["state"]) for end in ends]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert ends[0]["onward"]["metrics"] == ends[1]["onward"]["metrics"]


def resumes_exactly(train, onward, folder, strategy, steps, *settings):
    varied = ("model.dropout=0.2", "finetune.fit_head=true", "data.augment=standard")
    train("whole", f"finetune={strategy}", *varied, *settings)
    for step in steps:
        file = folder / "whole" / "checkpoints" / f"step-{step:08}.ckpt"
        onward("train", f"ckpt_path={file}", f"run_dir={folder / str(step)}")
        assert_same_end(folder / "whole", folder / str(step))


def steps_around_the_unfreeze(strategy):
    return (1, 2, 3) if strategy in ("gradual", "probe_then_full") else (3,)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_every_strategy_resumes_exactly(train, onward, tmp_path, strategy):
    resumes_exactly(train, onward, tmp_path, strategy, steps_around_the_unfreeze(strategy))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_resumes_exactly_under_ddp(train, onward, tmp_path, strategy):
    steps = steps_around_the_unfreeze(strategy)
    resumes_exactly(train, onward, tmp_path, strategy, steps, "trainer.devices=2")


@pytest.mark.slow
def test_ranks_average_the_gradients_of_layers_that_unfreeze_later(train, tmp_path):
    settings = ("finetune=gradual", "finetune.freeze_batchnorm=true", "optimizer=sgd")
    train("one", *settings)
    train("two", *settings, "trainer.devices=2")
    one, two = (saved(tmp_path / run) for run in ("one", "two"))
    momenta = [end["optimizer_states"][0]["state"] for end in (one, two)]
    torch.testing.assert_close(*momenta, rtol=1e-2, atol=1e-6)


def test_layers_stay_bit_for_bit_the_same_until_their_turn(train, tmp_path):
    output = train("run", "finetune=gradual", "finetune.blocks=1", "callbacks=ema").output
    states = [saved(tmp_path / "run", step)["state_dict"] for step in (1, 2, 4, 6)]
    stages = [
        {key.split(".")[3] for key in changed_keys(states[0], state) if "stages" in key}
        for state in states[1:]
    ]
    assert stages == [set(), {"2"}, {"1", "2"}]
    events = json.loads((tmp_path / "run/summary.json").read_text())["events"]
    unfreezes = [(event["step"], event["text"]) for event in events if event["kind"] == "unfreeze"]
    assert unfreezes == [(2, "Unfroze stages.2"), (4, "Unfroze stages.1")]
    assert output.count("peak rate") == 3
    assert "Some layers never train" in output


@pytest.mark.slow
def test_a_cold_a_warm_and_a_deleted_cache_give_the_same_bits(train, onward, tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    features = tmp_path / "cache" / "features"
    train("cold", "finetune=partial")
    parts = {part: part.stat().st_ino for part in features.rglob("*.f32")}
    train("warm", "finetune=partial")
    assert parts
    assert parts == {part: part.stat().st_ino for part in features.rglob("*.f32")}
    shutil.rmtree(features)
    middle = tmp_path / "cold/checkpoints/step-00000003.ckpt"
    onward("train", f"ckpt_path={middle}", f"run_dir={tmp_path / 'deleted'}")
    assert_same_end(tmp_path / "cold", tmp_path / "warm")
    assert_same_end(tmp_path / "cold", tmp_path / "deleted")


def test_cached_features_train_as_the_images_do(train, tmp_path):
    settings = ("finetune=probe_then_full", "data.augment=none", "optimizer=sgd")
    cached = train("cached", *settings, "data.num_workers=1")
    uncached = train("uncached", *settings, "finetune.cache=false")
    assert "is cached" in cached.output and "is cached" not in uncached.output
    one, other = (saved(tmp_path / run) for run in ("cached", "uncached"))
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=1e-3, atol=1e-5)
    assert one["onward"]["metrics"] == pytest.approx(other["onward"]["metrics"], rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("model.mixup=0.4", "mixup and cutmix"), ("finetune.cache_gb=0", "finetune.cache_gb")],
)
def test_it_is_said_when_features_cannot_be_cached(train, setting, reason):
    lines = train("run", "finetune=probe", setting, "trainer.max_epochs=1").output.splitlines()
    assert [line for line in lines if "not cached" in line and reason in line]


def test_per_class_columns_stay_out_of_the_csv_when_classes_are_many(train, tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path / "many" / split, [f"c{n}" for n in range(21)], 1, 16)
    train("run", f"data.root={tmp_path / 'many'}", "trainer.max_epochs=2")
    with (tmp_path / "run/metrics.csv").open() as file:
        columns = set(next(csv.reader(file)))
    assert {"train/loss", "train/acc", "val/balanced_acc", "val/f1", "val/top5_acc"} <= columns
    assert "val/recall/c20" not in columns
    assert "val/recall/c20" in json.loads((tmp_path / "run/summary.json").read_text())["metrics"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.class_weights=[1,2]", "a list of 3 positive numbers"),
        ("model.pretrained=true", "small_cnn has no pretrained weights"),
        ("model.carry_over=true", "model.weights=FILE"),
    ],
)
def test_impossible_settings_are_refused(train, setting, message):
    assert message in train("run", setting, status=2).output


@pytest.mark.slow
def test_a_resume_can_change_the_strategy_and_the_size_but_not_the_network(train, onward, tmp_path):
    train("run", "finetune=probe", "trainer.max_epochs=1")
    resume = ("train", "ckpt_path=last", f"run_dir={tmp_path / 'run'}", "trainer.max_epochs=2")
    output = onward(*resume, "finetune=lora", status=2).output
    assert "lora: None ->" in output and "model.weights" in output
    onward(*resume, "finetune=full", "data.image_size=16")
    before, after = (saved(tmp_path / "run", step) for step in (2, 4))
    assert changed_keys(before["state_dict"], after["state_dict"]) == set(before["state_dict"])
    assert after["onward"]["task"]["preprocessing"]["size"] == 16


@pytest.mark.slow
def test_the_defaults_fine_tune_a_hub_model_and_later_need_no_hub(
    onward, twelve, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    onward("train", f"data.root={twelve}", f"run_dir={run}", "trainer.accelerator=cpu")
    settings = yaml.safe_load((run / "config.yaml").read_text())
    assert (settings["model"]["name"], settings["finetune"]["strategy"]) == (
        "facebook/dinov2-small",
        "probe",
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    onward("train", "ckpt_path=last", f"run_dir={run}", "trainer.max_epochs=4")
    onward("eval", f"ckpt_path={run}", f"output={tmp_path / 'scores.json'}")
    assert json.loads((run / "summary.json").read_text())["global_step"] == 4


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_cache_and_an_unfreeze_resume_exactly_on_cuda(train, onward, tmp_path, precision):
    hardware = ("trainer.accelerator=cuda", "trainer.devices=1", f"trainer.precision={precision}")
    resumes_exactly(train, onward, tmp_path, "probe_then_full", (1, 2, 3), *hardware)


OWN_MODULE = """
import lightning, torch

class Linear(lightning.LightningModule):
    def __init__(self, num_classes, optimizer):
        super().__init__()
        self.layer, self.make_optimizer = torch.nn.Linear(3, num_classes), optimizer

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].mean((2, 3))), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())
"""


def test_a_module_of_one_s_own_gets_the_images_and_the_class_count(train, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODULE)
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/own.yaml").write_text("_target_: own.Linear\nnum_classes: auto\n")
    train("run", "model=own", "--config-dir", str(tmp_path / "conf"))
    assert saved(tmp_path / "run")["state_dict"]["layer.weight"].shape == (3, 3)
