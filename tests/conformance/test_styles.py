"""Ordinary Lightning code means what it means under a stock Trainer, and resumes exactly.

The reference is a stock Trainer on as many processes. What is logged is held against one process,
as a stock Trainer's scores on two are not true.
"""

import json
import os
import signal
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
import yaml
from lightning import Trainer
from lightning.pytorch.loggers.logger import DummyLogger

import onward as package
from onward.config.build import build
from tests.conformance import habits, rarer_styles, styles
from tests.processes import PROJECT, TORCHRUN, python
from tests.runs import assert_same_runs, load, metric_rows, summary

HERE, STOCK = "tests.conformance.styles", "lightning.pytorch.callbacks"
KILLS = ["1 0", "1 3", "2 2", "3 1"]  # of 4 epochs of 4 batches


def located(name):
    """`habits.NAME` is in habits.py. Any other is in one of the two files of styles."""
    if name.startswith("habits."):
        return f"{habits.__name__}.{name.removeprefix('habits.')}"
    return f"{(styles if hasattr(styles, name) else rarer_styles).__name__}.{name}"


def stock(name, **arguments):
    return {"_target_": f"{STOCK}.{name}", **arguments}


@dataclass
class Style:
    data: str | None = "Data"
    model: str = "Net"
    callbacks: list = field(default_factory=list)
    trainer: dict = field(default_factory=dict)
    kills: list = field(default_factory=lambda: KILLS)
    has_batch_norm: bool = False
    """Whose statistics are each rank's own, so the numbers depend on the count of ranks."""
    thaws: bool = False
    """A stock Trainer does not average the gradients of such layers, so its ranks drift apart."""

    def nodes(self):
        callbacks = [*self.callbacks, {"_target_": f"{HERE}.Witness"}]
        return {
            "data": self.data and {"_target_": located(self.data), "batch_size": 8},
            "model": {"_target_": located(self.model)},
            "callbacks": {f"c{number}": node for number, node in enumerate(callbacks)},
            "trainer": {"max_epochs": 4, "log_every_n_steps": 1, **self.trainer},
        }


def habit(data, model, **rest):
    return Style(f"habits.{data}", f"habits.{model}", **rest)


UNFREEZE = {"_target_": f"{HERE}.Unfreeze"}
SWA = stock("StochasticWeightAveraging", swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=2)
STYLES = {
    "metrics and stock callbacks": Style(
        "Data",
        "WithMetrics",
        [
            stock("ModelCheckpoint", monitor="val/loss", save_top_k=2, save_last=True),
            stock("EarlyStopping", monitor="val/loss", patience=9),
            stock("RichProgressBar"),
        ],
    ),
    "plain averages": Style(
        "Standardised", "PlainAverages", [stock("LearningRateMonitor", logging_interval="epoch")]
    ),
    "accumulation, with a validation within a step": Style(
        trainer={"accumulate_grad_batches": 3, "val_check_interval": 2}
    ),
    "early stopping": Style(
        "Shifted",
        callbacks=[stock("EarlyStopping", monitor="val/loss", patience=2, min_delta=9.0)],
        kills=KILLS[:3],
    ),
    "a dict of loaders, built late": Style("TwoTrain", "BuiltLate"),
    "a list of loaders, thawed by hand": Style("ThreeTrain", "ThawsItself", thaws=True),
    "a CombinedLoader, two optimizers": Style("Combined", "Adversarial"),
    "two validation loaders, fine-tuning": Style(
        "TwoVal",
        "PerLoader",
        [UNFREEZE, stock("LearningRateMonitor")],
        thaws=True,
    ),
    "fine-tuning with BatchNorm": Style(
        model="Normalised",
        callbacks=[UNFREEZE],
        has_batch_norm=True,
        thaws=True,
    ),
    "its own loaders": Style(None, "OwnLoaders"),
    "reloading and averaging": Style(
        "Reloaded", callbacks=[SWA], trainer={"reload_dataloaders_every_n_epochs": 2}
    ),
    "averaging with BatchNorm": Style(
        model="Normalised", callbacks=[SWA], kills=["1 2", "2 2", "4 2"], has_batch_norm=True
    ),
}
LATE = ["1 1", "1 3", "2 3", "3 0"]
# These always draw random numbers, so a stock Trainer's numbers are no reference for them.
RESUMED_ONLY = {
    "a stream beside a table": Style("StreamAndTable", kills=LATE),
    "epochs of different lengths": Style("Budgeted", "Collects", kills=LATE),
    "two moving averages": Style(
        callbacks=[{"_target_": located("Decay")}, stock("EMAWeightAveraging", decay=0.9)],
        kills=LATE,
    ),
    "lazy layers": Style(model="Lazy", kills=LATE),
    "pruning": Style(
        callbacks=[stock("ModelPruning", pruning_fn="l1_unstructured", amount=0.2)], kills=LATE
    ),
    "dicts from persistent workers": habit("DictBatchesFromWorkers", "StepEachEpoch"),
    "its own sampler": habit("OwnSampler", "OneCycle"),
    "prepared data, a plateau": habit("PreparedWithTwoValidations", "Plateau"),
    "two optimizers, stepped by hand": habit("Data", "TwoOptimizers"),
    "a sequence of schedules": habit("Data", "WarmUpThenDecay"),
    "ready batches, checkpoint hooks": habit("ReadyMadeBatches", "CountsForItself"),
    "its own batch sampler": habit("OwnBatchSampler", "Model"),
    "a stream, with a plain average": habit("Streamed", "PlainAverage", kills=["0 1", "2 3"]),
    "a stream from workers": habit("StreamedByWorkers", "StepEachEpoch"),
    "a stream with state": habit("StreamedWithState", "Model"),
}
READ_AGAIN = ("habits.Streamed", "habits.StreamedByWorkers", "StreamAndTable")
QUICK = ["plain averages"]
DRILLED = [
    "metrics and stock callbacks",
    "a CombinedLoader, two optimizers",
    "reloading and averaging",
]


