"""What a run chooses by trying. The two backbones are tiny folders under their hub names."""

import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image

from onward.engine.budget import Budget
from onward.engine.run import Run
from onward.tasks.images import defaults
from onward.tasks.images.defaults import BACKBONE, STRONGER_BACKBONE, Candidate, Situation
from onward.tasks.images.search import timing
from onward.tasks.images.search.model_search import SLACK
from onward.tasks.images.search.probe import Result
from onward.tasks.images.search.timing import Pace
from tests.runs import assert_same_runs, load, summary
from tests.tasks.images.data.building import photo
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import DINOV2, new_task, save_model

SIDE = 196
TRAIN = ("train", "threads=1", "logger=csv", "data.num_workers=0", "data.augment=none")
STRIPES = (*TRAIN, "data.root=stripes")
AMPLE = ("budget=2h", "trainer.max_epochs=2")


def write_stripes(root, count):
    """Lines of one pixel, which shrinking wipes out."""
    noise, lines = np.random.default_rng([*root.name.encode()]), np.arange(SIDE) % 2 * 12
    for name, pattern in (("across", lines[:, None]), ("down", lines[None])):
        (root / name).mkdir(parents=True)
        for index in range(count):
            coarse = noise.uniform(90, 150, (7, 7)).repeat(SIDE // 7, 0).repeat(SIDE // 7, 1)
            Image.fromarray((coarse + pattern).astype("uint8")).save(root / name / f"{index}.png")


@pytest.fixture(scope="module")
def onward(module_onward):
    processor = transformers.ViTImageProcessor(size={"height": 224, "width": 224}, resample=3)
    for name, width in ((BACKBONE, 16), (STRONGER_BACKBONE, 24)):
        config = DINOV2 | {"patch_size": 14, "image_size": 224, "hidden_size": width}
        save_model(module_onward.cwd / name, config, processor)
    for split, count in (("train", 250), ("val", 30), ("test", 5)):
        write_stripes(module_onward.cwd / "stripes" / split, count)
    val = module_onward.cwd / "stripes/val"
    (val / "down/0.png").rename(val / "across/mislabelled.png")  # so that no score is perfect
    return module_onward


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def trials_of(run):
    trials = summary(run)["search"]["trials"]
    return [(*t["settings"].values(), t["train"], t["val"], t["score"]) for t in trials]


@pytest.mark.slow
def test_the_default_goes_on_to_larger_images_where_they_clearly_help(onward):
    output = onward(*STRIPES, "run_dir=default").output
    run = onward.cwd / "default"
    small, large = trials_of(run)
    assert small[:4] == (BACKBONE, 112, 500, 60) and large[:4] == (BACKBONE, SIDE, 500, 60)
    assert small[4] < 0.8 and 0.95 < large[4] == summary(run)["metrics"]["val/acc"]
    assert f"image_size={SIDE}: its val/acc of {large[4]:.4f} is the best of 2 trials." in output
    assert output.index("Finished at step") < output.index("Report:")
    assert settings_of(run)["data"]["image_size"] == SIDE
    assert "ore time" in output and "What was tried" in (run / "report.html").read_text()
    onward(*STRIPES, "run_dir=typed", f"data.image_size={SIDE}")
    assert "search" not in summary(onward.cwd / "typed")
    assert_same_runs(run, onward.cwd / "typed")


@pytest.mark.parametrize(
    ("words", "trials"), [(["data.root=colours"], 1), (["data.try_larger=false"], 0)]
)
@pytest.mark.slow
def test_the_default_stays_quick_where_that_is_enough_or_asked_for(onward, words, trials):
    run = onward.cwd / f"quick{trials}"
    if trials:
        write_images(onward.cwd / "colours", per_class=170, size=160)
    output = onward(*STRIPES, *words, f"run_dir={run}").output
    assert len(summary(run).get("search", {}).get("trials", [])) == trials
    assert settings_of(run)["data"]["image_size"] < 160
    assert ("With more time, budget=" in output) == (summary(run)["metrics"]["val/acc"] < 1)


@pytest.mark.slow
def test_photos_are_kept_whole_if_a_crop_clearly_loses_what_counts(onward):
    for n in range(120):
        image = photo(n, (150 + 20 * (n % 3), 120))
        image.paste(("black", "white")[n % 2], (0, 0, 14, 120))
        (onward.cwd / f"edges/{n % 2}").mkdir(parents=True, exist_ok=True)
        image.save(onward.cwd / f"edges/{n % 2}/{n}.png")
    words = (*TRAIN, "data.root=edges", "data.image_size=56")
    assert "Images: whole" in onward(*words, "run_dir=whole").output
    assert summary(onward.cwd / "whole")["metrics"]["val/acc"] > 0.9
    onward(*words, "data.fit=squash", "run_dir=squashed")
    assert_same_runs(onward.cwd / "whole", onward.cwd / "squashed")


def test_a_large_class_does_not_make_a_score_good_enough():
    def result(balanced):
        return Result("val/acc", {"val/acc": 0.97, "val/balanced_acc": balanced}, torch.ones(9))

    assert result(0.95).is_good_enough and not result(0.6).is_good_enough


@pytest.fixture(scope="module")
def ample(onward):
    output = onward(*STRIPES, *AMPLE, "run_dir=ample").output
    return onward.cwd / "ample", output


@pytest.mark.slow
def test_a_budget_climbs_to_fine_tuning_and_never_ends_below_a_probe(ample):
    run, _ = ample
    trials, config = trials_of(run), settings_of(run)
    assert STRONGER_BACKBONE in [name for name, *_ in trials]
    assert config["finetune"]["strategy"] == "probe_then_full"
    whole = [score for *_, train, val, score in trials if (train, val) == (500, 60)]
    assert max(whole) == load(run)["onward"]["validations"][0]["val/acc"]
    assert summary(run)["metrics"]["val/acc"] >= max(whole)


@pytest.mark.slow
def test_the_chosen_settings_give_the_same_bits_when_typed(onward, ample, tmp_path):
    run, output = ample
    chosen = output.partition("in place of budget=: ")[2].partition("\n")[0].split()
    assert chosen == summary(run)["search"]["chosen"]
    cold = {"ONWARD_CACHE": str(tmp_path)}
    onward(*STRIPES, AMPLE[1], *chosen, "run_dir=ample-typed", env=cold)
    assert_same_runs(run, onward.cwd / "ample-typed")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["Tried", "Chose"])
