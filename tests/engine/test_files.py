import subprocess
import sys

import pytest

from onward.engine.errors import UserError
from onward.engine.files import writing
from onward.engine.run import Run, read_metrics


def test_a_failed_write_names_the_path_the_reason_and_the_fix(tmp_path):
    with pytest.raises(UserError) as caught, writing("out", "Try elsewhere."):
        tmp_path.write_text("it is a folder")
    assert str(caught.value) == "Cannot write to out: Is a directory.\nFix: Try elsewhere."
    with pytest.raises(UserError, match="out: no errno"), writing("out"):
        raise OSError("no errno")


def test_runs_of_the_same_second_get_their_own_folders(tmp_path):
    assert len({Run.create("x", tmp_path).folder for _ in range(4)}) == 4


def test_metrics_are_read_without_empty_cells_or_a_half_written_row(tmp_path):
    path = tmp_path / "metrics.csv"
    assert list(read_metrics(path)) == []
    path.write_bytes(b'step,loss,"a\rb"\r\n1,,2\r\n2,0.5,,stray\r\n3,0.')
    assert list(read_metrics(path)) == [{"step": "1", "a\rb": "2"}, {"step": "2", "loss": "0.5"}]


def test_reading_metrics_for_a_report_imports_no_torch():
    script = "import sys, onward.engine.report.page; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
