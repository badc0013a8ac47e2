"""Lays out a result's history by step: the error against its bound, the gradient norm, each group's learning rate."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from harness.report import axes
from harness.report.axes import Axis, short
from harness.results import Result, Step

LEFT, RIGHT, TOP, BOTTOM = 48, 252, 16, 112
_MOST_GROUPS = 6
_MOST_STEP_LABELS = 6
_MOST_DOTS = 30  # past this, only lone points get one
_SAME = 1e-3  # a relative gap too small to be seen in a chart, or in three digits

Values = list[float | None]


@dataclass
class Line:
    role: str  # "engine" or "reference"
    path: str
    dots: str


@dataclass
class Chart:
    title: str
    caption: str
    y_ticks: list[tuple[int, str]]
    x_ticks: list[tuple[int, int]]
    resumes: list[int]
    lines: list[Line] = field(default_factory=list)
    bound: int | None = None
    alarms: str = ""  # dots on the steps that failed
    not_finite: list[tuple[int, str]] = field(default_factory=list)


def charts(result: Result) -> tuple[list[Chart], int]:
    """And how many groups were left out. Those furthest from the reference are kept."""
    steps = result.steps
    if not steps:
        return [], 0
    norms = [_number(step.gradient_norm) for step in steps], [_number(step.reference_gradient_norm) for step in steps]
    rates = {
        group: (_column([step.lr for step in steps], group), _column([step.reference_lr for step in steps], group))
        for group in range(max(max(len(step.lr), len(step.reference_lr)) for step in steps))
    }
    kept = sorted(sorted(rates, key=lambda group: -max(_gaps(*rates[group]).values(), default=0))[:_MOST_GROUPS])
    drawn = [_errors(result), _pair("Gradient norm", steps, *norms)]
    drawn += [_pair(f"Learning rate, group {group}", steps, *rates[group]) for group in kept]
    return drawn, len(rates) - len(kept)


def _errors(result: Result) -> Chart:
    steps, errors = result.steps, [step.error_to_bound for step in result.steps]
    axis = axes.logarithmic([0.1, 10, *(max(error, 1e-4) for error in errors if error)])
    worst = max(steps, key=lambda step: math.inf if math.isnan(step.error_to_bound) else step.error_to_bound)
    caption = f"At worst {short(worst.error_to_bound)} times the bound, at step {worst.step}."
    if not math.isfinite(worst.error_to_bound):
        caption = f"Past any bound at step {worst.step}."
    chart = _chart("Error against its bound", caption, steps, axis, {"engine": list(errors)})
    chart.bound = _y(axis, 1)
    references = [check for check in result.failed_checks if check.name == "reference"]
    failed = {(check.phase, number) for check in references for number in check.failed_steps}
    points = (
        (_x(steps, position), _y(axis, step.error_to_bound))
        for position, step in enumerate(steps)
        if (step.phase, step.step) in failed
    )
    chart.alarms = "".join(dict.fromkeys(f"M{x} {y}h0" for x, y in points))
    return chart


def _pair(title: str, steps: list[Step], actual: Values, expected: Values) -> Chart:
    gaps = _gaps(actual, expected)
    at = max(gaps, key=gaps.__getitem__, default=None)
    if at is None:
        caption = "The engine reported none."
    elif gaps[at] == 0:
        caption = "Equal to the reference."
    elif gaps[at] < _SAME:
        caption = f"Off the reference by at most {short(gaps[at], 2)} of its value."
    else:
        got, wanted = (short(values[at] or 0.0, 4) for values in (actual, expected))
        caption = f"{got} at step {steps[at].step}, where the reference has {wanted}."
    axis = axes.fitting([value for value in actual + expected if value is not None])
    return _chart(title, caption, steps, axis, {"reference": expected, "engine": actual})


def _chart(title: str, caption: str, steps: list[Step], axis: Axis, series: dict[str, Values]) -> Chart:
    labelled = list(enumerate(steps))[:: math.ceil(len(steps) / _MOST_STEP_LABELS)]
    labels = [short(tick) for tick in axis.ticks]
    if any(value is not None and value < axis.ticks[0] for values in series.values() for value in values):
        labels[0] = f"≤{labels[0]}"  # a logarithmic axis has no place for zero
    chart = Chart(
        f"{title} (log)" if axis.is_log else title,
        caption,
        [(_y(axis, tick), label) for tick, label in zip(axis.ticks, labels, strict=True)],
        [(_x(steps, position), step.step) for position, step in labelled],
        [_x(steps, at + 0.5) for at, (old, new) in enumerate(itertools.pairwise(steps)) if old.phase != new.phase],
    )
    for role, values in series.items():
        path = dots = ""
        pairs = [(_x(steps, position), value) for position, value in enumerate(values)]
        for is_known, run in itertools.groupby(pairs, lambda pair: pair[1] is not None):
            known = [(x, value) for x, value in run if value is not None]
            points = list(dict.fromkeys(f"{x} {_y(axis, value)}" for x, value in known))
            if is_known:
                path += f"M{' '.join(points)}"
            if len(steps) <= _MOST_DOTS or len(points) == 1:
                dots += "".join(f"M{point}h0" for point in points)
            for x, value in known:
                if not math.isfinite(value) and all(abs(x - other) > 24 for other, _ in chart.not_finite):
                    chart.not_finite.append((x, str(value)))
        chart.lines.append(Line(role, path, dots))
    return chart


def _gaps(actual: Values, expected: Values) -> dict[int, float]:
    """By position, relative to the larger value, where both are known."""
    gaps = {}
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got is not None and wanted is not None:
            gap = 0.0 if got == wanted else abs(got - wanted) / (max(abs(got), abs(wanted)) or 1)
            gaps[position] = math.inf if math.isnan(gap) else gap
    return gaps


def _x(steps: list[Step], position: float) -> int:
    """Not by the step's number, which a phase that resumes from an older save takes again."""
    return round(LEFT + (RIGHT - LEFT) * (position + 0.5) / len(steps))


def _y(axis: Axis, value: float) -> int:
    return round(BOTTOM - (BOTTOM - TOP) * axis.share(value))


def _column(rows: list[list[float]], index: int) -> Values:
    return [_number(row[index]) if index < len(row) else None for row in rows]


def _number(value: Any) -> float | None:
    # A broken load can leave anything at all as a group's learning rate.
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