def test_a_kill_loses_no_finished_trial(onward, ample, moment, tmp_path):
    run, cold = onward.cwd / f"killed-{moment.lower()}", {"ONWARD_CACHE": str(tmp_path)}
    command = onward.start(*STRIPES, *AMPLE, f"run_dir={run}", env=cold)
    command.wait_until(lambda: command.output.count(moment) >= (2 if moment == "Tried" else 1))
    command.send(signal.SIGKILL)
    command.finish(-signal.SIGKILL)
    before = len(trials_of(run))
    output = onward("train", "ckpt_path=last", f"run_dir={run}", env=cold).output
    assert trials_of(run) == trials_of(ample[0])
    assert output.count("Tried") == len(trials_of(run)) - before
    assert_same_runs(run, ample[0])


@pytest.mark.slow
def test_a_hopeless_trial_is_given_up_after_a_few_images(onward, tmp_path):
    """The labels are random, so more pixels cannot help."""
    for n in range(700):
        (onward.cwd / f"chance/{n % 2}").mkdir(parents=True, exist_ok=True)
        photo(n, (SIDE, SIDE)).save(onward.cwd / f"chance/{n % 2}/{n}.jpg")
    words = (*TRAIN, "data.root=chance", "data.fit=crop", "run_dir=hopeless")
    output = onward(*words, env={"ONWARD_CACHE": str(tmp_path)}).output
    small, large = trials_of(onward.cwd / "hopeless")
    assert large[1:4] == (SIDE, 96, 64) and large[4] == pytest.approx(small[4], abs=0.05)
    assert "given up, as it was heading for" in output and "Chose the first: its val/acc" in output
    assert sum(keys.stat().st_size // 8 for keys in tmp_path.rglob("*.keys")) == 700 + 96 + 64


@pytest.mark.slow
def test_a_budget_stops_at_a_perfect_score(onward):
    write_images(onward.cwd / "easy", per_class=40, size=160)
    output = onward(*TRAIN, "data.root=easy", "budget=2h", "run_dir=perfect").output
    assert len(trials_of(onward.cwd / "perfect")) == 1 and "leaves nothing to gain" in output
    assert settings_of(onward.cwd / "perfect")["finetune"]["strategy"] == "probe"


@pytest.mark.slow
@pytest.mark.parametrize(("slowdown", "size"), [(1, SIDE), (3, 154)])
def test_a_backbone_that_is_slower_than_guessed_is_tried_at_a_size_that_fits(
    onward, tmp_path, monkeypatch, slowdown, size
):
    """An image is made to take hours, next to which the real work counts for nothing."""

    def pace(builder):
        candidate = Candidate.of_run(builder.task.config)
        factor = slowdown if candidate.name == STRONGER_BACKBONE else 1
        return Pace(factor * candidate.work, 0)

    monkeypatch.chdir(onward.cwd)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(timing, "frozen_pace", pace)
    task = new_task(onward.cwd / "stripes", "finetune=probe", "data.batch_size=48")
    asked = task.config.reopen("model.name").reopen("model.revision").reopen("data.image_size")
    seconds = 500 * Candidate(STRONGER_BACKBONE, SIDE).work * 1.9 * SLACK
    budget = Budget(Run(tmp_path), seconds, time.time())
    task.choose(asked, budget)
    assert budget.record.trials[2].settings == Candidate(STRONGER_BACKBONE, size).settings
    assert budget.record.trials[2].score is not None


@pytest.mark.slow
def test_a_budget_keeps_what_was_typed_and_never_encodes_a_test_image(onward, tmp_path):
    words = f"model.name={BACKBONE}", "finetune=probe", "data.image_size=112", "run_dir=kept"
    words += ("checkpoint.monitor=val/f1",)
    onward(*STRIPES, *AMPLE, *words, env={"ONWARD_CACHE": str(tmp_path)})
    assert [trial[:4] for trial in trials_of(onward.cwd / "kept")] == [(BACKBONE, 112, 500, 60)]
    search = summary(onward.cwd / "kept")["search"]
    assert search["chosen"] == ["finetune.validate_first=True"]
    assert search["trials"][0]["metric"] == "val/f1"
    assert sum(keys.stat().st_size // 8 for keys in tmp_path.rglob("*.keys")) == 560


@pytest.mark.slow
def test_a_backbone_that_cannot_be_loaded_is_named_and_passed_over(onward, tmp_path):
    (tmp_path / STRONGER_BACKBONE).mkdir(parents=True)
    for name in (BACKBONE, "stripes"):
        (tmp_path / name).symlink_to(onward.cwd / name)
    output = onward(*STRIPES, *AMPLE, "finetune=probe", "run_dir=run", cwd=tmp_path).output
    assert output.count(f"Warning: {STRONGER_BACKBONE} is not tried") == 1
    assert settings_of(tmp_path / "run")["model"]["name"] == BACKBONE


@pytest.mark.slow
def test_the_first_of_two_ranks_chooses_for_both(onward):
    onward(*STRIPES, *AMPLE, "finetune=probe", "trainer.devices=2", "run_dir=ranks")
    assert summary(onward.cwd / "ranks")["metrics"]["val/acc"] > 0.95


@pytest.mark.slow
def test_a_budget_chooses_for_a_regression(onward):
    files = sorted((onward.cwd / "stripes/val").rglob("*.png"))
    rows = [f"{f.parent.name}/{f.name},{len(f.parent.name) + n / 100}" for n, f in enumerate(files)]
    (onward.cwd / "values.csv").write_text("\n".join(["file,value", *rows]))
    data = "data.root=stripes/val", "data.labels=values.csv", "data.problem=regression"
    onward(*TRAIN, *data, *AMPLE, "run_dir=values")
    run = onward.cwd / "values"
    best = min(t["score"] for t in summary(run)["search"]["trials"] if not t["is_forecast"])
    assert load(run)["onward"]["validations"][0]["val/mae"] == pytest.approx(best, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["auto", "small_cnn"])
def test_too_small_a_budget_says_what_the_least_would_be(onward, model):
    output = onward(*STRIPES, f"model={model}", "budget=1s", "run_dir=short", status=2).output
    assert "too short" in output and "Give budget=" in output
    assert not (onward.cwd / "short").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "preset"), [("stripes", "shift"), ("plain", "turn")])
