"""Finds, by running the case again, which of the fixes that were off would make it pass, and what each one cures."""

from __future__ import annotations

from collections.abc import Callable

from harness.fixes.by_engine import applied_fixes
from harness.fixes.registry import record
from harness.results import Result
from harness.scenario.schema import Scenario
from harness.scenario.vocabulary import FIXES


def relevant_fixes(scenario: Scenario) -> list[str]:
    """The fixes that can decide whether this scenario passes."""
    wanted = applied_fixes(scenario.model_copy(update={"fixes": list(FIXES)}))
    return [name for name in wanted if record(name).can_matter(scenario)]


def find_cure(scenario: Scenario, passes_with: Callable[[list[str]], bool]) -> list[str]:
    """A set of further fixes with which it passes, and without any one of which it does not. Empty if there is none."""
    cure = [name for name in relevant_fixes(scenario) if name not in scenario.fixes]
    if not cure or not passes_with(scenario.fixes + cure):
        return []
    for name in list(cure):
        rest = [other for other in cure if other != name]
        if rest and passes_with(scenario.fixes + rest):
            cure = rest
    return cure


def runs_without_each(cure: list[str], failures: list[Result]) -> dict[str, Result]:
    """For each fix, a failed run that had all the others, and so shows what this one cures.

    `failures` begins with the run that had none of them, and goes on with those that `find_cure` asked for.
    """
    runs = {}
    for fix in cure:
        others = set(cure) - {fix}
        runs[fix] = next(run for run in failures if fix not in run.fixes and others <= set(run.fixes))
    return runs


def symptom(result: Result) -> str:
    """The first thing that goes wrong, in one line."""
    for check in result.failed_checks[:1]:
        example = "".join(f": {difference}" for difference in check.differences[:1])
        return f"{check.name} fails in phase {check.phase}{example}"
    return f"it stops in {result.crash}".partition("\n")[0] if result.crash else result.reason
