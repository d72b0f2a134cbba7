"""What a user changes in a project's model.py and data.py counts, under the default recipe."""

import csv
import signal
import sys

import onnx
import pytest
import torch
import yaml
from torch import nn
from torchvision.transforms import v2

import onward as package
from onward.tasks.images.model.network import CachedImages, cut_before
from tests.manual import blocks, change, section
from tests.projects import edit, make_project
from tests.runs import SELF_KILL, load, summary
from tests.tasks.images.model.networks import changed_keys, make_network, random_images

LOSS = "        loss = losses.mean()\n"
STEP = "        kept = 1.0\n"
INIT = "        self.classes = classes\n"
FORWARD = "        return self.network(images)\n"
NORMALIZE = "        images = self.splits.normalize(images)\n"
SECOND_HEAD = list(map(change, blocks(section("docs/project.md", "Add a second head"), "diff")))


class Backbone(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))


@pytest.fixture
def model(tmp_path):
    return make_project(tmp_path) / "src/model.py"


@pytest.fixture
def train(onward, images, model):
    """As with a pretrained backbone: a probe, with cached features and a fitted head."""
    words = (f"model.backbone._target_={__name__}.Backbone", "model.pretrained=true")
    edit(
        model.parents[1] / "conf/model/auto.yaml",
        ("backbone: null", f"backbone: {{_target_: {__name__}.Backbone}}"),
    )
    quick = ("data.image_size=16", "data.batch_size=8", "logger=csv", "threads=1")

    def run(name, *more, **options):
        more = (f"run_dir={name}", f"data.root={images}", "trainer.max_epochs=2", *more)
        return onward("train", *words, *quick, *more, **options).output

    return run


def shortcuts(run):
    finetune = yaml.safe_load((run / "config.yaml").read_text())["finetune"]
    return {name for name in ("cache", "fit_head") if finetune[name]}


@pytest.mark.slow
def test_an_unedited_copy_takes_every_shortcut_and_gives_onwards_bits(train, tmp_path):
    assert "not" not in train("copy").partition("Data:")[0]
    own = (
        "model._target_=onward.tasks.images.model.classifier.ImageClassifier",
        "data._target_=onward.tasks.images.data.datamodule.ImageData",
    )
    train("own", *own)
    assert shortcuts(tmp_path / "copy") == {"cache", "fit_head"}
    copy, original = (load(tmp_path / run)["state_dict"] for run in ("copy", "own"))
    torch.testing.assert_close(copy, original, rtol=0, atol=0)
    assert summary(tmp_path / "copy")["metrics"]["val/acc"] == 1


def test_a_loss_of_zero_learns_nothing(train, model, tmp_path):
    edit(model, (LOSS, "        loss = 0 * losses.mean()\n"))
    assert train("run").count("has a loss of its own") == 1
    assert shortcuts(tmp_path / "run") == {"cache"}
    assert summary(tmp_path / "run")["metrics"]["val/loss"] > 1  # guessing gives 1.1


@pytest.mark.slow
def test_a_step_that_reads_the_images_gets_them_and_keeps_the_cache(train, model, tmp_path):
    train("plain")
    check = "        assert images.shape[1:] == (3, 16, 16) and images.std() > 0.1\n"
    edit(model, (STEP, check + STEP))
    train("reading")
    plain, reading = (load(tmp_path / run)["state_dict"] for run in ("plain", "reading"))
    torch.testing.assert_close(plain, reading, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("place", "line"),
    [
        (STEP, "images = images.flip(3)"),
        (INIT, "network.backbone[0].register_forward_hook(lambda *_: None)"),
    ],
)
def test_code_that_needs_the_frozen_layers_to_run_is_not_cached(
    train, model, tmp_path, place, line
):
    edit(model, (place, f"        {line}\n{place}"))
    assert "Features are not cached: your code changes the images" in train("run")
    assert not shortcuts(tmp_path / "run")


def test_a_change_that_begins_later_counts_too(train, model, tmp_path):
    late = "        images = images * 0 if self.current_epoch else images\n"
    edit(model, (STEP, late + STEP))
    assert train("run").count("Cached features are left out") == 1
    with (tmp_path / "run/metrics.csv").open() as file:
        first, second = (float(r["train/acc"]) for r in csv.DictReader(file) if r["train/acc"])
    assert first > 0.9 and second < 0.5


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (NORMALIZE, NORMALIZE + "        images = -images\n", "do not run it"),
        (
            'dataset = self.splits["train"]',
            'dataset = __import__("torch").utils.data.Subset(self.splits["train"], range(16))',
            "data sets of its own",
        ),
    ],
)
def test_an_edited_data_module_rules_the_shortcuts_out(train, tmp_path, old, new, said):
    edit(tmp_path / "src/data.py", (old, new))
    assert said in train("run")
    assert not shortcuts(tmp_path / "run")


