import re

from tests.engine.report.pages import Page


def test_any_task_gets_curves_and_settings(onward, tmp_path):
    onward("train", "experiment=tabular", "trainer.max_epochs=2", "run_dir=run")
    text = Page(tmp_path / "run/report.html").text
    assert re.search("finished.*val/loss.*trainer.max_epochs 2.*torch", text)
    assert "left out" not in text


def test_a_folder_without_a_run_is_refused(onward, tmp_path):
    assert "There is no run in ." in onward("report", "run_dir=.", status=2).output
    assert not list(tmp_path.iterdir())
