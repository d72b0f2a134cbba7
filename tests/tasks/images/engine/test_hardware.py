import json

import pytest
import torch

from onward.engine.checkpoint.archive import read_checkpoint
from tests.engine.hardware.tasks import NOISY, assert_resumes_exactly, resume, strike
from tests.pretend_gpu.machine import Card, Machine
from tests.runs import assert_same_runs, summary
from tests.tasks.images.image_folders import write_images


def weights(run):
    return read_checkpoint(run / "checkpoints" / "last.ckpt").contents["state_dict"]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_gpu_resumes_exactly(onward, tmp_path, images, precision):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    settings = ("train", f"data.root={images}", "model=small_cnn", "data.batch_size=12", NOISY[5])
    settings += ("trainer.devices=1", "trainer.max_epochs=3", f"trainer.precision={precision}")
    assert_resumes_exactly(onward, tmp_path, settings)
    assert summary(tmp_path / "cut")["environment"]["precision"] == precision


@pytest.mark.slow
def test_a_run_on_the_second_gpu_asks_nothing_of_the_first(onward, tmp_path, images):
    machine = Machine("cuda", (None, Card("Second")))  # any question to the first one raises
    words = (f"data.root={images}", "model=small_cnn", "trainer.max_epochs=1", "logger=csv")
    onward("train", *words, "data.num_workers=0", "trainer.devices=[1]", "run_dir=run", on=machine)
    environment = summary(tmp_path / "run")["environment"]
    assert (environment["device"], environment["precision"]) == ("Second", "bf16-mixed")
    onward("eval", "run_dir=run", "trainer.devices=[1]", on=machine)


@pytest.mark.slow
def test_ranks_stay_identical_through_unfreezing_and_score_alike(onward, tmp_path):
    write_images(tmp_path / "data" / "train", classes=("cat", "dog"), per_class=6)
    write_images(tmp_path / "data" / "val", classes=("cat", "dog"), per_class=7)
    write_images(tmp_path / "data" / "test", classes=("cat", "dog"), per_class=1)
    settings = ("data.root=data", "model=small_cnn", "finetune=gradual", "data.batch_size=6")
    settings += ("trainer.max_epochs=3", "trainer.devices=3", "threads=1", "logger=csv", NOISY[5])
    onward("train", *settings, "run_dir=run")
    weights = [file.read_text() for file in (tmp_path / "run").glob("weights-*")]
    assert weights == weights[:1] * 3
    expected = summary(tmp_path / "run")["metrics"]
    for devices in (1, 2):
        onward("eval", "ckpt_path=run", f"trainer.devices={devices}", "output=out.json", NOISY[5])
        scores = json.loads((tmp_path / "out.json").read_text())["metrics"]
        assert "test/acc" in scores and scores == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_shards_unfreeze_resume_and_serve_every_verb(onward, tmp_path, images):
    settings = ("train", f"data.root={images}", "model=small_cnn", "finetune=probe_then_full")
    settings += ("data.batch_size=24", "trainer.max_epochs=2", "threads=1", "logger=csv", NOISY[5])
    settings += ("trainer=fsdp", "trainer.devices=2", "checkpoint.keep_last=-1")
    onward(*settings, "run_dir=whole")
    sharded = (*settings, "checkpoint.sharded=true", "run_dir=run")
    onward(*sharded, env=strike(0, 1, "SIGTERM"), status=143)
    frozen = weights(tmp_path / "run")
    onward(*resume("run"), env=strike(0, 3, "SIGTERM"), status=143)
    onward(*resume("run"))
    assert_same_runs(tmp_path / "whole", tmp_path / "run")
    trained = weights(tmp_path / "run")
    assert not any(torch.equal(frozen[name], trained[name]) for name in trained)
    best = "ckpt_path=run/checkpoints/best.ckpt"
    onward("eval", best, "output=scores.json", NOISY[5])
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["val/loss"] == pytest.approx(
        summary(tmp_path / "run")["metrics"]["val/loss"], rel=1e-3
    )
    onward("predict", best, f"input={images / 'val'}", "output=labels.csv")
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 1 + 15
    onward("export", best, "format=safetensors", "output=exported")
    assert list(tmp_path.glob("exported/*.safetensors"))
    onward("inspect", best)
