"""`onward.Trainer` in a user's own process: a script or a notebook's cell."""

import inspect
import json
import logging
import os
import random
import re
import signal
import sys
import threading
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, Sampler, default_collate, random_split

import onward
from tests.runs import assert_same_runs, load, metric_rows, summary
from tests.script import QUIET, Crash, Net, fit_with_crashes, table, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_weights(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


class Steps(L.Callback):
    """What each batch was, and where each validation fell."""

    def __init__(self, seen):
        self.note = seen.append

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.note((trainer.current_epoch, batch_idx, trainer.global_step, len(batch[0]), rate))

    def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
        self.note(("validation", trainer.global_step, len(batch[0])))


INTERVALS = {
    "plain": dict,
    "a short last step": lambda: {"accumulate_grad_batches": 2},
    "validation within a step": lambda: {"accumulate_grad_batches": 2, "val_check_interval": 3},
    "validation across epochs": lambda: {
        "accumulate_grad_batches": 3,
        "val_check_interval": 4,
        "check_val_every_n_epoch": None,
    },
    "limits": lambda: {"accumulate_grad_batches": 2, "limit_train_batches": 4, "max_steps": 5},
    "growing accumulation": lambda: {"callbacks": [GradientAccumulationScheduler({1: 2, 2: 4})]},
}


@pytest.mark.parametrize("make", INTERVALS.values(), ids=INTERVALS)
def test_it_takes_a_stock_trainers_steps_and_resumes_them_exactly(tmp_path, make):
    seen, models = ([], []), (Net(noisy=False), Net(noisy=False))
    for kind, steps, model in zip((L.Trainer, onward.Trainer), seen, models, strict=True):
        arguments = {"max_epochs": 3, "callbacks": []} | make()
        arguments["callbacks"].append(Steps(steps))
        kind(default_root_dir=tmp_path / kind.__module__, **QUIET, **arguments).fit(model)
    assert seen[0] == seen[1]
    assert_same_weights(*models)

    fit_with_crashes(tmp_path / "whole", [], make)
    fit_with_crashes(tmp_path / "run", [(0, 3), (1, 0), (1, 3), (2, 1)], make)
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_the_best_checkpoint_has_the_weights_that_were_scored(tmp_path):
    fitter = trainer(tmp_path, accumulate_grad_batches=2, val_check_interval=3)
    fitter.fit(Net())
    best = min(float(row["val_loss"]) for row in metric_rows(tmp_path) if row["val_loss"])
    assert fitter.checkpoint_callback.best_model_score == pytest.approx(best)
    for scorer, model in ((fitter, None), (trainer(tmp_path), Net())):
        assert scorer.validate(model, ckpt_path="best") == [{"val_loss": pytest.approx(best)}]
        assert scorer.test(model, ckpt_path="best") == [{"val_loss": pytest.approx(best)}]
        outputs = torch.cat(scorer.predict(model, ckpt_path="best"))
        assert (outputs - table(11).tensors[1]).square().mean() == pytest.approx(best)


def test_a_monitor_is_followed_or_refused_by_its_python_name(tmp_path):
    trainer(tmp_path / "max", monitor="val_loss", mode="max").fit(Net())
    assert summary(tmp_path / "max")["best_step"] == 5
    trainer(tmp_path / "own", callbacks=[ModelCheckpoint(monitor="val_loss", mode="max")]).fit(
        Net()
    )
    assert summary(tmp_path / "own")["best_step"] == 5
    trainer(tmp_path / "train", monitor="train_loss", mode="max", limit_val_batches=0).fit(Net())
    assert load(tmp_path / "train", "best")["global_step"] < 15
    with pytest.raises(onward.UserError, match=r"^monitor=val_los .*\n.*val_loss"):
        trainer(tmp_path / "typo", monitor="val_los", mode="min").fit(Net())
    with pytest.raises(onward.UserError, match='mode="min" or mode="max"'):
        trainer(tmp_path, monitor="val_x")
    with pytest.raises(onward.UserError, match='strategy="fsdp"'):
        trainer(tmp_path, strategy=ModelParallelStrategy())


def test_a_finished_run_gives_its_weights_and_can_be_prolonged(tmp_path):
    short, again = (fit_with_crashes(tmp_path / "run", [], lambda: {"max_epochs": 2}) for _ in "12")
    assert_same_weights(short, again)
    assert again.trainer.callback_metrics == short.trainer.callback_metrics
    assert_same_weights(*(fit_with_crashes(tmp_path / name, []) for name in ("run", "whole")))


def test_early_stopping_ends_a_run_for_good_and_max_time_does_not(tmp_path):
    for _ in range(2):
        stopping = EarlyStopping("val_loss", patience=1, min_delta=99.0)
        (fitter := trainer(tmp_path / "early", callbacks=[stopping])).fit(Net(), ckpt_path="last")
        assert fitter.global_step == 10

    class UsesUpTime(Net):
        def on_train_batch_end(self, *_):
            timer = next(
                c for c in self.trainer.callbacks if isinstance(c, L.pytorch.callbacks.Timer)
            )
            timer.load_state_dict({"time_elapsed": {"train": 7200 * (self.global_step > 1)}})

    trainer(tmp_path / "timed", max_time={"hours": 1}).fit(UsesUpTime(), ckpt_path="last")
    assert summary(tmp_path / "timed")["global_step"] == 3
    trainer(tmp_path / "timed", max_time={"days": 1}).fit(Net(), ckpt_path="last")
    assert summary(tmp_path / "timed")["global_step"] == 15


def process_state():
    log = logging.getLogger
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        [(one.handlers[:], one.level, one.propagate) for one in (log(), log("onward"))],
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (dict(os.environ), list(warnings.filters), warnings.showwarning, sys.unraisablehook),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), sys.stdout),
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_cell_that_is_stopped_saves_gives_the_process_back_and_can_be_run_again(
    tmp_path, monkeypatch, number
):
    whole = fit_with_crashes(tmp_path / "whole", [])
    fitter, model = trainer(tmp_path / "run", save_every_n_steps=None), Net()
    monkeypatch.setenv("KILL", f"7 {int(number)}")
    before, callbacks = process_state(), list(fitter.callbacks)
    with pytest.raises(SystemExit) as stop:
        fitter.fit(model, ckpt_path="last")
    assert (stop.value.code, load(tmp_path / "run")["global_step"]) == (128 + number, 7)
    assert process_state() == before and fitter.callbacks == callbacks
    fitter.fit(model, ckpt_path="last")
    assert process_state() == before
    assert_same_weights(model, whole)
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_the_scripts_own_handler_is_called_after_the_save(tmp_path, monkeypatch):
    saved = []
    before = signal.signal(signal.SIGUSR2, lambda *_: saved.append(load(tmp_path)["global_step"]))
    monkeypatch.setenv("KILL", f"3 {int(signal.SIGUSR2)}")
    try:
        with pytest.raises(SystemExit):
            trainer(tmp_path, save_every_n_steps=None).fit(Net())
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved == [3]


