import os
import shutil
import signal
import socket
import threading
import time
from contextlib import closing

import paramiko
import pytest

from onward.engine.checkpoint import remote
from tests.engine.checkpoint.sftp import Sftp
from tests.noisy_task import Saboteur
from tests.runs import NOISY, RESUME, assert_same_runs, flip_bit, sabotage, saved_steps
from tests.s3 import running_s3

STOP = sabotage("on_train_batch_end 7 SIGTERM")


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    return module_onward.cwd / "unbroken"


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.mark.slow
def test_an_empty_disk_continues_from_a_mirror_folder(onward, tmp_path, unbroken):
    onward(*NOISY, "run_dir=old", "checkpoint.mirror=copy", env=STOP, status=143)
    shutil.rmtree(tmp_path / "old")
    assert "at step 7" in onward(*RESUME, "checkpoint.mirror=copy").output
    (run,) = (tmp_path / "runs").iterdir()
    assert_same_runs(unbroken, run)
    assert saved_steps(tmp_path / "copy") == saved_steps(run)
    assert "nothing to do" in onward(*RESUME, "checkpoint.mirror=copy").output
    assert list((tmp_path / "runs").iterdir()) == [run]


@pytest.mark.slow
def test_damage_on_either_side_is_made_good_from_the_other(onward, tmp_path, unbroken):
    onward(*NOISY, "run_dir=run", "checkpoint.mirror=copy", env=STOP, status=143)
    shutil.copytree(tmp_path / "copy", tmp_path / "bad")
    flip_bit(tmp_path / "run/checkpoints/last.ckpt")
    assert "at step 7" in onward(*RESUME, "run_dir=run").output
    flip_bit(tmp_path / "bad/checkpoints/step-00000007.ckpt")
    assert "at step 6" in onward(*RESUME, "run_dir=new", "checkpoint.mirror=bad").output
    assert_same_runs(unbroken, tmp_path / "run")
    assert_same_runs(unbroken, tmp_path / "new")


def test_the_mirror_of_another_run_is_not_overwritten(onward, tmp_path):
    onward(*NOISY, "run_dir=one", "checkpoint.mirror=copy", env=STOP, status=143)
    assert "another run" in onward(*NOISY, "run_dir=two", "checkpoint.mirror=copy", status=2).output
    assert saved_steps(tmp_path / "copy")[-1] == 7


