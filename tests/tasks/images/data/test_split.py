import shutil
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.engine.errors import UserError
from onward.task import Context
from onward.tasks.images.data.listing import ImageRecord
from onward.tasks.images.data.split import Splitter, usual_val_fraction
from tests.tasks.images.data.building import build, names, photo, write, write_classes


def val_of(images, splitter):
    return [image for image in splitter.split(images, {}) if image.split == "val"]


def test_the_split_is_seeded_and_stratified():
    images = [ImageRecord(str(n), label) for n, label in enumerate("a" * 100 + "b" * 20 + "ccd")]
    val = val_of(images, Splitter(0, 0.25))
    assert Counter(image.label for image in val) == {"a": 25, "b": 5, "c": 1}
    assert val == val_of(images, Splitter(0, 0.25)) != val_of(images, Splitter(1, 0.25))


def test_large_data_sets_give_a_smaller_share():
    assert [usual_val_fraction(count) for count in (100, 50_000, 10**7)] == [0.2, 0.1, 0.01]


def test_folds_are_stratified_and_cover_everything_once(root):
    write_classes(root, ["train", "val"], cat=6, dog=3)
    folds = [names(build(root, folds=3, fold=fold), "val") for fold in range(3)]
    assert len({name for fold in folds for name in fold}) == 18
    for fold in folds:
        assert Counter(name.split("/")[1] for name in fold) == {"cat": 4, "dog": 2}
    with pytest.raises(UserError, match=r"data\.fold=3 does not exist"):
        build(root, folds=3, fold=3)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, *"pqrst"])), max_size=30),
    st.integers(0, 9),
    st.sampled_from([None, 2, 3]),
)
def test_groups_stay_whole_and_every_class_is_trained(rows, seed, folds):
    images = [ImageRecord(str(n), label, None, group) for n, (label, group) in enumerate(rows)]
    split = Splitter(seed, 0.3, folds).split(images, {})
    grouped = {(image.group, image.split) for image in split if image.group}
    assert len(grouped) == len(dict(grouped))
    assert {p.label for p in split if p.split == "train"} == {label for label, _ in rows}


@pytest.fixture
def run(root, tmp_path):
    """A run's data, and the contexts of its resume and its evaluation."""
    folder = tmp_path / "run"
    folder.mkdir()
    data = build(write_classes(root, cat=10, dog=10), Context(folder=folder))
    resume = Context(folder=folder, origin=folder, checkpoint_metadata=data.description())
    return (
        data,
        resume,
        Context(training=False, origin=folder, checkpoint_metadata=data.description()),
    )


def test_moved_and_touched_data_is_the_same_data(run, root, tmp_path):
    data, resume, _ = run
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    assert build(moved, resume).description() == data.description()


def test_changed_data_is_named_and_refused(run, root):
    _, resume, _ = run
    write(root, "cat/new.png")
    (root / "cat/1.png").unlink()
    photo("other").save(root / "cat/2.png")
    (root / "cat/3.png").rename(root / "dog/x.png")
    with pytest.raises(UserError, match="allow_data_change=true") as caught:
        build(root, resume)
    assert " ".join(caught.value.cause.split()).endswith(
        "1 added: cat/new.png 1 removed: cat/1.png 1 altered: cat/2.png "
        "1 relabelled: dog/x.png (was cat)"
    )


def test_allowed_change_keeps_old_images_in_their_splits(run, root, said):
    data, resume, _ = run
    write(root, *(f"cat/0{n}.png" for n in range(5)))
    changed = build(root, resume, allow_data_change=True)
    assert set(names(data, "val")) < set(names(changed, "val"))
    assert set(names(data, "train")) < set(names(changed, "train"))
    assert "no longer the same bit for bit" in said.text
    again = Context(origin=resume.origin, checkpoint_metadata=changed.description())
    assert names(build(root, again), "val") == names(changed, "val")


def test_a_checkpoint_alone_notices_a_change(run, root):
    data, _, _ = run
    alone = Context(checkpoint_metadata=data.description())
    assert names(build(root, alone), "val") == names(data, "val")
    photo("other").save(root / "cat/2.png")
    with pytest.raises(UserError, match="other contents"):
        build(root, alone)


def test_another_split_is_a_change(run, root):
    with pytest.raises(UserError, match="in another split"):
        build(root, run[1], val_fraction=0.5)


def test_other_classes_are_always_refused(run, root):
    write_classes(root, eel=3)
    with pytest.raises(UserError, match=r"(?s)new: eel.*model\.weights.*run_dir"):
        build(root, run[1], allow_data_change=True)


def test_eval_scores_the_runs_own_validation_images(run, root):
    data, _, evaluation = run
    alone = Context(training=False, checkpoint_metadata=data.description())
    assert names(build(root, evaluation), "val") == names(build(root, alone), "val")
    (root / names(data, "train")[0]).unlink()
    assert names(build(root, evaluation), "val") == names(data, "val")


def test_eval_scores_all_of_another_folder_by_class_name(run, tmp_path):
    data, _, evaluation = run
    other = write(tmp_path / "other", "dog/a.png", "dog/b.png", "dog/c.png")
    scored = build(other, evaluation)
    assert (scored.datasets["val"].labels, scored.class_counts) == ([1, 1, 1], data.class_counts)
    with pytest.raises(UserError, match=r"(?s)does not know.*'eel'"):
        build(write(other, "eel/a.png"), evaluation)


def test_a_manifest_cut_anywhere_is_not_taken_for_changed_data(run, root, said):
    data, resume, evaluation = run
    path = resume.origin / "split.jsonl"
    whole = path.read_bytes()
    line_ends = [place + 1 for place, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for length in [0, 5, 300, *line_ends[::4]]:
        for context in (evaluation, resume):
            path.write_bytes(whole[:length])
            assert build(root, context).description() == data.description()
        assert path.read_bytes() == whole
    assert "split is made again" in said.text
    assert "data has changed" not in said.text


def test_a_cut_manifest_does_not_blame_the_wrong_images(run, root):
    path = run[1].origin / "split.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    photo("other").save(root / "cat/2.png")
    with pytest.raises(UserError, match="cannot tell how"):
        build(root, run[1])
