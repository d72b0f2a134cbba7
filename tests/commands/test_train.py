import json

import pytest
import yaml

from tests.runs import TABULAR, load, metric_rows, summary


@pytest.fixture(scope="module")
def trained(module_onward):
    result = module_onward("train", "experiment=tabular", "data.rows=300", "trainer.max_epochs=3")
    (run,) = (module_onward.cwd / "runs").iterdir()
    return run, result.output


def test_the_run_folder_is_as_documented(trained):
    run, _ = trained
    files = {"config.yaml", "run.log", "metrics.csv", "summary.json", "report.html"}
    assert files <= {path.name for path in run.iterdir()}
    assert list(run.glob("tensorboard/events.*"))
    told, rows = summary(run), metric_rows(run)
    assert (told["status"], told["global_step"]) == ("finished", 15)
    best = min(float(row["val/loss"]) for row in rows if row["val/loss"])
    assert told["metrics"]["val/loss"] == best
    assert len([row for row in rows if row["test/loss"]]) == 1


def test_every_auto_that_affects_the_result_is_written_down(trained):
    settings = yaml.safe_load((trained[0] / "config.yaml").read_text())
    assert isinstance(settings["threads"], int)
    assert settings["trainer"]["precision"] == "32-true"
    assert settings["checkpoint"]["monitor"] == "val/loss"


def test_the_console_has_no_library_chatter_and_offers_only_what_the_task_can_do(trained):
    _, output = trained
    assert "Finished at step 15" in output and "onward predict" not in output
    assert not any(word in output for word in ("Tip", "Warning", "GPU available", "\x1b", "\r"))


def test_a_checkpoint_describes_itself(trained):
    saved = load(trained[0])
    assert saved["optimizer_states"][0]["state"] and saved["lr_schedulers"][0]["last_epoch"] == 15
    ours = saved["onward"]
    assert (saved["epoch"], ours["format_version"], ours["seed"]) == (3, 2, 0)
    assert {"torch", "lightning", "onward"} <= ours["versions"].keys()


def test_eval_repeats_the_best_scores_from_anywhere(onward, tmp_path, trained):
    run, _ = trained
    onward("eval", f"ckpt_path={run}", "output=out/scores.json")
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    assert scores["metrics"] == pytest.approx(summary(run)["metrics"], abs=1e-6)


def test_last_means_the_run_launched_last(onward, tmp_path):
    for name in ("b", "a"):
        onward(*TABULAR, "trainer.max_epochs=1", f"run_dir=runs/{name}")
    assert "runs/a is finished" in onward("train", "ckpt_path=last").output
