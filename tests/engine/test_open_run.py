"""The run folder of a plain script."""

import json
import logging
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import onward as package
from onward import OnwardError, UserError
from onward.engine.checkpoint.stock import read_start
from onward.engine.console import speaking
from onward.engine.run import Run
from tests.engine.checkpoint.test_mirror import s3  # noqa: F401
from tests.engine.script import fit, stock_fit, stop
from tests.runs import assert_same_runs, flip_bit, load, metric_rows, saved_steps, summary

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("runs") / "a", monitor="val_loss")
    return folder


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Checkpoints from each hook in which a stock Trainer saves."""
    folder = tmp_path_factory.mktemp("stock")
    rules = {
        "batch": {"every_n_train_steps": 1},
        "validation": {"save_on_train_epoch_end": False},
        "epoch": {"save_on_train_epoch_end": True, "every_n_epochs": 2},
    }
    savers = (
        ModelCheckpoint(folder, f"{name}-{{step}}", save_top_k=-1, **rule)
        for name, rule in rules.items()
    )
    trainer = stock_fit(folder, *savers, val_check_interval=2)
    trainer.save_checkpoint(folder / "end-step=8.ckpt")
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    stock_fit(folder, max_steps=6).save_checkpoint(folder / "end-step=6.ckpt")
    return folder


def stopped(folder, step=6, **arguments):
    with pytest.raises(SystemExit):
        fit(folder, at_step={step: stop}, **arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_python(code, *words):
    command = [sys.executable, "-c", f"from tests.engine.script import *\n{code}", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_summary_follows_a_stop_a_failure_and_the_end(tmp_path, unbroken, capsys):
    stopped(tmp_path, monitor="val_loss")
    assert (summary(tmp_path)["status"], summary(tmp_path)["global_step"]) == ("stopped", 6)
    assert "Stopped by SIGTERM, saved up to step 6" in capsys.readouterr().out
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, at_step={7: lambda: 1 / 0}, monitor="val_loss")
    assert summary(tmp_path)["status"] == "failed"
    assert "ZeroDivisionError" in (tmp_path / "run.log").read_text()
    assert capsys.readouterr().out.count("at step 6.") == 1
    fit(tmp_path, monitor="val_loss")
    assert_same_runs(tmp_path, unbroken)


@pytest.mark.slow
def test_a_second_process_is_kept_out_and_a_fit_imports_no_hydra(tmp_path):
    code = f"""import sys
