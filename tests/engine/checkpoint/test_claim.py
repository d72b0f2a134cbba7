"""A mirror belongs to one run, and no other history replaces a folder's checkpoints."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from onward.engine.checkpoint.mirror import Claimant, Mirror, MirrorTaken
from onward.engine.run import Run
from tests.runs import NOISY, RESUME, assert_same_runs, sabotage, saved_steps

STOP = sabotage("on_train_batch_end 7 SIGTERM")
MIRROR = "checkpoint.mirror=mirror"


@pytest.fixture(scope="module")
def unbroken(module_onward):
    module_onward(*NOISY, "run_dir=unbroken")
    return module_onward.cwd / "unbroken"


@pytest.fixture
def original(onward, tmp_path):
    onward(*NOISY, "run_dir=original", MIRROR, env=STOP, status=143)
    return tmp_path / "original"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_copy_leaves_the_mirror_to_its_original(onward, tmp_path, original, unbroken):
    shutil.copytree(original, tmp_path / "copy")
    before, other = contents(tmp_path / "mirror"), (*RESUME, "run_dir=copy", "optimizer.lr=0.1")
    assert "of which this is a copy" in onward(*other, MIRROR, status=2).output
    assert "goes on without a mirror" in onward(*other).output
    assert "another history" in onward(*RESUME, "run_dir=copy", MIRROR, status=2).output
    assert contents(tmp_path / "mirror") == before
    assert "Warning" not in onward(*RESUME, "run_dir=original").output
    assert_same_runs(unbroken, original)
    assert saved_steps(tmp_path / "mirror") == saved_steps(original)


@pytest.mark.slow
@pytest.mark.parametrize("is_unclaimed", [False, True])
def test_another_history_is_neither_fetched_nor_overwritten(
    onward, tmp_path, original, unbroken, is_unclaimed
):
    onward(*RESUME, MIRROR, "run_dir=elsewhere", "optimizer.lr=0.1")
    for claim in tmp_path.glob("*/.claim") if is_unclaimed else ():
        claim.unlink()
    before = contents(tmp_path / "mirror")
    refusal = onward(*RESUME, MIRROR, "run_dir=original", status=2).output
    assert "another history of this run (optimizer.lr: 0.003 -> 0.1)" in refusal
    assert "goes on without a mirror" in onward(*RESUME, "run_dir=original").output
    assert_same_runs(unbroken, original)
    assert contents(tmp_path / "mirror") == before


@pytest.mark.slow
def test_a_moved_or_stale_folder_goes_on_with_its_mirror(onward, tmp_path, original, unbroken):
    moved = original.rename(tmp_path / "moved")
    stop = sabotage("on_train_batch_end 10 SIGTERM")
    onward(*RESUME, MIRROR, "run_dir=elsewhere", env=stop, status=143)
    output = onward(*RESUME, "run_dir=moved").output
    assert "at step 10" in output
    assert "Warning" not in output
    assert_same_runs(unbroken, moved)
    assert saved_steps(tmp_path / "mirror") == saved_steps(moved)


@pytest.mark.slow
def test_the_same_settings_with_other_results_are_another_history(onward, tmp_path, original):
    onward(*RESUME, MIRROR, "run_dir=elsewhere")
    metrics = tmp_path / "mirror/metrics.csv"
    metrics.write_bytes(metrics.read_bytes().replace(b"\n5,1,", b"\n5,2,"))
    assert "differ at step 5" in onward(*RESUME, MIRROR, "run_dir=original", status=2).output
    assert saved_steps(original)[-1] == 7


def test_of_two_runs_started_together_one_has_the_mirror(onward, tmp_path):
    commands = {
        seed: onward.start(*NOISY, MIRROR, f"run_dir=run{seed}", f"seed={seed}") for seed in (1, 2)
    }
    results = {seed: command.finish(None) for seed, command in commands.items()}
    winner, loser = sorted(results, key=lambda seed: results[seed].status)
    assert (results[winner].status, results[loser].status) == (0, 2)
    assert "another run" in results[loser].output
    assert yaml.safe_load((tmp_path / "mirror/config.yaml").read_text())["seed"] == winner
    assert saved_steps(tmp_path / "mirror") == saved_steps(tmp_path / f"run{winner}")


def test_of_claims_made_in_the_same_instant_one_stands(tmp_path):
    checked = threading.Barrier(3)

    class Racing(Mirror):
        def put(self, *arguments, **named):
            checked.wait()
            super().put(*arguments, **named)

    def takes(name):
        (tmp_path / name).mkdir()
        try:
            Claimant(Racing(str(tmp_path / "mirror")), Run(tmp_path / name), name).take()
        except MirrorTaken:
            return False
        return True

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(takes, "abc")) == 1


@pytest.mark.slow
def test_a_running_launch_keeps_its_mirror_and_stops_writing_once_it_is_lost(onward, tmp_path):
    running = onward.start(
        *NOISY, MIRROR, "run_dir=run", env=sabotage("on_train_batch_end 7 pause")
    )
    running.wait_until(lambda: '"saved_step": 6' in read(tmp_path / "mirror/summary.json"))
    assert "in use by another run" in onward(*RESUME, MIRROR, "run_dir=second", status=2).output
    claim = '{"run": "", "folder": "/on/another/machine", "tokens": ["theirs"]}'
    (tmp_path / "mirror/.claim").write_text(claim)
    before = contents(tmp_path / "mirror")
    (tmp_path / "go").touch()
    assert running.finish().output.count("no longer mirrored") == 1
    assert contents(tmp_path / "mirror") == before


def read(path):
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize("name", ["config.yaml", "metrics.csv", "notes.txt"])
def test_a_strangers_file_is_not_overwritten(onward, tmp_path, name):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror" / name).write_text("id: mine")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").touch()
    command = (*NOISY, MIRROR, "run_dir=run", "ckpt_path=last")
    assert f"holds a {name}" in onward(*command, status=2).output
    assert contents(tmp_path / "mirror") == {tmp_path / "mirror" / name: b"id: mine"}


def test_a_refused_run_leaves_no_claim(onward, tmp_path):
    onward(*NOISY, MIRROR, "+model.no_such_argument=1", status=2)
    assert (tmp_path / "mirror").is_dir()
    assert not contents(tmp_path / "mirror")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["copy/.claim", "*/.claim"])
def test_a_copy_is_known_without_its_claim(onward, tmp_path, original, lost):
    shutil.copytree(original, tmp_path / "copy")
    for claim in tmp_path.glob(lost):
        claim.unlink()
    before, other = contents(tmp_path / "mirror"), (*RESUME, "run_dir=copy", "optimizer.lr=0.1")
    assert "this is a copy" in onward(*other, f"{MIRROR}/", status=2).output
    assert contents(tmp_path / "mirror") == before


@pytest.mark.slow
def test_a_refused_launch_does_not_turn_a_copy_into_the_original(onward, tmp_path, original):
    shutil.copytree(original, tmp_path / "copy")
    before = contents(tmp_path / "mirror")
    onward(*RESUME, "run_dir=copy", "+model.no_such_argument=1", status=2)
    assert "without a mirror" in onward(*RESUME, "run_dir=copy", "optimizer.lr=0.1").output
    assert contents(tmp_path / "mirror") == before


@pytest.mark.slow
def test_a_copy_that_is_asked_to_fetches_and_carries_on(onward, tmp_path, original, unbroken):
    copy = shutil.copytree(original, tmp_path / "copy")
    onward(*RESUME, "run_dir=original", env=sabotage("on_train_batch_end 10 SIGTERM"), status=143)
    assert "at step 10" in onward(*RESUME, "run_dir=copy", MIRROR).output
    assert_same_runs(unbroken, copy)


@pytest.mark.slow
def test_the_mirror_names_which_of_two_twins_continues(onward, tmp_path):
    onward(*NOISY, "run_dir=runs/b", MIRROR, env=STOP, status=143)
    for name in "ac":
        shutil.copytree(tmp_path / "runs/b", tmp_path / "runs" / name)
    assert "Resuming runs/b" in onward(*RESUME, MIRROR).output


@pytest.mark.slow
def test_a_run_extended_elsewhere_goes_on_under_the_same_command(onward, tmp_path, original):
    longer = (*RESUME, MIRROR, "trainer.max_epochs=4")
    stop = sabotage("on_train_batch_end 14 SIGTERM")
    onward(*longer, "run_dir=elsewhere", env=stop, status=143)
    assert "at step 14" in onward(*longer, "run_dir=original").output
    assert saved_steps(tmp_path / "mirror") == saved_steps(original)


@pytest.mark.slow
def test_a_folder_that_lost_checkpoints_is_first_brought_up_to_its_mirror(onward, original):
    for name in ("last.ckpt", "best.ckpt", "step-00000007.ckpt"):
        (original / "checkpoints" / name).unlink()
    sixth = f"ckpt_path={original}/checkpoints/step-00000006.ckpt"
    assert "is ahead of this folder" in onward(*RESUME[:-1], sixth, MIRROR, status=2).output
    assert "at step 7" in onward(*RESUME[:-1], "ckpt_path=original").output


@pytest.mark.slow
def test_a_fetch_and_a_fork_keep_the_users_files(onward, tmp_path, original):
    for folder in ("original", "mirror", "fetched", "forked", "mirror/photos"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "notes.txt").write_text(folder)
    (tmp_path / "fetched/metrics.csv").write_text("mine")
    assert "which no run made" in onward(*RESUME, MIRROR, "run_dir=fetched", status=2).output
    (tmp_path / "fetched/metrics.csv").unlink()
    onward(*RESUME, MIRROR, "run_dir=fetched")
    onward(*RESUME[:-1], "ckpt_path=original", "run_dir=forked")
    for folder in ("fetched", "forked"):
        assert (tmp_path / folder / "notes.txt.old").read_text() == folder
    assert not (tmp_path / "fetched/photos").exists()
