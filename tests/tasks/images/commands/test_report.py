import re
import shutil
import signal

import pytest

from tests.engine.report.pages import Page
from tests.tasks.images.image_folders import write_images

WORDS = (
    "data.root=photos",
    "model=small_cnn",
    "data.batch_size=8",
    "run_dir=run",
    "threads=1",
    "logger=csv",
)


def write_photos(folder):
    """One validation image of a cat lies among the dogs."""
    write_images(folder / "photos/train", ("cat", "<dog>"), per_class=24)
    write_images(folder / "photos/val", ("cat", "<dog>"), per_class=5)
    (folder / "photos/val/cat/000.png").rename(folder / "photos/val/<dog>/misfiled.png")


@pytest.fixture(scope="module")
def finished(module_onward):
    write_photos(module_onward.cwd)
    module_onward("train", *WORDS, "trainer.max_epochs=4")
    return module_onward.cwd / "run"


def test_a_run_ends_with_a_report_that_finds_the_wrong_label(finished):
    page = Page(finished / "report.html")
    assert "gets 1 of 10 validation images wrong" in page.text
    assert re.search(r"<dog> taken for cat , [\d.]+% \S*val/<dog>/misfiled\.png", page.text)
    for title in ("Loss", "Accuracy", "Learning rate", "Gradient norm", "Calibration"):
        assert title in page.text


def test_a_moved_run_gets_the_same_report_on_demand(onward, finished, tmp_path):
    shutil.copytree(finished, moved := tmp_path / "runs/run")
    (moved / "report.html").unlink()
    onward("report")
    assert Page(moved / "report.html").text == Page(finished / "report.html").text


@pytest.mark.slow
def test_a_run_reuses_its_validation_and_a_later_report_takes_a_sample(onward, tmp_path):
    write_images(tmp_path / "photos/train")
    write_images(tmp_path / "photos/val", per_class=700, size=8)
    onward("train", *WORDS, "trainer.max_epochs=1")
    assert "of 2,100 validation images wrong" in Page(tmp_path / "run/report.html").text
    onward("report", "run_dir=run")
    sampled = "of 2,000 validation images wrong. They are a sample of the 2,100"
    assert sampled in Page(tmp_path / "run/report.html").text


def test_a_run_that_is_live_then_stopped_then_without_its_data(onward, tmp_path):
    write_photos(tmp_path)
    report = tmp_path / "run/report.html"
    training = onward.start("train", *WORDS, "trainer.max_epochs=100000", "checkpoint.keep_last=-1")
    training.wait_until((tmp_path / "run/checkpoints/best.ckpt").exists)
    onward("report", "run_dir=run")
    assert re.search("running.*Confusion matrix", Page(report).text)
    training.send(signal.SIGTERM)
    training.finish(128 + signal.SIGTERM)
    assert re.search("stopped.*are left out.*Loss", Page(report).text)
    shutil.rmtree(tmp_path / "photos")
    onward("report", "run_dir=run")
    assert re.search("are left out.*photos does not exist.*Loss", Page(report).text)
