"""The way a GPU trains, through the real command: on the CPU as far as that goes, and on CUDA."""

import sysconfig

import pytest
import torch
import yaml

from onward.tasks.images import defaults
from onward.tasks.images.config import STRATEGIES
from onward.tasks.images.defaults import Situation
from onward.tasks.images.model.layers import compile_obstacle
from tests.engine.hardware.recording import RECORDED
from tests.engine.hardware.tasks import NOISY, assert_resumes_exactly
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import save_model

SLOW = pytest.mark.slow
VARIED = ("data.augment=strong", "model.dropout=0.2", "finetune.fit_head=true")
RESIDENT = ("model=small_cnn", "data.resident=true", "guard.every_n_steps=50", "threads=1", *VARIED)


@pytest.fixture
def train(tmp_path):
    for split, count in {"train": 7, "val": 3}.items():
        write_images(tmp_path / "data" / split, ["a", "b"], count, 24)
    return (
        "train",
        "data.root=data",
        "data.batch_size=4",
        "trainer.max_epochs=3",
        "logger=csv",
        NOISY[5],
    )


def transformer(folder):
    save_model(folder / "vit")
    return folder / "vit"


def weights(run):
    return torch.load(run / "checkpoints/last.ckpt")["state_dict"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["finetune=probe_then_full"],
        ["data.balanced=true", "data.image_size=48", "data.grow_epochs=2"],
        ["trainer.accumulate_grad_batches=2", "data.cache_gb=0"],
        ["finetune=partial", "finetune.cache_precision=bf16-mixed"],
        ["trainer.devices=2"],
    ],
)
def test_resident_images_resume_exactly(onward, train, tmp_path, words):
    assert_resumes_exactly(onward, tmp_path, (*train, *RESIDENT, *words))


@pytest.mark.parametrize(
    "words",
    [
        ["finetune=gradual", "model.mixup=0.3", "callbacks=ema"],
        *(pytest.param([f"finetune={strategy}"], marks=SLOW) for strategy in STRATEGIES),
        pytest.param(["trainer.devices=2", "finetune=probe_then_full"], marks=SLOW),
    ],
)
def test_replayed_passes_end_where_eager_ones_do(onward, train, tmp_path, words):
    onward(*train, *words, *RESIDENT, "run_dir=eager")
    output = onward(*train, *words, *RESIDENT, RECORDED, "run_dir=replayed").output
    assert "Replayed 12 batches" in output
    torch.testing.assert_close(
        *map(weights, (tmp_path / "eager", tmp_path / "replayed")), rtol=0, atol=0
    )


@SLOW
def test_a_replayed_transformer_resumes_exactly(onward, train, tmp_path):
    words = (*train, *RESIDENT[1:], f"model.name={transformer(tmp_path)}", "finetune=full")
    assert_resumes_exactly(onward, tmp_path, (*words, RECORDED), RECORDED)
    assert "are captured" in (tmp_path / "cut/run.log").read_text()


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("backbone", ["transformer", "timm/resnet18"])
def test_the_defaults_resume_exactly_on_cuda(onward, train, tmp_path, backbone, strategy):
    name = transformer(tmp_path) if backbone == "transformer" else backbone
    words = (f"model.name={name}", f"model.pretrained={backbone == 'transformer'}")
    assert_resumes_exactly(
        onward, tmp_path, (*train, *words, f"finetune={strategy}", "trainer.devices=1")
    )
    assert "no deterministic form" not in (tmp_path / "whole/run.log").read_text()
    assert yaml.safe_load((tmp_path / "whole/config.yaml").read_text())["data"]["resident"]


@pytest.mark.parametrize(
    ("backbone", "pretend"),
    [
        pytest.param("transformer", "cuda", marks=SLOW),
        pytest.param("transformer", None, marks=pytest.mark.cuda),
        pytest.param("small_cnn", None, marks=pytest.mark.cuda),
    ],
)
def test_cuda_graphs_change_no_bit(onward, train, tmp_path, backbone, pretend):
    name = transformer(tmp_path) if backbone == "transformer" else backbone
    words = (*train, *VARIED, f"model.name={name}", "finetune=probe_then_full", "trainer.devices=1")
    onward(*words, "run_dir=eager", on=pretend)
    output = onward(*words, "cuda_graph=true", "run_dir=replayed", on=pretend).output
    assert "are captured" in output and "cuda_graph is not used" not in output
    torch.testing.assert_close(
        *map(weights, (tmp_path / "eager", tmp_path / "replayed")), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("count", "gigabytes", "size", "multiple"),
    [
        (5000, 80, 224, 1),
        (20_000, 80, 224, 2),
        (10**6, 80, 224, 4),
        (10**6, 8, 224, 1),
        (10**6, 80, 518, 1),
        (10**6, 0, 64, 1),
    ],
)
def test_the_batch_grows_with_the_data_and_the_memory(count, gigabytes, size, multiple):
    situation = Situation(count, 256, "cuda" if gigabytes else "cpu", gigabytes * 10**9)
    assert defaults.batch_multiple(situation, size) == multiple


def test_compiling_needs_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert compile_obstacle("cpu")[0] == str(tmp_path / "Python.h")
    (tmp_path / "Python.h").touch()
    assert compile_obstacle("cpu") is None
