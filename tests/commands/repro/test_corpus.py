"""Every open defect has a script that shows it, and that exits 0 with its cure."""

import importlib.metadata
from pathlib import Path
from typing import get_args

import pytest

from harness.commands.repro.search import reproduce
from harness.commands.repro.witness import WEIGHTS, Stop
from harness.commands.repro.wrapping import WIDTH
from harness.runner.verdicts import applicable
from harness.scenario.cases import load_cases
from harness.scenario.expectation import Package

pytestmark = pytest.mark.nightly

CORPUS = Path(__file__).parents[3] / "scenarios/regressions"
INSTALLED = {package: importlib.metadata.version(package) for package in get_args(Package)}
OPEN = [
    case
    for case in load_cases([CORPUS / "open", CORPUS / "torch"])
    if not case.scenario.fixes and applicable(case.scenario, INSTALLED)
]
MOST_LINES = 220
# A script cannot read these, and looks at what they leave behind.
SEEN_IN = {
    "gradient": ("exp_avg", *WEIGHTS),
    "gradient_scale": ("exp_avg", "momentum_buffer"),
    "momentum_buffer": WEIGHTS,
    "fp32": WEIGHTS,
    "total.attributes": WEIGHTS,
}


@pytest.mark.parametrize("case", OPEN, ids=lambda case: case.name)
def test_the_script_shows_the_defect_that_the_scenario_pins(session, case):
    defect = applicable(case.scenario, INSTALLED)[0]
    found = reproduce(case, session)
    assert found.title == defect.reason
    if isinstance(found.witness, Stop):
        assert defect.error and (not defect.inside or found.witness.function in defect.inside)
        assert found.witness.is_hang == ("no end after" in defect.error) and found.witness.function in found.verdict[1]
    elif defect.state:
        assert found.witness.state in (defect.state, *SEEN_IN.get(defect.state, ()))
    else:
        assert defect.check
    if defect.unless:
        assert defect.unless in found.cure
    elif case.scenario.setup and case.scenario.setup.replace(":", ".") in found.files["repro.py"]:  # the cause
        assert found.without_setup or case.scenario.name == "partial-load-step"  # that one raises without it
    lines = found.files["repro.py"].splitlines()
    assert len(lines) <= MOST_LINES and max(map(len, lines)) <= WIDTH
