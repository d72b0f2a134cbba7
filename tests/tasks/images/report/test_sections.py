from onward.tasks.images.report import predictions
from tests.engine.report.pages import Page
from tests.tasks.images.report.pages import AWKWARD_NAMES, answers_of, image_report

ANSWERS = answers_of(
    label=[0, 0, 0, 1, 1, 2],
    predicted=[0, 0, 1, 1, 1, 0],
    confidence=[1.0, 0.92, 0.55, 0.55, 0.96, 0.92],
)


def test_class_scores_put_the_weakest_first():
    rows = [(s.index, s.precision, s.recall, s.f1) for s in predictions.class_scores(ANSWERS, 4)]
    assert rows == [
        (2, None, 0, 0),
        (0, 2 / 3, 2 / 3, 2 / 3),
        (1, 2 / 3, 1, 0.8),
        (3, None, None, None),
    ]


def test_the_surest_mistake_comes_first():
    assert predictions.confident_mistakes(ANSWERS, 5) == [5, 2]


def test_the_matrix_of_many_classes_shows_those_that_are_mixed_up():
    answers = answers_of([150, 150, 7, 3], [20, 20, 8, 3], [1.0] * 4)
    assert predictions.most_confused(predictions.confusions(answers), 200, 2) == [20, 150]


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    page = Page(image_report(tmp_path, 5))
    assert all(name in page.text for name in AWKWARD_NAMES)
    assert all(image["src"].startswith("data:image/") for image in page.find("img"))
    assert not page.find("script") + page.find("link")


def test_200_classes_have_a_row_each_a_map_and_a_small_matrix(tmp_path):
    path = image_report(tmp_path, 200)
    page = Page(path)
    assert all(f"class {number} 12 " in page.text for number in range(5, 200))
    assert len(page.find("img", "map")) == 1
    assert 0 < len(page.find("td", "right")) <= 20
    assert path.stat().st_size < 300_000
