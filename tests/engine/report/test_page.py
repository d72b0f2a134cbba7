import pytest

from onward.engine.report.page import Axis, read_curves, thinned, write_page
from tests.engine.report.pages import Page, write_run


def test_curves_are_grouped_by_quantity(tmp_path):
    charts = read_curves(write_run(tmp_path) / "metrics.csv", 100).charts
    assert {chart.title: list(chart.lines) for chart in charts} == {
        "Loss": ["train/loss", "val/loss"],
        "Accuracy": ["val/acc"],
        "Learning rate": ["lr"],
        "Gradient norm": ["grad_norm"],
        "Loss scale": ["loss_scale"],
    }
    assert charts[1].lines["val/acc"][:2] == [(20, 0.9), (40, 0.95)]


def test_an_event_is_marked_at_its_step_on_every_chart(tmp_path):
    write_run(tmp_path, events=[{"step": 40, "kind": "resume", "text": "again"}])
    page = Page(write_page(tmp_path))
    second_validation = page.find("circle")[1]["cx"]
    assert [m["d"].split()[0] for m in page.find("path", "resume")] == [f"M{second_validation}"] * 5


def test_settings_environment_and_error_are_shown(tmp_path):
    write_run(tmp_path, status="failed", error="The loss is <nan>.")
    text = Page(write_page(tmp_path)).text
    for expected in ("failed", "The loss is <nan>.", "data.root <photos>", "seed 7", "torch 2.99"):
        assert expected in text


def test_a_half_written_row_and_broken_values_are_left_out(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,epoch,mae\n1,0,0.5\n2,0,nan\n3,0,inf\n4,0,0.")
    curves = read_curves(tmp_path / "metrics.csv", 0)
    assert curves.charts[0].lines == {"mae": [(1, 0.5)]}
    assert curves.notes == ["mae is not finite in 2 rows, first at step 2."]


def test_a_run_that_has_logged_nothing_has_a_page(tmp_path):
    assert "Nothing has been logged" in Page(write_page(tmp_path)).text


def test_damaged_settings_and_summary_leave_the_curves(tmp_path):
    write_run(tmp_path)
    for name in ("summary.json", "config.yaml"):
        (tmp_path / name).write_text("{")
    page = Page(write_page(tmp_path))
    assert len(page.find("svg")) == 5
    assert "status unknown" in page.text
    assert "does not hold a run's settings" in page.text


def test_thinning_keeps_a_spike():
    points = [(step, 99.0 if step == 54_321 else 1.0) for step in range(100_000)]
    kept = thinned(points)
    assert len(kept) <= 602
    assert {points[0], points[54_321], points[-1]} <= set(kept)


@pytest.mark.parametrize(
    "values", [[0.0], [5.0, 5.0], [-3.0, 8.0], [1e-9, 1e3], [0.1, 0.1 + 1e-17], [0.0, 1e38]]
)
def test_any_values_get_ticks_and_lie_inside_the_axis(values):
    axis = Axis.covering(values, 0, 100)
    assert 2 <= len(axis.ticks()) <= 7
    assert all(0 <= axis.place(value) <= 100 for value in [*values, *axis.ticks()])
