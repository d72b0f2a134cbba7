import shutil

import pytest

from tests.network import trackers_offline


@pytest.mark.slow
def test_pages_and_trackers_show_paths_from_the_data_or_the_run(
    onward, tmp_path, images, monkeypatch
):
    from mlflow import MlflowClient

    photos = shutil.copytree(images, tmp_path / "alice/data/photos")
    first, second = sorted((photos / "val").iterdir())[:2]
    min(first.iterdir()).rename(second / "mislabelled.png")
    env, run = {"HOME": str(tmp_path / "alice")}, f"run_dir={tmp_path / 'alice/work/run'}"
    words = (f"data.root={photos}", "model=small_cnn", "trainer.max_epochs=2", "logger=mlflow")
    with trackers_offline(monkeypatch, tmp_path):
        onward("train", run, *words, env=env)
    onward("eval", run, "report=scores.html", env=env)
    onward("review", run, env=env)
    pages = [page.read_text() for page in tmp_path.rglob("*.html")]
    assert len(pages) == 3 and not any("alice" in page or str(tmp_path) in page for page in pages)
    assert sum('alt="photos/val/' in page for page in pages) >= 2
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("onward").experiment_id])
    assert (tracked.data.params["data.root"], tracked.data.params["run_dir"]) == ("photos", "run")
