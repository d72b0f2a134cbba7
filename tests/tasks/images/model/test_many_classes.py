import json

import pytest

from tests.runs import assert_same_runs, load, metric_rows, summary
from tests.tasks.images.image_folders import write_images

CLASSES = [f"c{number}" for number in range(60)]


@pytest.mark.slow
def test_checkpoints_do_not_grow_and_each_class_is_still_scored(onward, tmp_path):
    for split in ("train", "val", "test"):
        write_images(tmp_path / "data" / split, CLASSES, per_class=1, size=8)
    words = ["train", "data.root=data", "model=small_cnn", "logger=csv", "threads=1"]
    words += ["data.batch_size=60", "trainer.max_epochs=8", "checkpoint.keep_last=-1"]
    onward(*words, "run_dir=run", "checkpoint.monitor=val/recall/c7")
    run = tmp_path / "run"
    early, late = (run / f"checkpoints/step-0000000{step}.ckpt" for step in (3, 7))
    assert late.stat().st_size - early.stat().st_size < 4 * 300  # 120 scores take 3,000 bytes
    assert all("val/recall/c7" in row for row in load(run)["onward"]["validations"].values())
    assert {"val/precision/c59", "test/recall/c0"} <= summary(run)["metrics"].keys()
    assert not any("val/recall" in name for name in metric_rows(run)[0])
    onward("eval", "run_dir=run", "output=scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["metrics"] == summary(run)["metrics"]
    onward("train", f"ckpt_path={early}", "run_dir=fork")
    assert_same_runs(run, tmp_path / "fork")