@pytest.mark.slow
def test_a_killed_run_continues_from_s3_on_an_empty_disk(onward, tmp_path, unbroken, s3):
    command = (*NOISY, "checkpoint.mirror=s3://runs/killed", "ckpt_path=last")
    first = onward.start(*command, "run_dir=old", env=sabotage("on_train_batch_end 7 pause"))
    first.wait_until(lambda: 6 in s3.steps("killed"))
    first.send(signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    shutil.rmtree(tmp_path / "old")
    assert "at step 6" in onward(*command, "run_dir=new").output
    assert_same_runs(unbroken, tmp_path / "new")
    assert s3.steps("killed") == saved_steps(tmp_path / "new")


@pytest.mark.slow
def test_training_goes_on_through_an_outage_and_the_mirror_catches_up(onward, tmp_path, s3):
    s3.client.create_bucket(Bucket="shaky")
    command = onward.start(
        *NOISY,
        "checkpoint.mirror=s3://shaky/run",
        "run_dir=run",
        env=sabotage("on_fit_start 0 pause"),
    )
    command.wait_until(lambda: "paused" in command.output)
    command.wait_until(lambda: "summary.json" in str(s3.client.list_objects_v2(Bucket="shaky")))
    for entry in s3.client.list_objects_v2(Bucket="shaky")["Contents"]:
        s3.client.delete_object(Bucket="shaky", Key=entry["Key"])
    s3.client.delete_bucket(Bucket="shaky")
    (tmp_path / "go").touch()
    command.wait_until(
        lambda: "Will keep trying" in command.output and "Finished" in command.output
    )
    s3.client.create_bucket(Bucket="shaky")
    assert "caught up" in command.finish().output
    output = onward(*RESUME, "checkpoint.mirror=s3://shaky/run", "run_dir=new").output
    assert "finished, at step 12" in output


@pytest.mark.slow
def test_an_unreachable_mirror_is_not_taken_for_an_empty_one(onward, tmp_path, s3):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        output = onward(
            *NOISY, "checkpoint.mirror=s3://runs/x", "ckpt_path=last", env=env, status=2
        ).output
    assert "Cannot reach checkpoint.mirror" in output
    assert not list(tmp_path.glob("runs/*"))


def test_a_mirror_that_lost_its_settings_is_not_taken_for_an_empty_one(onward, tmp_path):
    onward(*NOISY, "run_dir=one", "checkpoint.mirror=copy", env=STOP, status=143)
    (tmp_path / "copy/config.yaml").write_text("")
    command = (*NOISY, "run_dir=two", "checkpoint.mirror=copy", "ckpt_path=last")
    assert "no readable config.yaml" in onward(*command, status=2).output


@pytest.mark.slow
def test_sftp_works_and_its_outages_are_survived(onward, tmp_path, unbroken):
    (tmp_path / "server").mkdir()
    with closing(Sftp(tmp_path / "server")) as sftp:
        command = (*NOISY, f"checkpoint.mirror={sftp.url}/a/run", "ckpt_path=last")
        env = sftp.known_to(tmp_path)
        onward(*command, "run_dir=old", env=env | STOP, status=143)
        assert saved_steps(sftp.root / "a/run") == saved_steps(tmp_path / "old")
        sftp.go_down()
        refused = onward(*command, "run_dir=new", env=env, status=2).output
        assert "Cannot reach" in refused
        assert "Traceback" not in refused
        going_on = onward.start(*command, "run_dir=old", env=env)
        going_on.wait_until(lambda: "Finished" in going_on.output and "trying" in going_on.output)
        sftp.is_up = True
        assert "caught up" in going_on.finish().output
        assert "finished, at step 12" in onward(*command, "run_dir=new", env=env).output
    assert_same_runs(unbroken, tmp_path / "new")


def test_sftp_sends_nothing_to_a_host_whose_key_is_not_known(onward, tmp_path):
    with closing(Sftp(tmp_path)) as sftp:
        command = (*NOISY, f"checkpoint.mirror={sftp.url}/run")
        env = sftp.known_to(tmp_path, paramiko.ECDSAKey.generate())
        assert "ssh-keygen -R" in onward(*command, env=env, status=2).output
        (tmp_path / ".ssh/known_hosts").unlink()
        said = onward(*command, env=env, status=2).output
        assert "known_hosts" in said and "ssh -p" in said
        assert sftp.passwords == []


class Impatient(Saboteur):
    """Seconds in place of the half minute for a call and the minute for the exit."""

    def on_fit_start(self, *_):
        from onward.engine.checkpoint import mirror

        remote.STALL_SECONDS, mirror.CLOSING_SECONDS = 2, 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sftp", "s3"])
def test_a_frozen_server_does_not_hold_up_the_exit(onward, tmp_path, s3, kind):
    with closing(Sftp(tmp_path)) as sftp:
        url = f"{sftp.url}/frozen" if kind == "sftp" else "s3://runs/frozen"
        command = onward.start(
            *(*NOISY, f"checkpoint.mirror={url}", "run_dir=run"),
            f"callbacks.saboteur._target_={__name__}.Impatient",
            env=sftp.known_to(tmp_path) | sabotage("on_train_batch_end 7 pause"),
        )
        command.wait_until(lambda: 6 in s3.steps("frozen") + saved_steps(tmp_path / "frozen"))
        sftp.answers.clear()
        s3.process.send_signal(signal.SIGSTOP)
        try:
            (tmp_path / "go").touch()
            command.wait_until(lambda: "Finished" in command.output)
            command.process.join(120)
            assert command.process.exitcode == 0 and "is behind this run" in command.output
        finally:
            s3.process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_slow_transfer_goes_on_while_it_moves_and_a_stalled_one_fails(tmp_path, monkeypatch):
    """A named pipe stands for the network."""
    monkeypatch.setattr(remote, "STALL_SECONDS", 1.5)
    (source := tmp_path / "source").write_bytes(bytes(12 * 2**22))
    os.mkfifo(pipe := tmp_path / "pipe")

    def read_slowly():
        with pipe.open("rb") as file:
            while file.read(2**22):
                time.sleep(0.2)

    threading.Thread(target=read_slowly, daemon=True).start()
    remote.Remote(str(tmp_path)).put_file(source, str(pipe))
    os.mkfifo(unread := tmp_path / "unread")
    with pytest.raises(TimeoutError):
        remote.Remote(str(tmp_path)).put_file(source, str(unread))
    unread.read_bytes()  # which ends the call that was left behind
