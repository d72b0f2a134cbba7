"""The manual's second round, followed on a folder with some wrong labels, and what it relies on."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from onward.tasks.images.data.manifest import SplitManifest
from tests.manual import section
from tests.runs import load, summary
from tests.tasks.images.image_folders import write_images
from tests.tasks.images.model.hugging_face import save_model

PAGE = section("docs/evaluate.md", "A second round, step by step")
STEPS = [
    [shlex.split(line)[1:] for line in block.splitlines()]
    for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
]
QUICK = ("threads=1", "logger=csv")


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("backbone"))
    return f"model.name={folder}", "finetune=probe"


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def mislabel(root, pairs=(("cat", "dog"), ("dog", "owl"), ("owl", "cat")), each=2):
    """Returns the true label of each file that it moves."""
    truth = {}
    for true, wrong in pairs:
        for number in range(each):
            target = root / wrong / f"{true}-{number}.png"
            truth[str((root / true / f"{number:03}.png").rename(target))] = true
    return truth


def digests(run, split):
    return SplitManifest.read(run).digests(split)


@pytest.mark.slow
def test_every_step_of_the_page_works(onward, tmp_path, backbone):
    photos, runs = write_images(tmp_path / "photos", per_class=40), tmp_path / "runs"
    write_images(tmp_path / "field", per_class=6)
    truth = mislabel(photos)
    files = {path: path.read_bytes() for path in photos.rglob("*.png")}
    [train], [review], correct, add, [compare], check, [use] = STEPS

    assert "The 95% interval of val/acc is" in onward(*train, *backbone, *QUICK).output
    onward(*review)
    suspects = rows_of(tmp_path / "review" / "suspects.csv")
    assert {row["path"]: row["suggested"] for row in suspects} == truth
    page = (tmp_path / "review" / "review.html").read_text()
    assert all(str(Path(path).relative_to(photos)) in page for path in truth)

    lines = [f"{row['path']},{row['suggested']},,{row['score']}\n" for row in suspects]
    (tmp_path / "review/suspects.csv").write_text("".join(["path,label,suggested,score\n", *lines]))
    retrained, rescored = (onward(*words, "threads=1").output for words in correct)
    assert "6 images are relabelled" in retrained
    assert "finetune=probe" in retrained
    assert "Caching features" not in retrained
    assert summary(runs / "corrected")["metrics"]["val/acc"] == 1
    assert re.search(r"val/acc +1\.0000", rescored)
    assert "output=review2" in onward("review", "ckpt_path=runs/corrected", status=2).output

    new = write_images(tmp_path / "new", ("cat", "dog", "owl", "fox"), per_class=10)
    for path in new.rglob("*.png"):
        (photos / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, photos / path.parent.name / f"new-{path.name}")
    notice, _ = (onward(*words).output for words in add)
    assert "40 added" in notice
    assert "fox" in summary(runs / "more")["classes"]
    assert not digests(runs / "more", "val") & digests(runs / "first", "train")
    assert digests(runs / "more", "val") > digests(runs / "first", "val")
    onward(*shlex.split(notice.strip().splitlines()[-1])[1:], "run_dir=as_told")
    assert digests(tmp_path / "as_told", "val") == digests(runs / "more", "val")
    assert summary(tmp_path / "as_told")["metrics"]["val/acc"] == 1

    table = onward(*compare).output
    assert "different validation sets" in table
    assert not re.search("^Best val/acc:", table, re.MULTILINE)
    assert table.count("probe") == 3

    compared, scored = (onward(*words).output for words in check)
    assert "Of 18 images that neither was trained on" in compared
    assert "18 images are scored" in scored
    assert [row["correct"] for row in rows_of(tmp_path / "field.csv")] == ["true"] * 18
    assert "Confusion matrix" in (tmp_path / "field.html").read_text()
    onward(*use)
    assert sum(row["known"] == "true" for row in rows_of(tmp_path / "predictions.csv")) >= 14
    assert len([*tmp_path.glob("heat/*/*.png.png")]) == 18
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.mark.slow
def test_a_warm_cache_gives_the_bits_of_a_cold_one(onward, tmp_path, backbone):
    photos = write_images(tmp_path / "photos", per_class=20)
    words = (
        "train",
        "data.root=photos",
        *backbone,
        *QUICK,
        "finetune.views=2",
        "data.augment=standard",
    )
    warm, cold = ({"ONWARD_CACHE": str(tmp_path / name)} for name in ("warm", "cold"))
    onward(*words, "run_dir=first", env=warm)
    mislabel(photos, each=1)
    shutil.copy(write_images(tmp_path / "new") / "cat" / "000.png", photos / "cat" / "0.png")
    (photos / "owl" / "007.png").unlink()
    onward(*words, "run_dir=second", env=warm)
    onward(*words, "run_dir=afresh", env=cold)
    second, afresh = (load(tmp_path / name) for name in ("second", "afresh"))
    assert all(
        value.equal(afresh["state_dict"][key]) for key, value in second["state_dict"].items()
    )
    assert second["onward"]["learnt"] == afresh["onward"]["learnt"]


@pytest.mark.parametrize("more", [(), ("callbacks=ema",)])
@pytest.mark.slow
def test_a_resume_on_changed_data_learns_the_new_labels(onward, tmp_path, backbone, more):
    photos = write_images(tmp_path / "photos", per_class=20)
    onward("train", "data.root=photos", "run_dir=run", *backbone, *QUICK, *more)
    first_end = summary(tmp_path / "run")["global_step"]
    assert "nothing to do" in onward("train", "ckpt_path=run").output
    for old, new in (("cat", "spare"), ("dog", "cat"), ("spare", "dog")):
        (photos / old).rename(photos / new)
    onward("train", "ckpt_path=run", "allow_data_change=true", "trainer.max_epochs=4")
    assert summary(tmp_path / "run")["best_step"] > first_end
    assert summary(tmp_path / "run")["metrics"]["val/acc"] == 1
    photos.rename(tmp_path / "gone")
    assert "cannot be told" in onward("train", "ckpt_path=run").output


@pytest.mark.slow
def test_weights_without_a_record_say_that_they_may_have_seen_the_images(
    onward, tmp_path, backbone
):
    write_images(tmp_path / "photos", per_class=10)
    words = ("train", "data.root=photos", *QUICK)
    onward(*words, *backbone, "run_dir=runs/first")
    onward("export", "ckpt_path=runs/first", "output=export")
    manifest = json.loads((file := tmp_path / "export/model.safetensors.json").read_text())
    del manifest["source"]["history"]  # as in an export of an earlier release
    file.write_text(json.dumps(manifest))
    lone = ("model.weights=export", "finetune=probe", "run_dir=runs/lone")
    assert "cannot know" in onward(*words, *lone).output
    assert "Warning" not in onward(*words, "model.weights=runs/first", "run_dir=runs/next").output
    table = onward("runs").output
    assert "runs/lone began from weights that may have been trained on" in table
    assert re.search(
        r"Best val/acc: .*\n  Its lead is within noise over runs/(first|next)\.", table
    )


@pytest.mark.slow
def test_no_table_of_corrections_is_lost_without_a_word(onward, tmp_path, backbone):
    photos = write_images(tmp_path / "photos", per_class=10)
    for name, row in (("a", "cat/000.png,dog"), ("b", "owl/000.png,")):
        (tmp_path / f"{name}.csv").write_text(f"path,label\n{row}\n")
    words = ("train", "data.root=photos", *QUICK)
    onward(*words, *backbone, "data.corrections=[a.csv,b.csv]", "run_dir=first")
    output = onward(*words, "data.corrections=b.csv", "model.weights=first").output
    assert "a.csv, and this one has not" in output
    assert "b.csv, and this one has not" not in output
    assert "b.csv,NEW_FILE]" in onward("review", "ckpt_path=first").output
    assert "typed again" in onward("eval", "ckpt_path=first", "data.root=photos").output
    (photos / "dog" / "001.png").unlink()
    told = shlex.split(onward("train", "ckpt_path=first").output.strip().splitlines()[-1])[1:]
    assert "1 images are relabelled and 1 dropped" in onward(*told).output


@pytest.mark.slow
def test_seeds_that_draw_other_validation_sets_are_still_averaged(onward, tmp_path, backbone):
    write_images(tmp_path / "photos", per_class=10)
    output = onward("train", "-m", "data.root=photos", "seed=0,1", *backbone, *QUICK).output
    assert "Mean ± standard deviation over seed" in output
    assert "cannot be compared" not in output
