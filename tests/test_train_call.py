"""`onward.train`."""

import signal
import threading
import time

import pytest

import onward
from tests.runs import TABULAR, assert_same_runs, saved_steps


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_mistake_is_a_user_error_with_the_fix(tmp_path):
    with pytest.raises(onward.UserError) as caught:
        onward.train(*TABULAR[1:], epochs=3)
    assert caught.value.fix == "Write trainer.max_epochs=3."
    with pytest.raises(onward.UserError, match="one run"):
        onward.train("-m", "seed=1,2")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_interrupt_saves_and_the_same_call_continues(tmp_path, capsys):
    words = (*TABULAR[1:], "trainer.max_epochs=40")

    def interrupt():
        deadline = time.monotonic() + 300
        while not any(tmp_path.glob("runs/*/checkpoints/*.ckpt")) and time.monotonic() < deadline:
            time.sleep(0.005)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        onward.train(*words)
    signal.signal(signal.SIGINT, before)
    (folder,) = (tmp_path / "runs").iterdir()
    assert 0 < saved_steps(folder)[-1] < 200
    continued, unbroken = onward.train(*words), onward.train(*words)
    assert continued.folder.samefile(folder) and not unbroken.folder.samefile(folder)
    assert_same_runs(continued, unbroken)
    assert f"{continued.metrics['val/loss']:.4f}" in capsys.readouterr().out
