import csv
import json

import pytest
import yaml

from tests.engine.diagnose import own_modules
from tests.engine.diagnose.faulty import task

TABULAR = ["experiment=tabular", "data.rows=300"]


class TestPresets:
    """To try the presets on another task, subclass this and override `words`."""

    @pytest.fixture
    def words(self):
        return TABULAR

    @pytest.fixture
    def debug(self, onward, words):
        def run(preset, *more):
            result = onward("train", *words, "threads=1", "logger=csv", f"debug={preset}", *more)
            (folder,) = onward.cwd.glob(f"runs/debug/*_{preset}")
            return folder, result.output

        return run

    def test_one_batch(self, debug):
        summary = json.loads((debug("one_batch")[0] / "summary.json").read_text())
        assert (summary["status"], summary["global_step"]) == ("finished", 1)
        assert "val/loss" in summary["metrics"]

    def test_overfit(self, debug):
        folder, _ = debug("overfit", "data.batch_size=6", "trainer.max_epochs=40")
        with (folder / "metrics.csv").open() as file:
            losses = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
        assert losses[-1] < 0.3 * losses[0]

    def test_profiler(self, debug):
        assert "run_training_batch" in debug("profiler", "trainer.max_steps=3")[1]

    def test_plain(self, debug):
        folder, _ = debug("plain", "trainer=gpu", "trainer.max_steps=1")
        settings = yaml.safe_load((folder / "config.yaml").read_text())
        trainer = settings["trainer"]
        assert (trainer["accelerator"], trainer["devices"], trainer["precision"]) == (
            "cpu",
            1,
            "32-true",
        )
        assert settings["data"]["num_workers"] == 0

    def test_anomaly_passes_a_sound_model(self, debug):
        assert "Finished at step 2" in debug("anomaly", "trainer.max_steps=2")[1]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["Data", None])
@pytest.mark.parametrize("preset", ["plain", "one_batch", "overfit", "anomaly", "profiler"])
def test_a_preset_needs_no_setting_of_the_data(onward, preset, data):
    words = (*own_modules.words(data=data), "logger=csv", "trainer.max_epochs=1")
    output = onward("train", *words, f"debug={preset}").output
    assert ("read by a worker" in output) == (data == "Data" and preset != "plain")


def test_anomaly_finds_the_line(onward):
    assert "SqrtBackward0" in onward("train", *task(model="root"), "debug=anomaly", status=1).output
    (log,) = onward.cwd.glob("runs/debug/*/run.log")
    assert "(x - x).sqrt()" in log.read_text()


def test_a_debug_run_is_not_what_last_continues(onward):
    quick = [*TABULAR, "threads=1", "logger=csv", "trainer.max_epochs=1"]
    onward("train", *quick, "run_dir=runs/real")
    onward("train", *quick, "debug=one_batch")
    assert "runs/real is finished" in onward("train", "ckpt_path=last").output


def test_the_cheap_checks_warn_before_training(onward):
    output = onward("train", *task(data="unscaled", model="left_out", epochs=1)).output
    assert output.count("too large for most models") == 1
    assert output.count("No optimizer holds conv.weight") == 1
