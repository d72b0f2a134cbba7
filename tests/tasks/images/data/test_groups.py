"""Related images stay on one side of a drawn split, and count once in an interval."""

import json

import pytest

from onward.engine.errors import UserError
from onward.engine.intervals import intervals_of, wilson
from tests.tasks.images.data.building import build, write
from tests.tasks.images.data.test_layouts import table

PATHS = {
    "a folder": "{label}/deep/S-{id}/{zoom}X/{n}.png",
    "the start of a name": "{label}/00{id}_{n}.png",
    "after the class": "{label}/{label}_{id}_{n}.png",
    "a folder, with tiles that are named alike": "{label}/k{id}/tile_{zoom}{tile}_{n}.png",
    "a word": "{label}/{n}_Patient{id}.png",
}


def write_groups(root, pattern):
    """Returns each image's group."""
    groups = {}
    for n in range(64):
        name = pattern.format(
            label="ab"[n // 4 % 2], id=n // 4, zoom=40 + 60 * (n % 2), n=n, tile=n % 11
        )
        groups[name] = n // 4
    write(root, *groups)
    return groups


def parted(data, groups):
    train, val = ({groups[p.name] for p in data.selection.of(split)} for split in ("train", "val"))
    return train & val


@pytest.mark.parametrize("options", [{}, {"folds": 4, "fold": 3}, {"split_by": "order"}])
@pytest.mark.parametrize("place", PATHS)
def test_an_id_in_the_path(root, place, options):
    groups = write_groups(root, PATHS[place])
    data = build(root, **options)
    assert not parted(data, groups)
    assert f"validation has {len(data.datasets['val']) // 4} groups" in data.summary()
    assert parted(build(root, groups=False, **options), groups)


def test_the_patient_goes_before_the_lesion_and_the_scanner(root):
    groups = write_groups(root, "{n}.png")
    rows = (
        f"{name},{'ab'[id % 2]},{n // 2},{id},{n % 5},{30 + id % 7}"
        for n, (name, id) in enumerate(groups.items())
    )
    table(root / "labels.csv", "file,label,lesion_id,Patient ID,scanner_id,Patient Age", *rows)
    data = build(root)
    assert not parted(data, groups) and "the column Patient ID" in data.summary()


def test_a_pattern_names_an_id_that_is_not_found(root):
    groups = write_groups(root, "{label}/{n}x{id}.png")
    assert parted(build(root), groups)
    assert not parted(build(root, group_pattern=r"x(\d+)"), groups)
    with pytest.raises(UserError, match="matches no path"):
        build(root, group_pattern="nowhere")


@pytest.mark.parametrize(
    "name", ["{0}/{1}/{1}_{2}.png", "{0}/{1}/IMG_{2}.png", "{0}/{1}/{2}_cam.png"]
)
def test_classes_splits_and_counters_are_no_ids(root, name):
    write(
        root, *(name.format(s, c, n) for s in ("train", "val") for c in "abcde" for n in range(5))
    )
    assert not any(image.group for image in build(root).selection.images)


def test_a_given_split_that_shares_groups_is_kept_and_pointed_out(root, said):
    write(
        root,
        *(
            f"{s}/{c}/video{c}{n % 4}_{s}{n}.png"
            for s in ("train", "val")
            for c in "01"
            for n in range(8)
        ),
    )
    data = build(root)
    assert len(data.datasets["val"]) == 16 and not data.selection.history.groups
    assert "16 of 16 val images share a group with train" in said.text


def test_intervals_count_groups(onward, root):
    write_groups(root, PATHS["a word"])
    small = ("model=small_cnn", "data.image_size=8", "trainer.max_epochs=1")
    output = onward("train", f"data.root={root}", *small, "run_dir=run").output
    summary = json.loads((onward.cwd / "run/summary.json").read_text())
    expected = wilson(summary["metrics"]["val/acc"], summary["counts"]["val"] // 4)
    assert intervals_of(summary, {})["val/acc"] == expected and str(expected) in output
    assert str(expected) in onward("eval", "ckpt_path=run").output
