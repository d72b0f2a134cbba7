"""The GPU check's own commands, on a CPU. No speed is asserted."""

import pytest

from benchmarks.gpu import loops
from benchmarks.gpu.__main__ import ROWS, Check


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS[1:], ids=str)
def test_each_network_trains_with_no_download_and_is_compared(row, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loops, "_steps_a_second", lambda step: step() or 1.0)
    check = Check(tmp_path, ["trainer.accelerator=cpu", "trainer.max_epochs=2"], "cpu")
    check.row(*row)
    said = capsys.readouterr().out
    assert "x the plain loop" in said and "FAILED" not in said
