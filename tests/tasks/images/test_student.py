"""`teacher=` and `data.unlabeled=`, with a tiny DINOv2 as the teacher."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import onward as package
from onward.tasks.images.data.manifest import SplitManifest
from onward.tasks.images.model.network import PROJECTION
from tests.runs import SELF_KILL, assert_same_runs, load, metric_rows, summary
from tests.tasks.images.data.building import photo
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import save_model

pytestmark = pytest.mark.slow
TRAIN = ("train", "threads=1", "logger=csv", "data.num_workers=0")
SMALL = (*TRAIN, "model=small_cnn", "data.batch_size=12", "trainer.max_epochs=4", "seed=1")
STUDENT = (*SMALL, "data.root=photos", "teacher=teacher")


@pytest.fixture(scope="module")
def onward(module_onward):
    save_model(module_onward.cwd / "backbone")
    write_images(module_onward.cwd / "photos", per_class=20)
    more = write_images(module_onward.cwd / "more", per_class=8)
    shutil.copytree(module_onward.cwd / "photos/cat", more / "known")
    (more / "notes.txt").write_text("not an image")
    (more / "broken.jpg").write_text("nor this")
    module_onward(*TRAIN, "data.root=photos", "model.name=backbone", "run_dir=teacher")
    return module_onward


@pytest.fixture(scope="module")
def student(onward):
    output = onward(*STUDENT, "data.unlabeled=more", "run_dir=student").output
    return onward.cwd / "student", output


def test_a_student_keeps_the_teachers_split_and_adds_only_new_images(onward, student):
    run, output = student
    held_out = [SplitManifest.read(one).digests("val") for one in (run, onward.cwd / "teacher")]
    assert held_out[0] == held_out[1]
    assert "labels 24 images" in output and "20 more are left out" in output
    assert "broken.jpg: not an image" in output and "notes.txt" not in output
    assert summary(run)["global_step"] == 4 * -(-(summary(run)["counts"]["train"] + 24) // 12)
    assert summary(run)["metrics"]["val/acc"] == 1


def test_it_learns_the_teachers_features(onward, student):
    files, weights = sorted(onward.cwd.glob("photos/*/*")), load(student[0])["state_dict"]
    own, wanted = (
        torch.from_numpy(package.load(path).embed(files))
        for path in (student[0] / "checkpoints/last.ckpt", onward.cwd / "teacher")
    )
    guess = own @ weights[f"{PROJECTION}.weight"].T + weights[f"{PROJECTION}.bias"]
    wanted = wanted[:, -guess.shape[1] :] - weights[f"{PROJECTION}.mean"]
    assert torch.cosine_similarity(guess, wanted).mean() > 0.7


def test_it_resumes_to_the_same_bits_and_only_with_the_same_teacher(onward, student, tmp_path):
    words = (*STUDENT, "data.unlabeled=more", "checkpoint.every_n_steps=1", SELF_KILL.format([8]))
    onward(*words, "run_dir=killed", status=-signal.SIGKILL)
    resume = ("train", "run_dir=killed", "ckpt_path=last")
    onward(*TRAIN, "data.root=photos", "model.name=backbone", "finetune=full", "run_dir=other")
    assert "not those that" in onward(*resume, "teacher=other", status=2).output
    assert "not those that" in onward(*resume, "data.unlabeled=more/dog", status=2).output
    shutil.copytree(onward.cwd / "teacher", tmp_path / "moved", symlinks=True)
    onward(*resume, f"teacher={tmp_path / 'moved'}", env={"ONWARD_CACHE": str(tmp_path / "cold")})
    ours, unbroken = (load(run)["state_dict"] for run in (onward.cwd / "killed", student[0]))
    assert all(torch.equal(ours[name], unbroken[name]) for name in unbroken)
    assert metric_rows(onward.cwd / "killed") == metric_rows(student[0])


def test_two_ranks_repeat_and_a_budget_sets_the_length(onward):
    words = [word for word in STUDENT if "max_epochs" not in word]
    words += ["trainer.devices=2", "end_step=3", "data.balanced=true", "data.unlabeled=more"]
    onward(*words, "budget=2h", "run_dir=timed")
    [length] = summary(onward.cwd / "timed")["search"]["chosen"]
    onward(*words, length, "run_dir=typed")
    assert_same_runs(onward.cwd / "timed", onward.cwd / "typed")


def test_a_finished_student_needs_no_teacher(onward, student, tmp_path):
    (onward.cwd / "teacher").rename(onward.cwd / "away")
    try:
        assert "1.0000" in onward("eval", "ckpt_path=student").output
        onward("export", "ckpt_path=student", "format=safetensors", f"output={tmp_path}/out")
    finally:
        (onward.cwd / "away").rename(onward.cwd / "teacher")
    assert not [
        name for name in load_file(tmp_path / "out/model.safetensors") if PROJECTION in name
    ]


def test_an_unlabeled_image_is_not_scored_once_it_has_a_label(onward, student, tmp_path):
    field = write_images(tmp_path / "field", per_class=2)
    shutil.copytree(onward.cwd / "more/dog", field / "dog", dirs_exist_ok=True)  # all were seen
    assert "4 images are scored" in onward("eval", "ckpt_path=student", f"data.root={field}").output


def test_a_resized_copy_of_a_validation_image_is_not_trained_on(onward, tmp_path):
    for number in range(16):
        folder = tmp_path / "data" / ("val" if number < 4 else "train") / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        photo(number, (96, 96)).save(folder / f"{number}.png")
    (tmp_path / "more").mkdir()
    for number in (0, 1, 20):
        photo(number, (96, 96)).resize((80, 80)).save(tmp_path / f"more/{number}.jpg", quality=95)
    words = (*SMALL, f"data.root={tmp_path}/data", "end_step=1", "data.image_size=16")
    onward(*words, f"run_dir={tmp_path}/teacher")
    words += (f"teacher={tmp_path}/teacher", f"data.unlabeled={tmp_path}/more")
    assert "labels 1 images" in onward(*words, f"run_dir={tmp_path}/student").output


@pytest.mark.parametrize("problem", ["regression", "multilabel"])
def test_the_other_problems_are_taught_too(onward, problem):
    files = sorted(onward.cwd.glob("photos/*/*"))
    kinds = {"regression": ("1.5", "7", "3"), "multilabel": ("a;b", "a", "c")}[problem]
    rows = [f"{f.parent.name}/{f.name},{kinds[place // 20]}" for place, f in enumerate(files)]
    (onward.cwd / f"{problem}.csv").write_text("\n".join(["file,label", *rows]))
    data = "data.root=photos", f"data.labels={problem}.csv", f"data.problem={problem}"
    onward(*TRAIN, *data, "model.name=backbone", f"run_dir={problem}")
    words = (*SMALL, data[0], f"teacher={problem}", "data.unlabeled=more")
    onward(*words, f"run_dir={problem}-student")
    metrics = summary(onward.cwd / f"{problem}-student")["metrics"]
    assert metrics.get("val/map", metrics.get("val/r2")) > 0.5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*STUDENT, "teacher=nowhere"), "nowhere"),
        ((*SMALL, "teacher=teacher"), "The teacher knows cat"),
        ((*STUDENT, "finetune=probe"), "neither frozen nor cached"),
        ((*STUDENT, "data.unlabeled=photos"), "in the labelled data too"),
        ((*STUDENT, "data.unlabeled=backbone"), "holds no images"),
        ((*SMALL, "data.root=photos", "data.unlabeled=more"), "no teacher"),
        (("train", "experiment=tabular", "teacher=teacher"), "this run has none"),
    ],
)
def test_what_cannot_be_taught_is_refused(onward, words, cause):
    assert cause in onward(*words, "run_dir=refused", status=2).output
