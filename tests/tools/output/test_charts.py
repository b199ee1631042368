"""Chart layout, and the base template that every report extends."""

from pathlib import Path

import pytest

from seedline.tools.output import html
from seedline.tools.output.charts import Chart, ChartLine, ChartPoint, build_column_chart, compute_axis_ticks


@pytest.mark.parametrize(("max_value", "expected_limit"), [(0, 1), (0.031, 0.04), (7, 8), (2100, 3000)])
def test_axis_ends_at_a_round_value_that_includes_the_maximum(max_value, expected_limit):
    limit, ticks = compute_axis_ticks(max_value)
    assert (limit, ticks[0], ticks[-1]) == pytest.approx((expected_limit, 0, expected_limit))


def test_column_heights_are_percentages_of_the_axis():
    chart = build_column_chart([[(2, "primary")], [], [(8, "danger")]], [(1.5, "middle")], "ms")
    assert [(bar.height, bar.tooltip) for bar in chart.bars] == [(25, "2 ms"), (100, "8 ms")]
    assert chart.x_ticks[0].position == pytest.approx(50)


def test_line_is_drawn_with_y_axis_up_and_escaped_tooltips():
    chart = Chart(lines=[ChartLine([ChartPoint(0, 0), ChartPoint(100, 75, "<b>")], has_markers=True)])
    svg = html.load_template("chart.html").module.draw_chart(chart, "title")
    assert 'y1="100.0000%" x2="100.0000%" y2="25.0000%"' in svg
    assert "&lt;b&gt;" in svg


def test_every_report_template_extends_the_base_template():
    paths = Path(html.__file__).with_name("templates").glob("*.html")
    standalone = {path.name for path in paths if '{% extends "base.html" %}' not in path.read_text()}
    assert standalone == {"base.html", "chart.html"}
