"""No score counts what the model was trained on, and retraining reads the data as before."""

import json
import shutil
import signal

import pytest
import yaml
from PIL import ImageDraw

from onward.config.request import Request
from onward.config.run_plan import open_plan
from onward.engine.errors import UserError
from onward.task import Context
from tests.runs import SELF_KILL, assert_same_runs, summary
from tests.tasks.images.data.building import build, names, photo, write, write_classes

SMALL = ("model=small_cnn", "data.image_size=16", "threads=1", "logger=csv", "data.num_workers=0")
QUICK = (*SMALL, "trainer.max_epochs=1")


def with_copies(root):
    """Val and test each hold 6 images of their own, a renamed copy and a smaller one."""
    write_classes(root, ["train"], cat=8, dog=8)
    write_classes(root, ["val", "test"], cat=3, dog=3)
    for number, split in enumerate(("val", "test")):
        shutil.copy(root / f"train/cat/{number}.png", root / split / "dog/copy.png")
        photo(f"train/dog/{number}.png", (50, 40)).save(root / split / "dog/small.jpg", quality=90)
    return root


def used(counts):
    return counts["val"], counts["test"]


@pytest.mark.parametrize("split_by", ["content", "order"])
def test_copies_of_training_images_are_scored_in_no_split(tmp_path, split_by):
    root = with_copies(tmp_path / "photos")
    assert used(build(root, split_by=split_by).selection.counts()) == (6, 6)
    shutil.copytree(root / "train/cat", root / "train/cat/again")
    shutil.rmtree(root / "val")
    data = build(root, split_by=split_by)
    trained = {image.digest for image in data.selection.of("train")}
    assert trained.isdisjoint(image.digest for image in data.selection.of("val"))


def test_a_test_image_is_not_scored_whichever_side_its_original_is_drawn_to(tmp_path):
    root = write_classes(tmp_path / "photos", ["train"], cat=10, dog=10)
    shutil.copytree(root / "train", root / "test/")
    write(root / "test", "cat/own.png")
    data = build(root, Context(folder=tmp_path))
    assert names(data, "test") == ["test/cat/own.png"] and names(data, "val")
    resumed = build(root, Context(origin=tmp_path, checkpoint_metadata=data.description()))
    assert resumed.selection.counts() == data.selection.counts()


def test_images_that_only_look_alike_are_all_scored(tmp_path):
    """A part with and without a flaw, the frames of a fixed camera, and a scene that changed."""
    write_classes(tmp_path, ["train", "val"], size=(120, 96), good=8, flawed=8)
    for name, key, spot in [
        ("val/flawed/part.png", "train/good/0.png", 2),
        ("val/good/changed.png", "train/good/1.png", 16),
        *((f"{'val' if n < 3 else 'train'}/good/frame{n}.png", "scene", n % 3) for n in range(10)),
    ]:
        image = photo(key, (120, 96))
        ImageDraw.Draw(image).rectangle((40, 40, 40 + spot, 40 + spot), "white")
        image.putpixel((0, 0), tuple(name.encode()[-7:-4]))
        image.save(tmp_path / name)
    assert len(names(build(tmp_path), "val")) == 16 + 5


def test_a_val_split_of_nothing_but_copies_is_refused(tmp_path):
    shutil.copytree(write_classes(tmp_path / "train", cat=3, dog=3), tmp_path / "val")
    with pytest.raises(UserError, match=r"(?s)copy of a training image.*take it away"):
        build(tmp_path)


def test_eval_under_another_seed_scores_no_training_image(tmp_path):
    root = write_classes(tmp_path / "photos", cat=20, dog=20)
    data = build(root, Context(folder=tmp_path))
    scoring = Context(training=False, origin=tmp_path, checkpoint_metadata=data.description())
    other = build(root, scoring, val_fraction=0.6, seed=1)
    assert set() < set(names(other, "val")) <= set(names(data, "val"))


@pytest.mark.slow
def test_no_verb_scores_a_copy(onward, tmp_path):
    root = with_copies(tmp_path / "photos")
    output = onward("train", "data.root=photos", "run_dir=run", *QUICK).output
    assert output.count("Not scoring 2 val and 2 test images") == 1
    assert used(summary(tmp_path / "run")["counts"]) == (6, 6)
    rows = map(json.loads, (tmp_path / "run/split.jsonl").read_text().splitlines()[1:])
    assert sum(row[2] == "test" for row in rows) == 6
    output = onward("export", "ckpt_path=run", "output=export", "score=true").output
    assert "same 6 validation" in output

    def scored(model, *words):
        onward("eval", f"ckpt_path={model}", "output=scores.json", *words)
        return used(json.loads((tmp_path / "scores.json").read_text())["counts"])

    assert scored("run") == (6, 6)
    assert scored("export", "data.root=photos/test") == (6, 0)
    shutil.copy(tmp_path / "run/checkpoints/best.ckpt", tmp_path / "lone.ckpt")
    shutil.rmtree(tmp_path / "run")
    write(root / "train", "cat/new.png")
    assert scored("lone.ckpt", "data.root=photos/train") == (1, 0)
    assert scored("export", "data.root=photos/train") == (1, 0)
    (root / "train/cat/new.png").unlink()
    refusal = onward("eval", "ckpt_path=lone.ckpt", "data.root=photos/train", status=2).output
    assert "nothing to score: the model was trained on all 16" in refusal