before = {{"transformers"}}  # torchmetrics imports it, if it is installed
try: fit({str(tmp_path / "a")!r})
except onward.UserError as error: print(error)
fit({str(tmp_path / "b")!r})
heavy = {{"hydra", "onward.config", "timm", "transformers"}} - before
print("Imported:", *heavy & set(sys.modules))"""
    results = []
    fit(tmp_path / "a", at_step={2: lambda: results.append(in_python(code))})
    assert "is already running" in results[0].stdout, results[0].stderr
    assert "another default_root_dir" in results[0].stdout
    assert results[0].stdout.endswith("Imported:\n")


@pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_an_empty_disk_goes_on_from_the_mirror(tmp_path, unbroken, request, kind):
    if kind == "s3":
        request.getfixturevalue("s3")
    mirror = "s3://runs/script" if kind == "s3" else tmp_path / "mirror"
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "private.txt").write_text("not the run's")
    stopped(tmp_path / "old", mirror=mirror, monitor="val_loss")
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(UserError, match=r'(?s)^mirror=.*holds another run.*ckpt_path="last"'):
        fit(tmp_path / "other", None, mirror=mirror)
    fit(tmp_path / "new", at_step={1: pytest.fail}, mirror=mirror, monitor="val_loss")
    assert_same_runs(tmp_path / "new", unbroken)
    assert not list(tmp_path.rglob("private.txt"))


def test_a_run_does_not_take_the_mirror_of_another(tmp_path, unbroken):
    fit(tmp_path / "first", mirror=tmp_path / "mirror")
    before = contents(tmp_path / "mirror")
    shutil.copytree(unbroken, tmp_path / "second")
    (tmp_path / "second" / "summary.json").write_text("{")
    with pytest.raises(UserError, match="holds another run"):
        fit(tmp_path / "second", mirror=tmp_path / "mirror")
    assert contents(tmp_path / "mirror") == before


def test_a_url_as_the_folder_points_to_the_mirror(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="mirror="):
        fit("memory://bucket/run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["metrics.csv", "summary.json"])
def test_a_file_of_the_users_is_not_written_over(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=rf"(?s){name}.*default_root_dir"):
        fit(tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_run_lives_beside_the_users_other_files(tmp_path, stock):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("trainer: {max_epochs: 3}\n")
    (tmp_path / "run.log").write_text("python script.py > run.log")
    for name in ("step-2.ckpt", "epoch=1.ckpt"):
        shutil.copy(stock / "end-step=8.ckpt", tmp_path / "checkpoints" / name)
    before = contents(tmp_path)
    stopped(tmp_path, ckpt_path=None)
    assert fit(tmp_path, at_step={1: pytest.fail}).global_step == 12
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("ckpt_path", [None, "best", "checkpoints/step-00000004.ckpt", "stock"])
def test_the_later_history_of_a_run_is_never_lost(tmp_path, unbroken, stock, ckpt_path):
    run = shutil.copytree(unbroken, tmp_path / "a")
    before = contents(run / "checkpoints")
    if ckpt_path not in (None, "best"):
        ckpt_path = stock / "end-step=8.ckpt" if ckpt_path == "stock" else run / ckpt_path
    with pytest.raises(UserError, match=r'ckpt_path="last".*default_root_dir'):
        fit(run, ckpt_path, monitor="val_loss")
    assert contents(run / "checkpoints") == before
    assert summary(run) == summary(unbroken)


def test_a_branch_is_exact_and_the_same_call_continues_it(tmp_path, unbroken):
    start = unbroken / "checkpoints" / "best.ckpt"
    stopped(tmp_path, ckpt_path=start, monitor="val_loss")
    fit(tmp_path, start, at_step={5: pytest.fail}, monitor="val_loss")
    assert_same_runs(tmp_path, unbroken)


def test_a_damaged_last_checkpoint_gives_way_to_the_one_before(tmp_path, unbroken, capsys):
    stopped(tmp_path, monitor="val_loss")
    flip_bit(tmp_path / "checkpoints" / "last.ckpt")
    fit(tmp_path, at_step={4: pytest.fail}, monitor="val_loss")
    assert "step-00000006.ckpt is damaged" in capsys.readouterr().err
    assert_same_runs(tmp_path, unbroken)


@pytest.mark.parametrize("hook", ["batch", "validation", "epoch", "end"])
def test_the_place_of_a_stock_checkpoint_is_read_whichever_hook_saved_it(stock, hook):
    starts = [read_start(path) for path in stock.glob(f"{hook}-*.ckpt")]
    assert starts
    for start in starts:
        place = start.ours["position"]["epoch"], start.ours["batches_done"]
        assert (place, start.ours["logger_step"]) == (divmod(start.step, 4), start.step)


@pytest.mark.parametrize("name", ["batch-step=6", "epoch-step=8"])
def test_a_stock_last_checkpoint_is_continued_and_kept(tmp_path, stock, capsys, name):
    (tmp_path / "checkpoints").mkdir()
    last = shutil.copy(theirs := stock / f"{name}.ckpt", tmp_path / "checkpoints" / "last.ckpt")
    with pytest.raises(UserError, match='ckpt_path="last"'):
        fit(tmp_path, None)
    stopped(tmp_path, 10)
    fit(tmp_path)
    assert capsys.readouterr().err.count("not exact") == 1
    assert last.with_name("last.ckpt.stock").read_bytes() == theirs.read_bytes()
    trained = [(int(r["step"]), int(r["epoch"])) for r in metric_rows(tmp_path) if r["train_loss"]]
    assert trained == [(step, step // 4) for step in range(int(name[-1]), 12)]
    assert load(tmp_path)["optimizer_states"][0]["state"][0]["step"] == 12


def test_a_stock_checkpoint_that_cannot_be_continued_names_the_fix(tmp_path, stock):
    with pytest.raises(UserError, match=r"(?s)no optimizer state.*load_from_checkpoint"):
        fit(tmp_path, stock / "weights.ckpt")
    saved = torch.load(stock / "end-step=8.ckpt") | {"note": Namespace(a=1)}
    torch.save(saved, pickled := tmp_path / "pickled.ckpt")
    with pytest.raises(UserError, match=r"(?s)argparse.Namespace.*weights_only=False"):
        fit(tmp_path, pickled)
    fit(tmp_path, pickled, at_step={8: pytest.fail}, weights_only=False)
    assert saved_steps(tmp_path)[-1] == 12


def test_a_non_finite_step_is_explained_in_python_terms(tmp_path):
    def spoil(trainer, model, *_):
        if trainer.global_step == 5:
            model.net[1].register_forward_hook(lambda *args: args[-1] / 0)

    with pytest.raises(OnwardError, match=r"(?s)Step 6.*net\.1.* gradient_clip_val=1") as failure:
        fit(tmp_path, callbacks=[LambdaCallback(on_train_batch_end=spoil)])
    assert "onward doctor" not in failure.value.fix
    assert torch.load(next(tmp_path.glob("non-finite/*.pt")))["batches"]


@pytest.mark.parametrize("is_configured", [False, True])
def test_each_line_is_shown_once_and_logging_is_given_back(
    tmp_path, capsys, monkeypatch, is_configured
):
    ours, theirs = logging.getLogger("onward"), logging.getLogger("my_script")
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()] * is_configured)
    before = list(ours.handlers), ours.level, ours.propagate, list(logging.root.handlers)
    with speaking(), speaking(), Run(tmp_path).owned():
        ours.info("a line")
        ours.warning("our warning")
        theirs.warning("their warning")
    assert capsys.readouterr() == ("a line\n", "Warning: our warning\ntheir warning\n")
    assert "a line" in (tmp_path / "run.log").read_text()
    assert (ours.handlers, ours.level, ours.propagate, logging.root.handlers) == before


@pytest.mark.slow
def test_the_commands_read_a_scripts_run_or_say_why_not(onward, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "runs" / "a")
    (run / "config.yaml").write_text("trainer: {max_epochs: 3}\n")  # LightningCLI's
    facts = json.loads(onward("inspect", "format=json").output)
    assert (facts["sound"], facts["global_step"], facts["best"]["step"]) == (True, 12, 4)
    row = onward("runs").output.splitlines()[-1].split()
    assert row == ["runs/a", "finished", "12", f"{summary(run)['metrics']['val_loss']:.4f}"]
    onward("report")
    assert "train_loss" in (run / "report.html").read_text()
    before = contents(tmp_path)
    for words in ("eval", "export", "predict", "review", "train"):
        for name in (run, run / "checkpoints" / "best.ckpt")[: 1 + (words == "train")]:
            assert "made by a script" in onward(words, f"ckpt_path={name}", status=2).output
    with pytest.raises(UserError, match="made by a script"):
        package.load(run)
    assert contents(tmp_path).items() >= before.items()
