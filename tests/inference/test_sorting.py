from onward.inference.answers import Labels, Prediction
from onward.inference.image_outputs import with_copies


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