def matrix(on_one, on_two):
    """The styles of these names, on one process and on two."""
    return pytest.mark.parametrize(
        ("style", "ranks"),
        [
            pytest.param(
                (STYLES | RESUMED_ONLY)[name],
                ranks,
                id=f"{name}-{ranks}",
                marks=() if name in QUICK and ranks == 1 else pytest.mark.slow,
            )
            for ranks, names in ((1, on_one), (2, on_two))
            for name in names
        ],
    )


@pytest.fixture
def command(tmp_path, style):
    """The words of a verb that takes the style's settings."""
    nodes = style.nodes()
    for group in ("data", "model"):
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / "conf" / group / "style.yaml").write_text(
            yaml.safe_dump(nodes.pop(group) or {})
        )
    (tmp_path / "conf/experiment").mkdir()
    rest = nodes | {"threads": 1, "checkpoint": {"every_n_steps": 1}}
    (tmp_path / "conf/experiment/style.yaml").write_text(f"# @package _global_\n{yaml.dump(rest)}")
    data = "data=style" if style.data else "data=null"
    return lambda verb: (verb, "--config-dir=conf", data, "model=style", "experiment=style")


class Rows(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    save_dir = None

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


def fit(style, folder, kind=Trainer, ckpt_path=None, **arguments):
    """In this process. Returns the weights, and the rows that were logged."""
    nodes, logger = style.nodes(), Rows()
    with torch.random.fork_rng():  # the rest of the script is left unseeded
        torch.manual_seed(0)
        model, callbacks = build(nodes["model"], "model"), nodes["callbacks"].values()
    trainer = kind(
        **nodes["trainer"],
        accelerator="cpu",
        callbacks=[build(node, "callback") for node in callbacks],
        logger=logger,
        default_root_dir=folder,
        **arguments,
    )
    data = nodes["data"] and build(nodes["data"], "data")
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return model.state_dict(), logger.rows


def fit_unbroken_and_crashed(style, folder, devices=1):
    """Into the folders `unbroken` and `run`."""
    options = {"ckpt_path": "last", "save_every_n_steps": 1, "devices": devices, "seed": 0}
    ours = partial(fit, style, kind=package.Trainer, **options)
    with mock.patch.dict(os.environ, NOISY="1"):
        ours(folder / "unbroken")
        for place in style.kills:
            with mock.patch.dict(os.environ, CRASH=place), pytest.raises(styles.Crash):
                ours(folder / "run")
        ours(folder / "run")


def assert_resumed_exactly(folder):
    unbroken, run = folder / "unbroken", folder / "run"
    assert_same_runs(unbroken, run)
    assert {path.name for path in run.glob("lightning_checkpoints/*")} == {
        path.name for path in unbroken.glob("lightning_checkpoints/*")
    }


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    """Gives a style's folder, with what two_ranks.py has left there."""
    folder = tmp_path_factory.mktemp("two")
    python(PROJECT, *TORCHRUN, "-m", "tests.conformance.two_ranks", cwd=folder)
    return lambda style: folder / str([*STYLES.values()].index(style))


def curves(rows, names):
    return {
        name: [(int(row["step"]), float(row[name])) for row in rows if row.get(name, "") != ""]
        for name in names
    }


def seen_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@matrix(STYLES, STYLES)
@pytest.mark.filterwarnings("ignore")
def test_it_sees_logs_and_learns_what_it_does_under_stock(
    onward, command, tmp_path, monkeypatch, request, style, ranks
):
    monkeypatch.setenv("SEEN", str(tmp_path / "stock"))
    weights, rows = fit(style, tmp_path, num_sanity_val_steps=0)
    reference = tmp_path
    if ranks == 2:
        reference = request.getfixturevalue("on_two")(style)
        weights = weights if style.thaws else torch.load(reference / "weights.pt")
    words = (*command("train"), "run_dir=run", f"trainer.devices={ranks}")
    assert "Warning" not in onward(*words, env={"SEEN": "ours"}).output
    for ours, theirs in zip(seen_in(tmp_path / "ours"), seen_in(reference / "stock"), strict=True):
        assert ours == {key: pytest.approx(value, abs=1e-4) for key, value in theirs.items()}

    # What is logged for a single validation batch is the first rank's.
    names = {name for row in rows for name in row if ranks == 1 or not name.endswith("_step")}
    names -= {"step", "epoch"}
    logged, expected = curves(metric_rows(tmp_path / "run"), names), curves(rows, names)
    if SWA in style.callbacks and not style.has_batch_norm:
        logged["val/loss"].pop()  # the average is validated too
    for name in names:
        assert [step for step, _ in logged[name]] == [step for step, _ in expected[name]], name
    if ranks == 1 or not style.has_batch_norm:
        torch.testing.assert_close(logged, expected, rtol=1e-4, atol=1e-5)
    if ranks == 1 or not (style.has_batch_norm and style.thaws):
        torch.testing.assert_close(load(tmp_path / "run")["state_dict"], weights)


@matrix(STYLES | RESUMED_ONLY, STYLES)
@pytest.mark.filterwarnings("ignore")
def test_stopped_anywhere_it_ends_the_same(tmp_path, monkeypatch, capsys, request, style, ranks):
    if ranks == 1:
        monkeypatch.chdir(tmp_path)
        fit_unbroken_and_crashed(style, tmp_path)
        assert ("without state_dict()" in capsys.readouterr().err) == (style.data in READ_AGAIN)
    assert_resumed_exactly(tmp_path if ranks == 1 else request.getfixturevalue("on_two")(style))


@matrix(STYLES, DRILLED)
def test_a_killed_command_goes_on_and_the_other_verbs_take_its_run(
    onward, command, tmp_path, monkeypatch, style, ranks
):
    monkeypatch.setenv("NOISY", "1")
    words = (*command("train"), "ckpt_path=last", f"trainer.devices={ranks}", "run_dir=run")
    assert onward(*words, env={"KILL": style.kills[1]}, status=None).status in (-signal.SIGKILL, 1)
    assert "Resuming" in onward(*words).output
    run = tmp_path / "run"
    for which, devices in (("best", 3 - ranks), ("last", 1)):
        evaluate = ("eval", "--config-dir=conf", "run_dir=run", f"trainer.devices={devices}")
        onward(*evaluate, f"ckpt_path={which}", f"output={which}.json")
        scores = json.loads((tmp_path / f"{which}.json").read_text())["metrics"]
        trained = summary(run)["metrics"] if which == "best" else load(run)["onward"]["metrics"]
        names = [name for name in trained if name != "val/acc_best"]  # which spans the epochs
        assert names
        assert {n: scores[n] for n in names} == pytest.approx({n: trained[n] for n in names}, 1e-5)
    onward("inspect", "--config-dir=conf", "ckpt_path=run")
    if ranks == 1:
        assert "nothing to warn of" in onward(*command("doctor")).output
        assert "nothing to warn of" in onward("doctor", "--config-dir=conf", "ckpt_path=run").output


@pytest.mark.slow
@pytest.mark.parametrize("style", [STYLES[name] for name in DRILLED], ids=DRILLED)
def test_drill_finds_it_identical(onward, command, style):
    assert "identical" in onward(*command("drill"), env={"NOISY": "1"}).output
