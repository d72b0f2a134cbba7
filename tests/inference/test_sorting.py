from types import SimpleNamespace

from PIL import Image

from onward.inference.answers import Labels, Prediction
from onward.inference.image_outputs import with_copies, with_overlays


def test_every_label_is_one_folder_inside_and_nothing_is_replaced(tmp_path):
    answers = [Prediction(label, 1, []) for label in ("..", "a/b", "a%2Fb", "_none", "cat", "cat")]
    answers += [Labels("x;y", 1, [], ["x", "y"]), Labels("", 1, [], [])]
    answers += [Prediction("cat", 1, [], known=False), ValueError("unreadable")]
    outcomes, out = [], tmp_path / "out"
    for number, answer in enumerate(answers):
        (tmp_path / str(number)).mkdir()
        (file := tmp_path / f"{number}/p.jpg").write_text(str(number))
        outcomes.append((str(file), answer))
    (out / "cat").mkdir(parents=True)
    (out / "cat/p.jpg").write_text("mine")
    for _ in range(2):
        assert list(with_copies(outcomes, out)) == outcomes
        assert {
            f"{path.parent.name}/{path.name}": path.read_text() for path in out.glob("*/*")
        } == {
            "%2E./p.jpg": "0",
            "a%2Fb/p.jpg": "1",
            "a%252Fb/p.jpg": "2",
            "%5Fnone/p.jpg": "3",
            "cat/p.jpg": "mine",
            "cat/p_2.jpg": "4",
            "cat/p_3.jpg": "5",
            "x/p.jpg": "6",
            "y/p.jpg": "6",
            "_none/p.jpg": "7",
            "_unknown/p.jpg": "8",
        }


def test_long_names_and_labels_are_shortened_and_stay_apart(tmp_path):
    source, name, outcomes = tmp_path / "in", "é" * 125 + "a.jpg", []
    for number, label in enumerate(["/" * 99, "/" * 99, "/" * 100]):
        (source / str(number)).mkdir(parents=True)
        (file := source / str(number) / name).write_text(str(number))
        outcomes.append((str(file), Prediction(label, 1, [])))
    model = SimpleNamespace(overlay=lambda _: Image.new("RGB", (1, 1)))
    for _ in range(2):
        copied = with_copies(outcomes, tmp_path / "sorted")
        assert list(with_overlays(copied, model, source, tmp_path / "heat")) == outcomes
        copies = {path.read_text(): path for path in tmp_path.glob("sorted/*/*")}
        assert len(list(tmp_path.glob("sorted/*/*"))) == 3
        assert copies["0"].name == copies["2"].name == name
        assert copies["1"].name.endswith("éa_2.jpg")
        assert copies["0"].parent == copies["1"].parent != copies["2"].parent
        assert len(list(tmp_path.glob("heat/*/*éa.jpg.png"))) == 3


def test_what_a_kill_left_goes_from_folders_that_get_no_new_file(tmp_path):
    for outputs in (with_copies([], tmp_path), with_overlays([], None, tmp_path, tmp_path)):
        (left := tmp_path / f"a/b/.onward-{'0' * 16}.partial").mkdir(parents=True)
        assert not list(outputs) and not left.exists()
