import pytest
import yaml

from tests.config.typed import AWKWARD_PATHS, assert_refused, composed
from tests.runs import TABULAR


@pytest.mark.parametrize("path", AWKWARD_PATHS)
def test_a_path_is_taken_as_the_shell_gave_it(path):
    assert composed(f"run_dir={path}")["run_dir"] == path


def test_groups_values_and_interpolations_compose():
    settings = composed(
        "optimizer=sgd", "optimizer.momentum=0.5", "name=seed-${seed}", "trainer.profiler=simple"
    )
    assert settings["optimizer._target_"] == "torch.optim.SGD"
    assert (settings["optimizer.momentum"], settings["name"]) == (0.5, "seed-0")
    assert settings["trainer.profiler"] == "simple"
    assert composed("callbacks=[ema,early_stopping]")["callbacks"].keys() == {
        "ema",
        "early_stopping",
    }
    assert "logger" not in composed("logger=null")


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("data.batchsize=3", "Did you mean data.batch_size?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("trainer.precision=16-mixd", "Did you mean 16-mixed?"),
        ("data.batch_size=0", "a whole number from 1 up"),
        ("data.batch_size=1000000000", "a whole number from 1 up to "),
        ("trainer.accumulate_grad_batches=1000000000", "from 1 up to "),
        ("trainer.max_time={days: 1e30}", "under 100000 days"),
        ("trainer.max_time={weeks: 20000}", "under 100000 days"),
        ("trainer.max_time={hours: -1}", "under 100000 days"),
        ("trainer.max_time='0:999999999:0:0'", "under 100000 days"),
        ("optimizer.lr=-1", "a number above 0"),
        ("trainer.max_time=soon", "DD:HH:MM:SS"),
        ("seed=1,2", "Add -m"),
        ("name=a(b", "quote it"),
        ("name=${nothing}", "nothing"),
        ("--epochs", "key=value"),
        ("photos", "key=value"),
        ("optimizer=sdg", "Did you mean sgd?"),
        ("run_dir=", "no value"),
        ("ckpt_path=lats", "Did you mean last?"),
        ("trainer.devices=5", "data.batch_size=45 or data.batch_size=50"),
        ("scheduler=null", "no scheduler settings"),
        ("run_dir=s3://bucket/run", "checkpoint.mirror"),
        ("trainer.limit_train_batches=0.0", "above 0.0"),
        ("trainer.logger=false", "Use logger="),
    ],
)
def test_wrong_input_gets_one_message_and_leaves_no_run(onward, word, said):
    assert_refused(onward, ["experiment=tabular", word], said)


def test_a_refused_run_leaves_other_files_in_its_folder(onward, tmp_path):
    (tmp_path / "job/checkpoints").mkdir(parents=True)
    (tmp_path / "job/checkpoints/mine.pt").touch()
    onward(*TABULAR, "run_dir=job", "trainer.devices=5", status=2)
    assert [path.name for path in (tmp_path / "job").rglob("*")] == ["checkpoints", "mine.pt"]


def test_a_wrong_monitor_names_the_logged_metrics_before_training(onward, tmp_path):
    output = onward(*TABULAR, "checkpoint.monitor=val/los", "run_dir=run", status=2).output
    assert "Did you mean val/loss?" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "word", ["trainer.val_check_interval=50", "trainer.limit_train_batches=0.05"]
)
def test_a_limit_that_does_not_fit_the_epoch_is_named(onward, word):
    output = onward(*TABULAR, word, status=2).output
    assert word.partition("=")[0] in output and "Traceback" not in output


def test_cfg_prints_the_settings_and_makes_nothing(onward, tmp_path):
    printed = yaml.safe_load(onward("train", "--cfg", "job", "optimizer=sgd", "seed=3").output)
    assert (printed["optimizer"]["_target_"], printed["seed"]) == ("torch.optim.SGD", 3)
    assert not list(tmp_path.iterdir())
