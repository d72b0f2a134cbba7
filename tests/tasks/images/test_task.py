"""The image task's settings, on a new run and on a resume."""

import shutil
import signal

import pytest
import torch
import yaml

from onward.config.checking import checked, restored
from onward.config.compose import compose
from onward.config.request import Request
from onward.engine.errors import UserError
from onward.tasks.images.model.classifier import ImageClassifier
from onward.tasks.images.task import ImageTask, PictureTask
from tests.runs import SELF_KILL, assert_same_runs, load

RESUME = ("train", "run_dir=run", "ckpt_path=last")


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.fixture(scope="module")
def weights(module_onward, images):
    words = (f"data.root={images}", "model=small_cnn", "threads=1", "logger=csv")
    module_onward("train", *words, "trainer.max_epochs=1", "run_dir=first")
    return shutil.copy(module_onward.cwd / "first/checkpoints/best.ckpt", module_onward.cwd)


@pytest.fixture
def tune(images, weights):
    return (
        *("train", f"data.root={images}", f"model.weights={weights}", "data.batch_size=12"),
        *("threads=1", "logger=csv", "checkpoint.every_n_steps=1"),
    )


@pytest.fixture
def killed(onward, tune, tmp_path):
    def begin(*words, step=3):
        onward(*tune, *words, "run_dir=run", SELF_KILL.format([step]), status=-signal.SIGKILL)
        return tmp_path / "run"

    return begin


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("model: {label_smothing: 0.1}", "model.label_smothing=0.1"),
        ("finetune: {stratgy: full}", "finetune.stratgy=full"),
        ("data: {columns: {lable: kind}}", "data.columns.lable=kind"),
    ],
)
def test_a_typo_in_an_experiment_is_refused_as_a_typed_one_is(onward, tmp_path, text, word):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    typed = onward("train", word, status=2).output
    assert "Did you mean" in typed
    assert onward("train", "--config-dir=conf", "experiment=mine", status=2).output == typed
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_a_refused_cache_is_off_in_the_settings_and_the_report(onward, tune, killed, tmp_path):
    short = ("finetune=probe", "trainer.max_epochs=2")
    onward(*tune, *short, "run_dir=cached")
    onward(*tune, *short, "finetune.cache=false", "run_dir=whole")
    run = killed(*short, "finetune.cache_gb=0")
    assert settings(run)["finetune"]["cache"] is False
    assert "Changed" not in onward(*RESUME, "finetune.cache_gb=10").output
    assert_same_runs(tmp_path / "whole", run)
    assert "<h2>Augmentation" not in (tmp_path / "cached/report.html").read_text()
    assert "<h2>Augmentation" in (page := (run / "report.html").read_text())
    assert "training saw only" not in page


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "changes"), [(5, False), (0, True)])
def test_a_bound_that_ends_the_cache_is_a_change(onward, killed, bound, changes):
    killed("finetune=probe", "trainer.max_epochs=2")
    output = onward(*RESUME, f"finetune.cache_gb={bound}").output
    assert ("Changed: finetune.cache: True -> False" in output) == changes == ("Changed" in output)


@pytest.mark.slow
def test_other_weights_of_the_same_name_are_refused(onward, killed, weights, tmp_path):
    run = killed("trainer.max_epochs=2")
    for folder, source in (("copy", weights), ("other", run / "checkpoints/last.ckpt")):
        (tmp_path / folder).mkdir()
        shutil.copy(source, tmp_path / folder / "best.ckpt")
    assert "cannot continue" in onward(*RESUME, "model.weights=other/best.ckpt", status=2).output
    output = onward(*RESUME, "model.weights=copy/best.ckpt").output
    assert "is not read" in output and "Changed" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "step"),
    [
        ("finetune=probe", "finetune=partial", 3),
        ("finetune=gradual", "finetune=partial", 3),
        ("finetune.freeze_batchnorm=true", "finetune.freeze_batchnorm=false", 3),
        ("finetune=lora", "finetune=full", 1),
    ],
)
def test_another_strategy_gets_its_own_recipe(onward, tune, killed, tmp_path, first, then, step):
    # Or a probe would fit a new head, and there would be a checkpoint of step 0.
    run = killed(first, "model.keep_strategy=false", "finetune.validate_first=false", step=step)
    before = settings(run)
    onward(*RESUME, then, "finetune.validate_first=false")
    onward(*tune, then, "finetune.validate_first=false", "run_dir=fresh")
    now, fresh = settings(run), settings(tmp_path / "fresh")
    assert before["finetune"] | {"strategy": None} != now["finetune"] | {"strategy": None}
    for part in ("finetune", "optimizer", "trainer"):
        assert now[part] == fresh[part]
    rates = [
        [group["initial_lr"] for group in load(folder)["optimizer_states"][0]["param_groups"]]
        for folder in (run, tmp_path / "fresh")
    ]
    assert rates[0] == rates[1]


