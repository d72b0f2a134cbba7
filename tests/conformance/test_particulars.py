"""Where Onward has more to do than a stock Trainer: choosing the best, and changed resumes."""

import pytest
import torch

from tests.conformance.styles import table
from tests.conformance.test_styles import (  # noqa: F401
    LATE,
    UNFREEZE,
    Style,
    command,
    curves,
    habit,
    seen_in,
    stock,
)
from tests.runs import assert_same_runs, load, metric_rows, summary


def styled(*styles):
    return pytest.mark.parametrize("style", styles, ids=[style.model for style in styles])


@pytest.fixture
def train(onward, command):  # noqa: F811
    def run(*words, folder="run", **options):
        return onward(*command("train"), f"run_dir={folder}", *words, **options).output

    return run


@styled(Style(model="Named", trainer={"max_epochs": 2}))
@pytest.mark.slow
def test_the_monitor_and_its_direction_are_found_said_or_asked_for(train, tmp_path):
    assert "lowest val_wer (mode min)" in train("+model.names=[val_wer,val_other]")
    assert summary(tmp_path / "run")["best_step"] == 8
    two = "+model.names=[val_a,val_b]"
    assert "simply the last" in train(two, folder="none")
    unknown = (two, "checkpoint.monitor=val_a")
    assert "Add checkpoint.mode=min or" in train(*unknown, folder="max", status=2)
    assert "highest val_a" in train(*unknown, "checkpoint.mode=max", folder="max")
    assert summary(tmp_path / "max")["best_step"] == 4


@pytest.mark.slow
@styled(Style("TwoVal", "PerLoader", trainer={"max_epochs": 1}))
def test_a_monitor_may_name_one_of_several_loaders(train):
    assert "from: val/loss/dataloader_idx_0" in train("checkpoint.monitor=val/loss/0", status=2)
    assert "Finished" in train("checkpoint.monitor=val/loss/dataloader_idx_1", folder="b")


@pytest.mark.slow
@styled(Style(model="Gathers", trainer={"max_epochs": 1}))
def test_ranks_may_gather_and_log_unevenly(train, tmp_path):
    train("trainer.devices=2")
    scores = summary(tmp_path / "run")["metrics"]
    # As under a stock sampler, one of the 19 samples is gathered twice.
    assert (scores["val/gathered"], scores["val/rank"], scores["val/alone"]) == (20, 0.5, 1)


@pytest.mark.slow
@styled(Style(callbacks=[UNFREEZE]), Style(model="ThawsItself"))
def test_a_longer_run_keeps_what_was_unfrozen(train, tmp_path):
    train(folder="whole")
    train("trainer.max_epochs=2")
    assert "stay as they were saved" in train("ckpt_path=last", "trainer.max_epochs=4")
    whole, extended = (load(tmp_path / name)["state_dict"] for name in ("whole", "run"))
    torch.testing.assert_close(extended, whole, rtol=0, atol=0)


@pytest.mark.slow
@styled(habit("Data", "SavesItsFactories"), Style(model="Scheduled", callbacks=[UNFREEZE]))
def test_a_module_that_takes_the_configs_optimizer_resumes_exactly(train, tmp_path, monkeypatch):
    monkeypatch.setenv("NOISY", "1")
    train(folder="unbroken")
    for place in LATE:
        train("ckpt_path=last", env={"KILL": place}, status=-9)
    assert "Resuming" in train("ckpt_path=last")
    assert_same_runs(tmp_path / "unbroken", tmp_path / "run")


@pytest.mark.slow
@styled(habit("StreamedWithState", "Model"))
def test_a_stream_goes_on_where_a_finished_run_left_it(train, tmp_path):
    train("trainer.max_epochs=2", folder="whole")
    train("trainer.max_epochs=1")
    train("ckpt_path=last", "trainer.max_epochs=2")
    assert metric_rows(tmp_path / "whole") == metric_rows(tmp_path / "run")