def test_a_plan_of_ones_own_trains_the_backbone(train, model, tmp_path):
    edit(model, ("plan or FreezeSchedule", "FreezeSchedule"))
    train("run", "checkpoint.keep_last=-1")
    first, last = (load(tmp_path / "run", name)["state_dict"] for name in ("step-00000006", "last"))
    assert "network.backbone.0.weight" in changed_keys(first, last)


def test_a_shuffled_validation_still_pairs_each_file_with_its_answer(train, onward, tmp_path):
    edit(tmp_path / "src/data.py", ("max(1, size), ", "max(1, size), shuffle=True, "))
    train("run")
    onward("eval", "ckpt_path=run", "predictions=rows.csv")
    with (tmp_path / "rows.csv").open() as file:
        assert {row["correct"] for row in csv.DictReader(file)} == {"true"}


def test_forward_is_run_even_if_it_is_edited_after_training(train, onward, model, images):
    def labels(*words):
        return [row["label"] for row in onward("predict", f"input={images}/val", *words).rows]

    train("run")
    before = labels("ckpt_path=run")
    edit(model, (FORWARD, "        return -self.network(images)\n"))
    after = labels("ckpt_path=run")
    assert all(one != other for one, other in zip(before, after, strict=True))
    onward("export", "ckpt_path=run", "output=out")
    assert labels("ckpt_path=out") == after


@pytest.mark.parametrize(
    "formats",
    [["safetensors"], pytest.param(["torchscript", "pt2", "onnx"], marks=pytest.mark.slow)],
)
def test_a_second_head_trains_resumes_and_is_exported(
    train, onward, model, images, tmp_path, formats, monkeypatch
):
    edit(model, *SECOND_HEAD)
    words = ("checkpoint.every_n_steps=2", "checkpoint.keep_last=-1")
    train("whole", *words)
    train("killed", *words, SELF_KILL.format([5]), status=-signal.SIGKILL)
    onward("train", "run_dir=killed", "ckpt_path=last", SELF_KILL.format([5]))
    early, late = (
        load(tmp_path / "killed", name)["state_dict"] for name in ("step-00000002", "last")
    )
    assert not early["brightness.weight"].equal(late["brightness.weight"])
    assert late["brightness.weight"].equal(
        load(tmp_path / "whole")["state_dict"]["brightness.weight"]
    )
    assert "Confusion matrix" in (tmp_path / "killed/report.html").read_text()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "model", csv)  # as if another project had been loaded
    trained = package.load("killed")
    batch = trained.example(2)
    for format in formats:
        onward("export", "ckpt_path=killed", f"format={format}", f"output={format}")
        exported = package.load(format)
        assert (
            exported.predict(images / "val/cat")[0].label
            == trained.predict(images / "val/cat")[0].label
        )
        if format == "onnx":
            outputs = onnx.load(tmp_path / "onnx/model.onnx").graph.output
            assert [output.name for output in outputs] == ["logits", "output_1"]
        given = batch.numpy() if format == "onnx" else batch
        level = torch.as_tensor(exported.forward(given)[1])
        torch.testing.assert_close(level, trained.forward(batch)[1], atol=1e-4, rtol=1e-4)
    assert "outside the network: 2 loaded" in train("more", "model.weights=killed")


@pytest.fixture
def cached():
    (network := make_network().eval()).backbone.requires_grad_(False)
    prefix, images = cut_before(network, None), random_images()
    rows = prefix.start(network, images) + 1  # so that a test can tell which was used
    return CachedImages.of(network, prefix, rows, images.clone), images


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(2),
        lambda x: x + 1,
        lambda x: torch.cat([x, x]),
        lambda x: x[:2],
        v2.RandomHorizontalFlip(1),
        lambda x: torch.from_numpy(x.numpy()),
    ],
)
def test_cached_images_are_the_images_to_all_other_code(cached, change):
    batch, images = cached
    assert batch.network.features(change(batch)).equal(batch.network.features(change(images)))
    assert not batch.was_used


def test_only_their_own_network_takes_the_rows(cached):
    batch, images = cached
    assert (batch.shape, len(batch)) == (images.shape, 4) and "images" not in vars(batch)
    assert batch.network.features(batch.float()) is batch.rows
    teacher = make_network().eval()
    assert teacher(batch).equal(teacher(images))
