import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.runs import summary

NOTEBOOK = Path(__file__).parents[3] / "docs/example.ipynb"


@pytest.mark.slow
def test_the_example_runs_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [str(cell.get("outputs")) for cell in notebook.cells]
    assert [summary(run)["status"] for run in (tmp_path / "runs").iterdir()] == ["finished"] * 2
    assert any("val/acc" in text and "Data: 3 classes" in text for text in shown)
    assert any("trainer.max_epochs=10" in text for text in shown)
    assert "Prediction(" in shown[-1] and "label='0'" in shown[-1]