def test_slurm_requeues_a_preempted_job_which_then_goes_on(tmp_path, monkeypatch):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    scontrol.chmod(0o755)
    job = {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "77", "KILL": f"3 {int(signal.SIGUSR1)}"}
    for name, value in (job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        trainer(tmp_path / "run").fit(Net())
    assert (tmp_path / "asked").read_text() == "requeue 77\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    trainer(tmp_path / "run").fit(model := Net())
    monkeypatch.delenv("KILL")
    assert_same_weights(model, fit_with_crashes(tmp_path / "whole", []))


def test_it_fits_in_a_thread(tmp_path):
    thread = threading.Thread(target=trainer(tmp_path).fit, args=(Net(),))
    thread.start()
    thread.join()
    assert summary(tmp_path)["status"] == "finished"


def test_a_second_fit_goes_on_with_the_live_weights(tmp_path):
    models = Net(noisy=False), Net(noisy=False)
    stock = L.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    for fitter, model in zip((stock, trainer(tmp_path, max_epochs=1)), models, strict=True):
        fitter.fit(model)
        model.net[1].bias.data += 1
        fitter.fit_loop.max_epochs = 2
        fitter.fit(model)
    assert_same_weights(*models)
    assert [row["step"] for row in metric_rows(tmp_path) if row["val_loss"]] == ["4", "9"]


def test_the_users_logger_checkpoints_and_bar_work(tmp_path, capsys):
    class WithObjects(Net):
        def __init__(self, crash_at=None, folder=Path("data")):
            super().__init__(crash_at)
            self.save_hyperparameters("folder")

    def make():
        saver = ModelCheckpoint(tmp_path / "mine", monitor="val_loss", save_top_k=2)
        return {"callbacks": [saver], "logger": CSVLogger(tmp_path), "enable_progress_bar": True}

    model = fit_with_crashes(tmp_path / "run", [(1, 2)], make, WithObjects)
    saver = model.trainer.checkpoint_callback
    assert len(list((tmp_path / "mine").iterdir())) == len(saver.best_k_models) == 2
    loaded = WithObjects.load_from_checkpoint(saver.best_model_path, weights_only=False)
    assert loaded.hparams.folder == Path("data")
    assert "val_loss" in (tmp_path / "lightning_logs/version_1/metrics.csv").read_text()
    assert "Epoch 2" in capsys.readouterr().out


def test_a_script_that_names_its_own_last_checkpoint_goes_on_exactly(tmp_path):
    def fitter(name):
        return trainer(
            tmp_path / name, callbacks=[ModelCheckpoint(tmp_path / name / "mine", save_last=True)]
        )

    fitter("whole").fit(whole := Net())
    with pytest.raises(Crash):
        fitter("run").fit(Net(crash_at=(1, 3)))
    fitter("run").fit(model := Net(), ckpt_path=tmp_path / "run/mine/last.ckpt")
    assert_same_weights(model, whole)


@pytest.mark.parametrize("arguments", [{"enable_checkpointing": False}, {"fast_dev_run": True}])
def test_a_fit_that_asks_for_no_checkpoints_leaves_nothing(tmp_path, arguments):
    trainer(tmp_path, **arguments).fit(Net())
    assert not list(tmp_path.iterdir())


def test_the_guard_stops_at_a_non_finite_loss_unless_it_is_off(tmp_path):
    class Spoiled(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / (self.global_step != 2)

        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    with pytest.raises(onward.OnwardError, match=r"Step 3 .* non-finite loss"):
        trainer(tmp_path).fit(Spoiled())
    trainer(tmp_path, check_finite_every_n_steps=0).fit(Spoiled(), ckpt_path="last")
    assert summary(tmp_path)["global_step"] == 15


def test_a_split_that_does_not_repeat_is_refused(tmp_path):
    def loader(seed):
        return DataLoader(
            random_split(table(48), [40, 8], torch.Generator().manual_seed(seed))[0], 8
        )

    with pytest.raises(Crash):
        trainer(tmp_path).fit(Net(crash_at=(1, 1)), loader(0))
    with pytest.raises(onward.UserError, match=r"other samples.*\n.*allow_data_change=True"):
        trainer(tmp_path).fit(Net(), loader(1), ckpt_path="last")
    trainer(tmp_path).fit(Net(), loader(0), ckpt_path="last")


def test_the_seed_is_the_scripts_or_the_argument(tmp_path):
    def weights(script_seed, **arguments):
        torch.manual_seed(script_seed)
        trainer(tmp_path, enable_checkpointing=False, **arguments).fit(model := Net())
        return model.net[1].bias.item()

    assert weights(1) == weights(2, seed=1) != weights(2)


def test_a_tuner_can_go_first(tmp_path):
    class Tuned(Net):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    fitter, model = trainer(tmp_path), Tuned()
    Tuner(fitter).lr_find(model, num_training=30, max_lr=0.5)
    fitter.fit(model)
    assert model.lr != 0.1 and summary(tmp_path)["global_step"] == 15


def test_lightning_cli_takes_it_as_trainer_class(tmp_path, monkeypatch):
    class Typed(Net):
        def __init__(self, crash_at: tuple[int, int] | None = None):
            super().__init__(crash_at)

    def cli(folder, *words):
        words += (f"--trainer.default_root_dir={tmp_path / folder}", "--trainer.logger=false")
        words += ("--trainer.max_epochs=2", "--trainer.save_every_n_steps=2", "--ckpt_path=last")
        LightningCLI(
            Typed, trainer_class=onward.Trainer, args=["fit", *words], seed_everything_default=1
        )

    monkeypatch.setattr(sys, "argv", ["cli.py"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # seed_everything leaves variables there
    cli("whole")
    with pytest.raises(Crash):
        cli("run", f"--model.crash_at={json.dumps([1, 2])}")
    cli("run")
    assert_same_runs(tmp_path / "whole", tmp_path / "run")


def test_the_guides_script_runs_twice(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[1] / "docs/script.md").read_text()
    code = guide.split("```python")[1].split("```")[0].replace("max_epochs=20", "max_epochs=2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # seed_everything leaves variables there
    for _ in range(2):
        exec(code, {"__name__": "guide"})
    assert "Resuming" in capsys.readouterr().out and summary("runs/a")["global_step"] == 64
    arguments = re.findall(r"`(\w+)`", guide.split("## Arguments")[1].split("| `ckpt_path`")[0])
    ours = inspect.signature(onward.Trainer).parameters.keys() - {"kwargs"}
    assert ours - inspect.signature(L.Trainer).parameters.keys() <= set(arguments)


@pytest.mark.parametrize("is_whole", [True, False], ids=["OmegaConf", "argparse"])
def test_a_config_among_the_hyperparameters_loads_again(tmp_path, is_whole):
    class Configured(Net):
        def __init__(self, cfg, crash_at=None):
            super().__init__(crash_at)
            self.save_hyperparameters(cfg if is_whole else "cfg")
            self.seen = cfg.model.widths[0], Path(cfg.root).name

    settings = {"root": Path("data/cats"), "hf_token": "a-made-up-Secret"}
    cfg = Namespace(model=Namespace(widths=[8]), **settings)
    if is_whole:
        cfg = OmegaConf.create(settings | {"model": {"widths": ["${n}"], "later": "???"}, "n": 8})
    fit_with_crashes(tmp_path, [(1, 1)], model=partial(Configured, cfg))
    assert Configured.load_from_checkpoint(last := tmp_path / "checkpoints/last.ckpt").seen == (
        8,
        "cats",
    )
    assert b"made-up" not in last.read_bytes()


def test_hooks_may_save_before_training_and_exchange_the_collate_function(tmp_path):
    class Busy(Net):
        def on_fit_start(self):
            self.trainer.save_checkpoint(tmp_path / "initial.ckpt")

        def on_train_epoch_end(self):
            self.trainer.train_dataloader.collate_fn = lambda rows: default_collate(rows[:2])

    seen = []
    trainer(tmp_path, max_epochs=2, limit_val_batches=0, callbacks=[Steps(seen)]).fit(Busy())
    assert [step[3] for step in seen] == [8, 8, 8, 8, 3] + [2] * 5
    assert_same_weights(Net.load_from_checkpoint(tmp_path / "initial.ckpt"), Net())


def test_an_endless_sampler_trains_and_resumes(tmp_path):
    class Endless(Sampler):
        def __iter__(self):
            while True:
                yield from torch.randperm(35).tolist()

    class Forever(Net):
        def train_dataloader(self):
            return DataLoader(table(35), 8, sampler=Endless())

    runs = ("whole", []), ("run", [(0, 2), (0, 7)])
    make = partial(dict, max_steps=9)
    assert_same_weights(*(fit_with_crashes(tmp_path / n, at, make, Forever) for n, at in runs))


def test_the_epoch_after_a_stock_checkpoint_keeps_what_its_hooks_did(tmp_path):
    class Shrinks(Net):
        def on_train_epoch_start(self):
            self.net[1].weight.data /= 2

    stock = partial(L.Trainer, enable_checkpointing=False, **QUIET)
    (first := stock(max_epochs=1)).fit(Shrinks(noisy=False))
    first.save_checkpoint(start := tmp_path / "stock.ckpt")
    stock(max_epochs=3).fit(whole := Shrinks(noisy=False))
    trainer(tmp_path / "run").fit(model := Shrinks(noisy=False), ckpt_path=start)
    assert_same_weights(model, whole)
