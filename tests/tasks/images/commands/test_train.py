import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.runs import load, metric_rows, summary
from tests.tasks.images.image_folders import write_images

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module")
def trained(module_onward):
    for split, count in (("train", 16), ("val", 4), ("test", 3)):
        write_images(module_onward.cwd / "my photos, 1" / split, per_class=count)
    result = module_onward(
        "train",
        "data.root=my photos, 1",
        "model=small_cnn",
        "trainer.max_epochs=6",
        "data.batch_size=12",
    )
    (run,) = (module_onward.cwd / "runs").iterdir()
    return run, result.output


def test_the_run_folder_is_as_documented(trained):
    run, _ = trained
    assert {"config.yaml", "run.log", "metrics.csv", "summary.json", "report.html"} <= {
        path.name for path in run.iterdir()
    }
    assert list(run.glob("tensorboard/events.*"))
    told = summary(run)
    assert (told["status"], told["global_step"], told["classes"]) == (
        "finished",
        24,
        ["cat", "dog", "owl"],
    )
    assert told["counts"] == {"train": 48, "val": 12, "test": 9, "skipped": 0}
    assert (
        told["metrics"]["val/acc"]
        == max(float(row["val/acc"] or 0) for row in metric_rows(run))
        > 0.9
    )
    assert len([row for row in metric_rows(run) if row["test/acc"]]) == 1


def test_every_auto_that_affects_the_result_is_written_down(trained):
    settings = yaml.safe_load((trained[0] / "config.yaml").read_text())
    assert isinstance(settings["threads"], int) and isinstance(settings["data"]["image_size"], int)
    assert settings["trainer"]["precision"] == "32-true"
    assert settings["checkpoint"]["monitor"] == "val/acc"


def test_the_console_has_progress_and_next_steps_but_no_library_chatter(trained):
    _, output = trained
    assert (
        "3 classes (cat, dog, owl); 48 train, 12 val, 9 test" in output
        and "small_cnn at 16 px" in output
    )
    assert "left" in output and "onward predict" in output
    assert not any(word in output for word in ("Tip", "Warning", "GPU available", "\x1b", "\r"))


def test_a_checkpoint_describes_itself(trained):
    saved = load(trained[0])
    assert saved["optimizer_states"][0]["state"] and saved["lr_schedulers"][0]["last_epoch"] == 24
    ours = saved["onward"]
    assert (saved["epoch"], ours["format_version"], ours["seed"]) == (6, 2, 0)
    assert ours["task"]["class_to_idx"] == {"cat": 0, "dog": 1, "owl": 2}
    assert {"mean", "std", "size"} <= ours["task"]["preprocessing"].keys()
    assert {"torch", "lightning", "onward"} <= ours["versions"].keys()


def test_eval_repeats_the_best_scores_from_anywhere(onward, tmp_path, trained):
    run, _ = trained
    onward("eval", f"ckpt_path={run}", "output=out/scores.json")
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    assert scores["metrics"] == pytest.approx(summary(run)["metrics"], abs=1e-6)


def test_eval_scores_other_data(onward, tmp_path, trained):
    write_images(tmp_path / "new", per_class=2, seed=5)
    (tmp_path / "new/cat").rename(tmp_path / "new/swap")
    (tmp_path / "new/dog").rename(tmp_path / "new/cat")
    (tmp_path / "new/swap").rename(tmp_path / "new/dog")
    onward("eval", f"ckpt_path={trained[0]}", "data.root=new", "output=scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["val/acc"] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_the_script_trains_the_digits_behind_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "src/train.py", "run_dir=run"]
    env = os.environ | {"TERM": "xterm", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # the terminal closes with the process
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0, shown.decode()
    assert "━" in shown.decode() and " left" in shown.decode()
    assert summary(tmp_path / "run")["metrics"]["val/acc"] >= 0.97
