"""A project that is laid out like lightning-hydra-template moves in with its configs unchanged."""

import json

import pytest

from onward.engine.errors import UserError
from tests.config.typed import KILLED, composed, settings_of, write
from tests.runs import assert_same_runs

CONFIGS = {
    "train.yaml": """
        defaults:
          - _self_
          - data: rows
          - model: linear
          - callbacks: early_stopping
          - logger: null
          - trainer: default
          - paths: default
          - extras: default
          - hydra: default
          - experiment: null
          - optional local: default
        task_name: fit
        tags: [try]
        train: true
        test: true
        ckpt_path: null
        seed: null
    """,
    "eval.yaml": "defaults: [{data: rows}]\nckpt_path: ???",
    "data/rows.yaml": "{_target_: own.Data, batch_size: 8, folder: '${paths.root}'}",
    "model/linear.yaml": """
        _target_: own.OwnOptimizer
        optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}
        net: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
    """,
    "callbacks/early_stopping.yaml": """
        stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss}
    """,
    "trainer/default.yaml": """
        _target_: lightning.pytorch.trainer.Trainer
        default_root_dir: ${paths.run}
        accelerator: cpu
        max_epochs: 2
    """,
    "paths/default.yaml": "root: ${oc.env:PROJECT_ROOT}\nrun: ${hydra:runtime.output_dir}",
    "extras/default.yaml": "print_config: true",
    "hydra/default.yaml": """
        defaults: [override job_logging: colorlog]
        run:
          dir: ${paths.root}/logs/${task_name}/${now:%H-%M-%S-%f}
    """,
    "experiment/fast.yaml": """\
        # @package _global_
        defaults: [override /trainer: default]
        model: {optimizer: {lr: 0.1}}
        logger: {wandb: {tags: '${tags}'}}
    """,
    "experiment/search.yaml": """\
        # @package _global_
        defaults: [override /hydra/sweeper: optuna]
        hydra:
          sweeper: {n_trials: 4, params: {model.optimizer.lr: 'interval(0.1,1)'}}
    """,
}
TRAIN = ("train", "--config-dir", "configs", "experiment=fast", "threads=1")


@pytest.fixture(autouse=True)
def configs(project):
    write(project / "configs", CONFIGS)


@pytest.mark.slow
def test_it_trains_resumes_and_is_scored_where_its_configs_put_it(onward, project):
    said = onward(*TRAIN, "run_dir=whole").output
    for words in ("configs/trainer/default.yaml", "hydra.job_logging", "seed=null", "extras"):
        assert said.count(words) == 1, said
    assert "Warning" not in said
    onward(*TRAIN, **KILLED)
    assert "Changed" not in onward(*TRAIN, "ckpt_path=last").output
    (run,) = project.glob("logs/fit/*")
    assert_same_runs(project / "whole", run)
    saved = settings_of(run)
    assert (saved["data"]["folder"], saved["paths"]["run"]) == (str(project), str(run))
    assert saved["callbacks"].keys() == {"stop"} and saved["trainer"]["precision"] == "32-true"
    onward("eval", *TRAIN[1:3], "output=scores.json")
    assert json.loads((project / "scores.json").read_text())["checkpoint"].startswith(str(run))
    refused = onward(*TRAIN, f"ckpt_path={run}", "paths.root=elsewhere", status=2).output
    assert "Nothing reads paths.root now" in refused


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("train=false", "onward eval"),
        ("trainer._target_=mine.Trainer", "--program"),
        ("experiment=search", r"search=optuna search.trials=4 'model.optimizer.lr=interval\(0.1"),
    ],
)
def test_what_cannot_work_names_its_fix(word, said):
    with pytest.raises(UserError, match=said):
        composed(*TRAIN[1:3], word)