def table(folder, name, shots, header="file,dx,rig,label"):
    """Ten rigs. `label` is a column that the first run does not use."""
    rows = [(f"{r}-{s}.png", "ab"[s % 2], f"rig{r}", "xy"[r % 2]) for r in range(10) for s in shots]
    write(folder, *(row[0] for row in rows))
    (folder / name).write_text("\n".join([header, *map(",".join, rows)]))
    return f"data.labels={folder / name}"


def rigs(run, split):
    rows = map(json.loads, (run / "split.jsonl").read_text().splitlines()[1:])
    return {row[0].partition("-")[0] for row in rows if row[2] == split}


@pytest.fixture(scope="module")
def first(module_onward):
    words = ("data.columns.group=rig", "data.columns.label=dx", "data.fit=pad", "seed=3")
    labels = table(module_onward.cwd / "rigs", "labels.csv", range(4))
    module_onward("train", labels, *words, "data.folds=3", "data.fold=1", "run_dir=first", *QUICK)
    return module_onward.cwd / "first"


@pytest.fixture
def planned(first, tmp_path):
    """The `data` settings that a new run from the first one begins with."""

    def plan(*words):
        request = Request.parse(["train", f"model.weights={first}", *words])
        with open_plan(request.plus(f"run_dir={tmp_path / 'new'}")) as plan:
            data = plan.config.data
        shutil.rmtree(tmp_path / "new")
        return data

    return plan


@pytest.mark.slow
def test_retraining_keeps_the_groups_and_resumes_exactly(onward, first, tmp_path):
    shutil.copy(first / "checkpoints/last.ckpt", tmp_path / "lone.ckpt")
    labels = table(tmp_path / "more", "more.csv", range(2, 6))
    words = ("train", "data=pictures", labels, "model.weights=lone.ckpt", "data.batch_size=8")
    words += (*QUICK, "checkpoint.every_n_steps=1", "ckpt_path=last")
    output = onward(*words, "run_dir=whole", SELF_KILL.format([])).output
    assert "data.columns.group=rig" in output and "Warning" not in output
    assert rigs(tmp_path / "whole", "val") == rigs(first, "val")
    stored = yaml.safe_load((tmp_path / "whole/config.yaml").read_text())["data"]
    assert (stored["columns"]["group"], stored["fit"], stored["split_seed"]) == ("rig", "pad", 3)
    onward(*words, "run_dir=killed", SELF_KILL.format([2]), status=-signal.SIGKILL)
    assert "Changed" not in onward(*words, "run_dir=killed").output
    assert_same_runs(tmp_path / "whole", tmp_path / "killed")


@pytest.mark.slow
@pytest.mark.parametrize("split_by", ["content", "order"])
def test_new_images_of_a_trained_group_are_not_validated_on(onward, first, tmp_path, split_by):
    words = ("data.val_fraction=0.5", "data.split_seed=9", f"data.split_by={split_by}")
    labels = table(tmp_path / "more", "more.csv", range(4, 6))
    onward("train", labels, f"model.weights={first}", "run_dir=run", *words, *QUICK)
    assert set() < rigs(tmp_path / "run", "val") <= rigs(first, "val")


def test_what_is_typed_or_configured_is_not_inherited(planned, tmp_path):
    labels = table(tmp_path / "more", "more.csv", range(2))
    data = planned(labels, "data.columns.group=null", "data.val_fraction=0.3")
    assert (data.columns.group, data.columns.label, data.folds, data.fold) == (
        None,
        "dx",
        None,
        None,
    )
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("# @package _global_\ndata: {fit: crop}")
    data = planned(labels, f"--config-dir={tmp_path / 'conf'}", "experiment=mine")
    assert (data.fit, data.columns.group) == ("crop", "rig")


def test_a_run_that_was_killed_before_it_began_still_inherits(first, tmp_path):
    words = ["train", table(tmp_path / "more", "more.csv", range(2)), f"run_dir={tmp_path / 'new'}"]
    with open_plan(Request.parse([*words, f"model.weights={first}", "data.fit=crop"])):
        pass
    with open_plan(Request.parse(["train", words[-1], "ckpt_path=last"])) as plan:
        assert (plan.config.data.columns.group, plan.config.data.fit) == ("rig", "crop")


def test_data_that_cannot_be_read_as_before_names_the_setting(planned, tmp_path):
    renamed = table(tmp_path / "more", "more.csv", range(2), header="file,dx,site,label")
    folders = f"data.root={write_classes(tmp_path / 'folders', a=3, b=3)}"
    for data, why in ((renamed, "rig is not a column"), (folders, "none in class folders")):
        with pytest.raises(UserError, match=rf"(?s){why}.*add data\.columns\.group=null$"):
            planned(data)
        assert planned(data, "data.columns.group=null").fit == "pad"


def test_class_folders_of_other_classes_inherit_nothing(planned, tmp_path):
    data = planned(f"data.root={write_classes(tmp_path / 'pets', cat=3, dog=3)}")
    assert (data.columns.group, data.fit, data.folds) == (None, "auto", None)


def test_the_same_folder_keeps_its_table_and_another_does_not(planned, first, tmp_path):
    folder = first.parent / "rigs"
    assert planned(f"data.root={folder}").labels == str(folder / "labels.csv")
    assert planned(f"data.root={shutil.copytree(folder, tmp_path / 'copy')}").labels is None
