"""Sorts results into a grid: a row for each scenario, a column for each engine and ZeRO stage that a run starts at.

A column for each whole layout would leave a nightly's grid hundreds of columns wide and nearly empty, so the rest of
the layout labels a line inside the cell.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from harness.report.overview import VERDICTS
from harness.results import Result
from harness.scenario.layout import Layout

_MATRIX_VALUES = re.compile(r"(?<=.)\[[^\[\]=]+=.*\]$")


@dataclass
class Row:
    name: str
    file: str
    is_ambiguous: bool = False  # another file has a scenario of this name
    cells: dict[str, dict[str, list[Result]]] = field(default_factory=dict)  # column -> rest of the layout -> cases
    urgency: int = len(VERDICTS)

    @property
    def is_sound(self) -> bool:
        return self.urgency > VERDICTS.index("skipped")


def arrange(results: list[Result]) -> tuple[list[str], list[Row]]:
    """The columns, and the rows with the most pressing first."""
    rows: dict[tuple[str, str], Row] = {}
    for result in results:
        name = _MATRIX_VALUES.sub("", result.name)
        row = rows.setdefault((name, result.file), Row(name, result.file))
        column = _column(result)
        rest = " → ".join(result.layouts).removeprefix(f"{column} ")
        row.cells.setdefault(column, {}).setdefault(rest, []).append(result)
        row.urgency = min(row.urgency, VERDICTS.index(result.verdict))
    files = Counter(name for name, _ in rows)
    for row in rows.values():
        row.is_ambiguous = files[row.name] > 1
    columns = sorted({column for row in rows.values() for column in row.cells}, key=_place)
    return columns, sorted(rows.values(), key=lambda row: row.urgency)


def _column(result: Result) -> str:
    """Scripts, and results that were stored without their axes, share a column in which each layout is whole."""
    return Layout(**result.axes[0]).kind if result.axes and not result.command else ""


def _place(column: str) -> tuple[bool, bool, str]:
    """DeepSpeed's stages, and then torch's engines."""
    return not column, not column.startswith("ZeRO"), column
