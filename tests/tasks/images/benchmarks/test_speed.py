"""The benchmark's arithmetic and its reading of other programs. Nothing here is timed."""

import gzip
import json
import math
import struct
import sys
import time
from functools import partial

import pytest

from benchmarks.speed import __main__ as speed
from benchmarks.speed import accuracy, peers, relay
from benchmarks.speed.curves import Curve, fastest, our_curve
from benchmarks.speed.figures import Ratio, turns
from benchmarks.speed.options import Options
from benchmarks.speed.scale import write_share

TIMM_LINE = "Test: [{:>4}/9]  Time: 0.1 (0.1)  Acc@1: 100.000 ({:>7.3f})  Acc@5: 100.000 (100.000)"


def peer_that_prints(*lines, then="import time; time.sleep(600)"):
    code = f"print({chr(10).join(lines)!r}, flush=True); {then}"
    return peers.Peer([sys.executable, "-c", code], peers.TIMM_SCORE)


def test_a_ratio_is_of_medians_and_its_spread_covers_every_pairing():
    ratio = Ratio("time", "s", [40, 50, 90], [10, 8, 20], at_least=5)
    assert str(ratio).startswith("time: 5.00x (2.00 to 11.25), target 5 or more: met")


@pytest.mark.parametrize(
    ("below", "options", "verdict"),
    [
        (10, {"at_least": 5}, "MISSED"),
        (10, {"at_least": 5, "cut_short": True}, "undecided"),
        (5, {"at_least": 5, "cut_short": True}, "met"),
        (math.inf, {"at_least": 5, "cut_short": True}, "MISSED"),
        (10, {"at_most": 3}, "MISSED"),
        (10, {"at_most": 4}, "met"),
    ],
)
def test_verdicts(below, options, verdict):
    assert Ratio("time", "s", [40], [below], **options).verdict.endswith(f": {verdict}")


def test_trials_alternate_their_order():
    assert "".join(name for _, name in turns("abc", 3)) == "abccbaabc"


def write_each_step(path, letter, steps):
    for _ in range(steps):
        with path.open("a") as file:
            file.write(letter)
        relay.end_step()


@pytest.mark.slow
def test_a_relay_lets_one_process_step_at_a_time_and_names_one_that_ends_early(tmp_path):
    runners = {name: partial(write_each_step, tmp_path / "order", name, 4) for name in "ab"}
    seconds = relay.step_seconds(runners, 3)
    assert (tmp_path / "order").read_text() == "abbaab"
    assert [len(seconds[name]) for name in "ab"] == [3, 3]
    with pytest.raises(SystemExit, match="a ended before"):
        relay.step_seconds(runners, 5)


def test_the_faster_peer_counts_and_a_stopped_one_gives_a_bound():
    curves = [Curve([(10, 0.8), (30, 0.9)], 30), Curve([(20, 0.85)], 25)]
    assert fastest(curves, 0.85) == (20, False)
    assert fastest(curves, 0.95) == (25, True)


def test_a_run_that_never_reaches_the_accuracy_wins_nothing():
    goal, race = accuracy.Goal("defaults", [], 0.9, 2), {"timm": Curve([(100, 0.95)], 100)}
    ratios = list(accuracy.ratios("tiles", goal, [Curve([(5, 0.8)], 6)], [race]))
    assert [ratio.value for ratio in ratios] == [0, 0]


@pytest.mark.parametrize(("gave_up_at", "verdict"), [(70, "MISSED"), (55, "undecided")])
def test_a_peer_that_gave_up_matters_only_if_it_could_move_the_median(gave_up_at, verdict):
    ends = [(50, 0.9), (60, 0.9), (gave_up_at, 0.8)]
    races = [{"timm": Curve([end], end[0])} for end in ends]
    goal = accuracy.Goal("defaults", [], 0.9, 2)
    ratio, _ = accuracy.ratios("tiles", goal, [Curve([(40, 0.9)], 40)], races)
    assert ratio.verdict.endswith(verdict)


def test_our_curve_is_read_from_a_real_log(onward, images, tmp_path):
    launched = time.time()
    settings = ("model=small_cnn", "trainer.max_epochs=2", "threads=1", "logger=csv")
    onward("train", f"data.root={images}", *settings, "run_dir=run")
    seconds = time.time() - launched
    curve = our_curve((tmp_path / "run/run.log").read_text(), launched, seconds)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    (first, _), (second, _) = curve.points
    assert 0 < first <= second < seconds
    assert curve.best == pytest.approx(summary["metrics"]["val/acc"], abs=1e-4)


def test_a_peer_is_stopped_at_the_target_by_whole_validations_only(tmp_path):
    scores = [(0, 99), (9, 50), (0, 99), (9, 91), (9, 95)]
    peer = peer_that_prints(*(TIMM_LINE.format(*score) for score in scores))
    curve = peer.run(seed=0, target=0.9, cap=300, cwd=tmp_path)
    assert [score for _, score in curve.points] == [0.5, 0.91]


def test_a_peer_is_stopped_at_the_cap(tmp_path):
    assert peer_that_prints("loading").run(seed=0, target=0.9, cap=0.2, cwd=tmp_path).points == []


def test_a_peer_that_crashes_is_not_counted_as_slow(tmp_path):
    peer = peer_that_prints(TIMM_LINE.format(9, 50), then="raise OSError('no weights')")
    with pytest.raises(SystemExit, match="no weights"):
        peer.run(seed=0, target=0.9, cap=300, cwd=tmp_path)


def test_typed_settings_replace_one_peers_recipe(tmp_path):
    (tmp_path / "train/cat").mkdir(parents=True)
    places = ["--timm-script", str(tmp_path), "--fastai-python", sys.executable]
    chosen = speed.parse([*places, "--timm-args", "--lr 0.5 --output 'a b'", "--peer-epochs", "9"])
    del chosen["rows"], chosen["json"]
    found = accuracy.available_peers(Options(tmp_path, **chosen), tmp_path, "tiles")
    assert found["timm"].command[-5:] == ["--lr", "0.5", "--output", "a b", "--seed"]
    assert "--layer-decay" not in found["timm"].command
    recipe = peers.RECIPES["fastai", "tiles"]
    positional = [str(tmp_path), peers.MODEL, str(recipe.size), "9"]
    assert found["fastai"].command[2:] == [*recipe.flags.split(), *positional]


def test_a_share_of_an_archive_keeps_its_first_items(tmp_path):
    whole = b"\0\0\x08\x03" + struct.pack(">3I", 20, 2, 3) + bytes(range(120))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(whole))
    (archive,) = write_share(tmp_path, tmp_path / "tenth", 10).iterdir()
    expected = b"\0\0\x08\x03" + struct.pack(">3I", 2, 2, 3) + bytes(range(12))
    assert gzip.decompress(archive.read_bytes()) == expected


def test_rows_without_their_data_say_what_they_need(capsys, monkeypatch):
    for changed in ("ONWARD_CACHE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(changed, "")
    speed.main(["accuracy", "scale"])
    output = capsys.readouterr().out
    assert all(f"needs --{option}" in output for option in ("photos", "tiles", "fashion-mnist"))
