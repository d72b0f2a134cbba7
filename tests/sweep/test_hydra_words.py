import pytest

from onward.config.request import Request
from onward.engine.errors import UserError
from onward.sweep.options import sweep_options, translated
from tests.runs import TABULAR, summary


def options(line):
    request = translated(Request("train", tuple(line.split())))
    return sweep_options(request.overrides, request).to_tree()


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("hydra/launcher=basic hydra/sweeper=basic", "launcher.jobs", 1),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=-1", "launcher.jobs", "auto"),
        ("hydra/launcher=submitit_local hydra.sweeper.n_jobs=3", "launcher.jobs", 3),
        ("hydra/launcher=submitit_slurm hydra.launcher.mem_gb=8", "launcher.mem_gb", 8),
        ("hydra/sweeper=optuna hydra.sweeper.n_trials=7", "search.trials", 7),
        ("hydra/sweeper=optuna hydra.sweeper.sampler.seed=5", "search.seed", 5),
    ],
)
def test_a_word_with_an_equivalent_works(line, key, value):
    assert options(line)[key] == value


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("hydra/launcher=ray", "launcher=local on one machine, or launcher=slurm"),
        ("hydra/launcher=joblib hydra.launcher.backend=loky", "launcher.jobs"),
        ("hydra/launcher=submitit_local hydra.launcher.timeout_min=5", "launcher=slurm"),
        ("hydra/sweeper=ax", "search=optuna"),
        ("hydra.sweeper.n_trials=3", "search=optuna"),
        ("hydra.sweeper.direction=maximize", "checkpoint.mode=max"),
        ("+hydra.sweeper.params.seed=range(3)", "seed='range(3)'"),
        ("hydra.sweep.dir=${now:%H}", "run_dir=FOLDER"),
        ("hydra.sweep.subdir=a", "folder n"),
        ("hydra.mode=RUN", "-m makes a sweep"),
        ("launcher.jobs=1,2", "one value"),
    ],
)
def test_any_other_is_refused_with_what_to_type(line, said):
    with pytest.raises(UserError) as refusal:
        options(line)
    assert said in refusal.value.fix


def test_a_command_written_for_hydra_runs(onward, tmp_path):
    words = ("hydra.mode=MULTIRUN", "hydra/launcher=joblib", "hydra.sweep.dir=my sweep")
    output = onward(*TABULAR, "-m", "trainer.max_epochs=1", "seed=range(1)", *words).output
    assert "hydra/launcher=joblib is taken as launcher=local." in output
    assert summary(tmp_path / "my sweep/0")["status"] == "finished"