@pytest.mark.slow
@styled(*(habit("Data", m) for m in ("StepEachEpoch", "OneCycle", "Plateau", "TwoOptimizers")))
def test_an_own_scheduler_follows_a_new_rate_and_length(train, tmp_path):
    changes = ("+model.lr=0.002", "trainer.max_epochs=4")
    train("+model.lr=0.01", "trainer.max_epochs=3", env={"KILL": "2 2"}, status=-9)
    assert "model.lr: 0.01 -> 0.002" in train("ckpt_path=last", *changes)
    train(*changes, folder="whole")
    resumed, whole = (curves(metric_rows(tmp_path / n), ["lr"])["lr"] for n in ("run", "whole"))
    assert len(resumed) == 20
    assert dict(resumed[12:]) == pytest.approx(dict(whole[12:]), rel=1e-6)


@pytest.mark.slow
@styled(
    Style(model="WithMetrics", callbacks=[stock("ModelCheckpoint", monitor="val/acc", mode="max")])
)
def test_a_stock_checkpoint_callback_names_the_best_and_the_test_can_be_skipped(train, tmp_path):
    assert "highest val/acc" in train("test=false")
    assert not any(name.startswith("test") for name in summary(tmp_path / "run")["metrics"])
    assert len(list(tmp_path.glob("run/lightning_checkpoints/*.ckpt"))) == 1


def samples_seen(path):
    """For each epoch, how many each loader gave."""
    epochs = {}
    for seen in seen_in(path):
        epochs.setdefault(seen["place"][0], []).append(seen["batches"][::2])
    return [torch.tensor(counts).sum(0).tolist() for counts in epochs.values()]


@pytest.mark.slow
@styled(Style("Budgeted"))
def test_epochs_of_different_lengths_are_each_whole(train, tmp_path):
    train(env={"SEEN": "seen"})
    assert samples_seen(tmp_path / "seen") == [[32]] * 4
    assert len(curves(metric_rows(tmp_path / "run"), ["val/loss"])["val/loss"]) == 4
    assert len({seen["batches"][0] for seen in seen_in(tmp_path / "seen")}) > 2


@pytest.mark.slow
@styled(Style("Sampled", trainer={"max_epochs": 1}))
def test_a_sampler_that_shares_out_is_obeyed_or_refused(train, tmp_path):
    for how in ("subclass", "batches"):
        train("trainer.devices=2", f"+data.how={how}", folder=how, env={"SEEN": f"{how}.jsonl"})
        x = table(64).tensors[0][::2] if how == "subclass" else table(32).tensors[0]
        total = sum(seen["batches"][1] for seen in seen_in(tmp_path / f"{how}.jsonl"))
        assert total == pytest.approx(x.sum().item(), abs=1e-4)
    assert "never be seen" in train("trainer.devices=2", "+data.how=by_hand", status=2)


@pytest.mark.slow
@styled(Style("HalfAndWhole", trainer={"max_epochs": 1}))
def test_split_batches_divides_the_batch_of_every_loader(train, tmp_path):
    train("trainer.devices=2", "trainer.split_batches=true", env={"SEEN": "seen"})
    assert [seen["batches"][::2] for seen in seen_in(tmp_path / "seen")] == [[4, 8, 4]] * 4


@pytest.mark.slow
@styled(Style(model="Collects"))
def test_synced_averages_let_a_run_change_its_process_count(train):
    train(env={"KILL": "1 3"}, status=-9)
    train("ckpt_path=last", "trainer.devices=2", env={"KILL": "2 3"}, status=None)
    assert "Finished at step 16" in train("ckpt_path=last", "trainer.devices=1")


@pytest.mark.slow
@styled(Style(model="HalvesItsRate"), Style(model="Chained"))
def test_a_longer_run_keeps_the_rate_that_it_had_reached(train, tmp_path):
    train(folder="whole")
    train("trainer.max_epochs=2")
    train("ckpt_path=last", "trainer.max_epochs=4")
    whole, extended = (curves(metric_rows(tmp_path / n), ["lr"]) for n in ("whole", "run"))
    assert extended == whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "said", "status"),
    [
        (Style(model="TakesAnIterator"), "Let it take the batch", 2),
        (Style(callbacks=[stock("LearningRateFinder")]), "optimizer.lr=auto", 2),
    ],
)
def test_what_cannot_resume_exactly_is_named(train, said, status):
    assert said in train("trainer.max_epochs=1", status=status)
