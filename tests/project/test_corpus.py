"""The regression corpus is complete. pytest runs its scenarios as items."""

import importlib.metadata
import re
from pathlib import Path
from typing import get_args

import pytest
from packaging.specifiers import SpecifierSet

from harness.fixes.registry import active_fixes, records
from harness.runner.verdicts import applicable
from harness.scenario.cases import find_files, load_file
from harness.scenario.expectation import Package

ROOT = Path(__file__).parents[2]
CORPUS = {path.stem: load_file(path) for path in find_files([ROOT / "scenarios/regressions"])}
INSTALLED = {package: importlib.metadata.version(package) for package in get_args(Package)}
NEEDED = [fix.name for fix in records() if INSTALLED["deepspeed"] in SpecifierSet(fix.needed)]


# No scenario has a data order. tests/fixes/test_accelerate_order.py shows that fix off and on.
@pytest.mark.parametrize("fix", [fix for fix in NEEDED if fix != "accelerate-data-order"])
def test_each_fix_is_shown_off_and_on_in_the_test_command(fix):
    def sides(cases):
        scenarios = [case.scenario for case in cases]
        # The test command needs no compiler, so a fix to a compiled kernel is shown in the nightly.
        scenarios = [s for s in scenarios if "nightly" not in s.marks or s.kernels == "native"]
        fails = any(found.unless == fix for scenario in scenarios for found in applicable(scenario, INSTALLED))
        return fails and any(fix in active_fixes(s) and not applicable(s, INSTALLED) for s in scenarios)

    assert any(map(sides, CORPUS.values())), f"scenarios/regressions/open has no pair of cases with 'unless: {fix}'"


def test_each_file_pins_a_defect_of_its_own():
    reasons = []
    for name, cases in CORPUS.items():
        expectations = cases[0].scenario.expect
        assert expectations and all(found.versions and found.reason for found in expectations), name
        assert any(case.scenario.fixes == [] for case in cases), name
        reasons += {found.reason for found in expectations}
    assert len(set(reasons)) == len(reasons) == len(CORPUS) >= 25


def test_no_expected_error_is_met_by_any_exception_of_a_class_or_by_any_timeout():
    says_nothing_more = re.compile(r"([\w ]+: )?(\w+Error|no end after.*)")
    for name, cases in CORPUS.items():
        for found in cases[0].scenario.expect:
            assert found.inside or not says_nothing_more.fullmatch(found.error or ""), name


@pytest.mark.nightly
@pytest.mark.parametrize("name", CORPUS)
def test_no_case_passes_with_a_note_that_undoes_its_point(session, name):
    cases = [case for case in CORPUS[name] if not applicable(case.scenario, INSTALLED)]
    session.prepare(cases)
    # The skipped step is what these two are about.
    due = ["every step of phase 0 overflowed and was skipped"] if name in ("zero0-hysteresis", "muon-overflow") else []
    for result in map(session.run, cases):
        left_out = [
            item
            for item in result.not_compared
            if not re.search("only a part of the save|scenario's `|round_robin", item)
        ]
        assert (result.verdict, result.warnings, left_out) == ("passed", due, [])