@pytest.mark.slow
def test_a_finished_run_is_not_relabelled_with_a_strategy_that_it_never_ran(onward, tune, tmp_path):
    onward(*tune, "finetune=full", "run_dir=run")
    assert "nothing to do" in onward(*RESUME, "finetune=partial").output
    assert settings(tmp_path / "run")["finetune"]["strategy"] == "full"


@pytest.mark.slow
def test_augmentation_asked_for_on_a_resume_reaches_the_cache(onward, killed):
    run = killed("finetune=probe", "trainer.max_epochs=2")
    assert "finetune.views: 1 -> 3" in onward(*RESUME, "data.augment=strong").output
    assert settings(run)["finetune"]["cache"] is True


def test_plateau_follows_the_tasks_own_monitor(onward, tune, tmp_path):
    onward(*tune, "scheduler=plateau", "trainer.max_epochs=1", "run_dir=run")
    saved = settings(tmp_path / "run")
    assert saved["scheduler"]["monitor"] == saved["checkpoint"]["monitor"] == "val/acc"


class WithOwnNetwork(ImageClassifier):
    def __init__(self, optimizer, scheduler):
        super().__init__(torch.nn.Linear(1, 2), ["a", "b"], None, optimizer, scheduler)


class Tempered(ImageClassifier):
    def __init__(self, *args, temperature=1.0, **kwargs):
        super().__init__(*args, **kwargs)


class Wider(Tempered):
    def __init__(self, width=1, dropout=0.5, **kwargs):
        super().__init__(**kwargs)


def test_a_subclass_is_given_a_network_only_if_it_takes_one():
    assert ImageTask.for_model(f"{__name__}.WithOwnNetwork") is PictureTask
    assert ImageTask.for_model(f"{__name__}.Wider") is ImageTask
    words = (f"model._target_={__name__}.Wider", "+model.temperature=2", "+model.width=3")
    config = checked(compose(request := Request("train", words)), request)
    node = config.model.constructor_node()
    assert (node["temperature"], node["width"], node["dropout"]) == (
        2,
        3,
        0.0,
    ) and "crop" not in node


def test_a_subclass_of_the_task_is_never_dropped():
    with pytest.raises(UserError, match="subclass PictureTask"):
        type("Mine", (ImageTask,), {}).for_model(f"{__name__}.WithOwnNetwork")


def test_null_is_auto_where_the_release_took_it_so(onward, tune, tmp_path):
    onward(*tune, "data.augment=null", "finetune.blocks=null", "trainer.max_steps=1", "run_dir=run")
    assert {"data.augment", "finetune.blocks"} <= set(settings(tmp_path / "run")["resolved"])


def test_edited_backbone_code_gets_features_of_its_own(onward, images, tmp_path):
    code = "from torch import nn\ndef make(): return nn.Sequential(nn.Conv2d(3, 8, 3), nn.{}())"
    words = (f"data.root={images}", "finetune=probe", "trainer.max_epochs=1", "logger=csv")
    for name in ("ReLU", "Tanhshrink"):
        (tmp_path / "mine.py").write_text(code.format(name))
        onward("train", *words, "threads=1", "model.backbone._target_=mine.make", f"run_dir={name}")
    assert (
        load(tmp_path / "ReLU")["onward"]["metrics"] != load(tmp_path / name)["onward"]["metrics"]
    )


def test_the_doctor_keeps_a_runs_table_when_its_images_have_moved(images, weights):
    saved = torch.load(weights, weights_only=True)["onward"]["settings"]
    saved["data"]["labels"] = "table.csv"
    request = Request("train", paths={"data.root": "moved"})
    assert restored(saved, request, for_scoring=False).data.labels == "table.csv"
    assert restored(saved, request).data.labels is None
