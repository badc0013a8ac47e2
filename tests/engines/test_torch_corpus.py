"""Each of torch's traps comes from the script's habit, and not from the scenario or the harness."""

from dataclasses import replace
from pathlib import Path

import pytest
from verdict_asserts import assert_passes

from harness.scenario.cases import find_files, load_file

FILES = find_files([Path(__file__).parents[2] / "scenarios/regressions/torch"])
HABITS = [case for file in FILES for case in load_file(file) if case.scenario.setup]


@pytest.mark.nightly
@pytest.mark.parametrize("case", HABITS, ids=lambda case: case.name)
def test_it_passes_without_the_habit(session, case):
    without = replace(case, scenario=case.scenario.model_copy(update={"setup": None, "expect": []}))
    session.prepare([without])
    assert_passes(session.run(without))
