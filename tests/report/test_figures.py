"""The arithmetic behind the page's grid, maps and charts."""

import math
import re
from dataclasses import replace

import report_samples as samples
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.report import charts, grid, html, maps
from harness.results import Check, Difference, ElementMap, Report, Result, Step
from harness.scenario.layout import Layout


def result_with(*histories):
    """Each history is (lr, reference_lr)."""
    steps = [Step(0, n, 1.0, False, lr, wanted, None, 1.0, 0.5) for n, (lr, wanted) in enumerate(histories, 1)]
    return Result("case", "failed", steps=steps)


def heights(line):
    return [int(y) for y in re.findall(r"\d+ (\d+)", line.path)]


def test_steps_that_a_later_phase_takes_again_are_drawn_after_the_others():
    taken = [(0, 1), (1, 2), (1, 3), (2, 2)]
    steps = [Step(phase, number, 1.0, False, [0.1], [0.1], None, 1.0, 0.5) for phase, number in taken]
    result = Result("case", "failed", steps=steps, checks=[Check("reference", 2, False, 1, False, failed_steps=[2])])
    errors = charts.charts(result)[0][0]
    places, labels = zip(*errors.x_ticks, strict=True)
    assert labels == (1, 2, 3, 2)
    assert charts.LEFT < places[0] < places[1] < places[2] < errors.resumes[1] < places[3] < charts.RIGHT
    assert re.findall(r"M(\d+)", errors.alarms) == [str(places[3])]


def test_rows_with_failures_come_first_and_namesakes_stay_apart():
    results = [
        samples.laid_out(Result("a[x=1]", "passed", file="one.yaml"), Layout(1, 2)),
        samples.laid_out(Result("a[x=2]", "passed", file="one.yaml"), Layout(1, 2)),
        samples.laid_out(Result("a", "failed", file="two.yaml"), Layout(3, 2), Layout(2, 3)),
    ]
    columns, (first, second) = grid.arrange(results)
    assert columns == ["ZeRO-1", "ZeRO-3"]
    assert first.cells == {"ZeRO-3": {"DP2 → ZeRO-2 DP3": [results[2]]}}
    assert second.cells == {"ZeRO-1": {"DP2": results[:2]}}
    assert (first.is_ambiguous, first.is_sound, second.is_sound) == (True, False, True)


def test_a_report_that_was_stored_without_axes_keeps_every_layout_whole():
    report = samples.as_first_released()
    columns, (failure, _) = grid.arrange(report.results)
    assert columns == [""]
    assert list(failure.cells[""]) == ["ZeRO-3 DP2 → ZeRO-3 DP1"]
    old, new = (html.render(shown).partition('id="failures"')[2] for shown in (report, samples.real()))
    assert "scaled by 12.1855" in old
    assert old == new


def test_a_result_with_nothing_but_a_name_is_shown():
    assert "bare" in html.render(Report(results=[Result("bare")]))


def test_one_wrong_element_of_a_large_tensor_shows_where_it_is():
    cells = ElementMap([2, 500, 1000], [[0, 0], [0.01, 0]], [[0, 1], [0, 1]])
    picture = maps.draw(Difference("weight", "fp32", index=[1, 3, 499], map=cells))
    assert picture.shades == {1: "M0 1h1v1h-1z"}
    assert picture.worst == (picture.width * 0.25, picture.height * 0.75)
    assert picture.edges == "M1 0v2"
    assert [(label.text, label.x / picture.width) for label in picture.labels] == [("rank 0", 0.25), ("rank 1", 0.75)]
    assert picture.is_coarse


def test_a_split_tensor_is_among_those_drawn():
    whole, split = (Difference("weight", "fp32", map=ElementMap([2], [[1, 1]], [ranks])) for ranks in ([0, 0], [0, 1]))
    assert maps.in_order([whole] * 4 + [split], 3) == [whole, whole, split, whole, whole]
    assert maps.in_order([whole, split], 1) == [whole, split]


def test_a_wrong_rate_is_drawn_apart_from_the_reference_and_said_in_words():
    (errors, norm, right, wrong), _ = charts.charts(result_with(([0.02, 0.02], [0.02, 1e-5])))
    assert heights(right.lines[0]) == heights(right.lines[1])
    assert right.caption == "Equal to the reference."
    reference, engine = wrong.lines
    assert heights(engine) < heights(reference)  # y runs downwards
    assert wrong.caption == "0.02 at step 1, where the reference has 1e-5."
    assert norm.caption == "The engine reported none."
    assert heights(errors.lines[0])[0] > errors.bound


def test_of_many_groups_the_wrong_one_is_kept():
    drawn, left_out = charts.charts(result_with(([0.1] * 19 + [0.2], [0.1] * 20)))
    assert (drawn[-1].title, left_out) == ("Learning rate, group 19", 14)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=4))
@example([5e-324, 1.7e308, -1.7e308])
@example([0.0, math.nan])
def test_any_numbers_land_inside_the_chart(values):
    result = result_with(*[([value, "not a number"], [values[0], 1.0]) for value in values])
    result.steps = [replace(step, error_to_bound=abs(step.lr[0]), gradient_norm=step.lr[0]) for step in result.steps]
    for chart in charts.charts(result)[0]:
        drawn = [y for line in chart.lines for y in heights(line)]
        assert drawn
        assert all(charts.TOP <= y <= charts.BOTTOM for y in drawn)
        assert 2 <= len(chart.y_ticks) <= 7


def test_a_huge_log_is_cut_in_the_middle():
    report = samples.real()
    report.results[0].crash.detail = "the start" + "x" * 1_000_000 + "the end"
    page = html.render(report)
    assert len(page) < 100_000
    assert "the start" in page
    assert "the end" in page
