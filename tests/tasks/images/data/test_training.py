"""The data's promises, through the real commands."""

import json

import pytest
import torch

from tests.tasks.images.data.building import write, write_classes

TINY = ("model=small_cnn", "model.pretrained=false", "threads=1", "logger=csv")


def weights(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


@pytest.mark.slow
def test_tiny_unsplit_data_trains_notices_a_change_and_scores_other_data(onward, root, tmp_path):
    write_classes(root, cat=4, dog=4, eel=1)
    run = tmp_path / "run"
    onward("train", *TINY, f"data.root={root}", f"run_dir={run}", "trainer.max_epochs=1")
    counts = json.loads((run / "summary.json").read_text())["counts"]
    assert counts == {"train": 7, "val": 2, "test": 0, "skipped": 0}

    other, scores = write(tmp_path / "other", "dog/a.png", "eel/b.png"), tmp_path / "scores.json"
    scored = onward("eval", f"ckpt_path={run}", f"data.root={other}", f"output={scores}")
    assert "2 images are scored" in scored.output

    write(root, "cat/new.png")
    resume = ("train", f"run_dir={run}", "ckpt_path=last", "trainer.max_epochs=2")
    assert "cat/new.png" in onward(*resume, status=2).output
    onward(*resume, "allow_data_change=true")
    assert json.loads((run / "summary.json").read_text())["counts"]["train"] == 8


def test_workers_and_the_cache_leave_every_bit_alone(onward, root, tmp_path):
    write_classes(root, cat=8, dog=4)
    words = (
        *("train", *TINY, f"data.root={root}", "trainer.max_epochs=2", "data.batch_size=4"),
        *("data.augment=strong", "data.augment_on=device", "data.balanced=true"),
        *("data.image_size=48", "data.grow_epochs=1"),
    )
    onward(*words, "run_dir=a", "data.num_workers=0")
    onward(*words, "run_dir=b", "data.num_workers=1", "data.cache_gb=0")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