def test_turns_are_chosen_only_if_they_leave_the_class_as_it_is(onward, folder, preset):
    if folder == "plain":
        write_images(onward.cwd / "plain/train", per_class=50, size=56)
        val = write_images(onward.cwd / "plain/val", per_class=10, size=56)
        (val / "cat/000.png").rename(val / "dog/mislabelled.png")
    words = f"data.root={folder}", "data.augment=auto", f"model.name={BACKBONE}", "end_step=1"
    onward(*TRAIN, *words, *AMPLE, f"run_dir=turns-{folder}")
    assert "time to fine-tune" in summary(onward.cwd / f"turns-{folder}")["search"]["reason"]
    assert settings_of(onward.cwd / f"turns-{folder}")["data"]["augment"] == preset


def test_from_scratch_a_budget_chooses_the_length(onward, images):
    words = f"data.root={images}", "model=small_cnn", "checkpoint.every_n_epochs=null"
    onward(*TRAIN, *words, "budget=2h", "end_step=2", "run_dir=scratch")
    assert summary(onward.cwd / "scratch")["search"]["chosen"] == ["trainer.max_epochs=120"]


@pytest.mark.parametrize(
    ("side", "size", "device", "expected"),
    [(500, 112, "cpu", 224), (150, 112, "cpu", 140), (64, 84, "cpu", 0), (500, 112, "cuda", 0)],
)
def test_larger_images_are_tried_only_where_they_hold_more(side, size, device, expected):
    situation, first = Situation(1000, side, device), Candidate(BACKBONE, size)
    sizes = defaults.larger_sizes(situation, first, BACKBONE, SimpleNamespace(fixed_size=False))
    assert (sizes[0] if defaults.has_more_to_show(situation, first) else 0) == expected


@pytest.mark.parametrize(
    ("words", "preset"),
    [([], "flip"), (["data.image_size=28"], "standard")],
)
def test_an_image_with_no_pixels_to_spare_is_not_cropped(onward, tmp_path, words, preset):
    images, name = write_images(tmp_path, size=56), f"model.name={onward.cwd / BACKBONE}"
    assert new_task(images, name, *words).config.data.augment == preset
