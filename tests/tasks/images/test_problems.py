"""Multi-label and regression, through the real commands."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from onward import load
from onward.tasks.images.config import STRATEGIES

COLOURS = ("red", "green", "blue")
SMALL = ("model=small_cnn", "data.image_size=16", "data.batch_size=12", "logger=csv", "threads=1")
SCORES = {"multilabel": ("map", "f1"), "regression": ("mae", "r2")}
both = pytest.mark.parametrize("problem", SCORES)


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    """Each channel is on or off, which is a label. The value is 1000 and 10 for each that is on."""
    root, noise = tmp_path_factory.mktemp("lamps"), np.random.default_rng(0)
    tables = {"multilabel": ["file,split,red,green,blue"], "regression": ["file,split,watts"]}
    for number in range(80):
        on = np.array([number >> bit & 1 for bit in range(3)])
        pixels = noise.integers(0, 60, (16, 24, 3)) + 180 * on
        Image.fromarray(pixels.astype("uint8")).save(root / f"p{number:02}.png")
        start = f"p{number:02}.png,{'train' if number < 48 else 'val' if number < 64 else 'test'}"
        tables["multilabel"].append(f"{start},{','.join(map(str, on))}")
        tables["regression"].append(f"{start},{1000 + 10 * on.sum()}")
    for problem, rows in tables.items():
        (root / f"{problem}.csv").write_text("\n".join(rows))
    return root


def settings(lamps, problem):
    typed = ["data.problem=regression", "data.fit=pad", "model.taps=1", "model.tap_spread=true"]
    typed = typed if problem == "regression" else []
    return (*SMALL, f"data.labels={lamps / problem}.csv", *typed)


@pytest.fixture(scope="module", params=SCORES)
def finished(request, module_onward, lamps):
    problem = request.param
    words = (*settings(lamps, problem), f"run_dir={problem}", "trainer.max_epochs=12")
    return problem, module_onward.cwd / problem, module_onward("train", *words).output


def best_scores(run):
    return torch.load(run / "checkpoints/best.ckpt", weights_only=True)["onward"]["metrics"]


def predicted(onward, model, lamps):
    onward("predict", f"ckpt_path={model}", f"input={lamps}", "output=out.csv")
    with (onward.cwd / "out.csv").open(encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["path"].endswith(".png")]


@pytest.mark.slow
def test_it_learns_and_is_scored_as_its_predictions_deserve(onward, finished, lamps):
    problem, run, output = finished
    rows, scores = predicted(onward, run, lamps)[48:64], best_scores(run)
    truth = [[c for bit, c in enumerate(COLOURS) if n >> bit & 1] for n in range(48, 64)]
    assert f"labels from {problem}.csv" in output
    if problem == "multilabel":
        assert [row["label"] for row in rows] == [";".join(sorted(on)) for on in truth]
        assert (scores["val/map"], scores["val/f1"]) == (1, 1)
    else:
        values = np.array([1000 + 10 * len(on) for on in truth])
        errors = np.array([float(row["value"]) for row in rows]) - values
        assert scores["val/mae"] == pytest.approx(abs(errors).mean(), abs=0.01)
        assert scores["val/r2"] == pytest.approx(1 - (errors**2).mean() / values.var(), abs=0.002)
        assert scores["val/r2"] > 0.7


def test_eval_repeats_the_scores_and_the_report_suits_them(onward, finished, tmp_path):
    problem, run, _ = finished
    onward("eval", f"ckpt_path={run}", "output=scores.json")
    written = (tmp_path / "scores.json").read_text()
    for name in SCORES[problem]:
        assert json.dumps(best_scores(run)[f"val/{name}"])[:6] in written
        assert f"test/{name}" in written
    page = (run / "report.html").read_text().lower()
    for words in (
        ("precision", "recall", "threshold") if problem == "multilabel" else ("predicted",)
    ):
        assert words in page
    assert "confusion" not in page


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["safetensors", "onnx", "pt2"])
def test_an_export_answers_as_its_run(onward, finished, lamps, kind):
    problem, run, _ = finished
    onward("export", f"ckpt_path={run}", f"format={kind}", "output=export")
    one, other = (predicted(onward, model, lamps) for model in (run, "export"))
    if problem == "multilabel":
        assert [row["label"] for row in one] == [row["label"] for row in other]
    else:
        values = [[float(row["value"]) for row in rows] for rows in (one, other)]
        assert values[0] == pytest.approx(values[1], abs=0.01)
        (answer,) = load(onward.cwd / "export").predict([lamps / "p00.png"])
        assert answer.value == pytest.approx(values[0][0], abs=0.01)


def resumes_exactly(onward, words, step=6):
    saving = ("checkpoint.every_n_steps=1", "checkpoint.keep_last=-1", "trainer.max_epochs=3")
    onward("train", *words, *saving, "run_dir=whole", "model.dropout=0.2", "data.augment=standard")
    onward("train", f"ckpt_path=whole/checkpoints/step-{step:08}.ckpt", "run_dir=again")
    ends = [torch.load(onward.cwd / run / "checkpoints/last.ckpt") for run in ("whole", "again")]
    torch.testing.assert_close(*(end["state_dict"] for end in ends), rtol=0, atol=0)
    assert ends[0]["onward"]["metrics"] == ends[1]["onward"]["metrics"]


@pytest.mark.slow
@both
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_resumes_exactly(onward, lamps, problem, strategy):
    words = (f"finetune={strategy}", "finetune.fit_head=true")
    resumes_exactly(onward, (*settings(lamps, problem), *words))


@both
@pytest.mark.slow
def test_two_processes_resume_exactly_and_score_as_one_does(onward, lamps, problem):
    words = ("trainer.devices=2", "data.balanced=true", "model.mixup=0.2")
    resumes_exactly(onward, (*settings(lamps, problem), *words))
    onward("eval", "ckpt_path=whole", "trainer.devices=1", "output=scores.json")
    name = f"val/{SCORES[problem][1]}"
    alone = json.loads((onward.cwd / "scores.json").read_text())
    assert alone["metrics"][name] == pytest.approx(
        best_scores(onward.cwd / "whole")[name], abs=1e-4
    )


@both
@pytest.mark.slow
def test_the_doctor_finds_nothing_wrong(onward, lamps, problem):
    assert "FAIL" not in onward("doctor", *settings(lamps, problem)).output


@pytest.mark.slow
def test_the_test_split_has_no_say_in_the_thresholds(onward, lamps, tmp_path):
    rows = (lamps / "multilabel.csv").read_text().splitlines()
    spoilt = [row[: -len("0,0,0")] + "1,1,0" if ",test," in row else row for row in rows]
    states = []
    for name, lines in {"sound": rows, "spoilt": spoilt}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
        words = (f"data.root={lamps}", f"data.labels={name}.csv", "trainer.max_epochs=2")
        onward("train", *SMALL, *words, f"run_dir={name}")
        states.append(torch.load(tmp_path / name / "checkpoints/best.ckpt")["state_dict"])
    assert any(key.startswith("objective.") for key in states[0])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_run_is_named_after_its_table(onward, lamps, tmp_path):
    onward("train", *settings(lamps, "multilabel"), "trainer.max_steps=1")
    assert [run.name.rpartition("_")[2] for run in tmp_path.glob("runs/2*")] == ["multilabel"]
