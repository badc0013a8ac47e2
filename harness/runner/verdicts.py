"""Turns checks and crashes into a verdict, given the defects that the scenario expects."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.checks import KINDS
from harness.checks.evidence import ACROSS_ENGINES
from harness.fixes.registry import active_fixes
from harness.results import Check, Crash, Result
from harness.scenario.schema import Expectation, Scenario

_FRAME = re.compile(r'^ *File ".*", line \d+,? in (\S+)$', re.MULTILINE)  # of a traceback, or of a hung rank's stack


def applicable(scenario: Scenario, versions: Mapping[str, str]) -> list[Expectation]:
    """`versions` are those of the installed packages."""

    def has_defect(expectation: Expectation) -> bool:
        version = versions.get(expectation.package)
        return version is not None and Version(version).base_version in SpecifierSet(expectation.versions or "")

    return [
        expectation
        for expectation in scenario.expect
        if has_defect(expectation) and expectation.unless not in active_fixes(scenario)
    ]


def left_out(scenario: Scenario) -> list[str]:
    names = [name for name, kind in KINDS.items() if name not in scenario.checks and kind.phases(scenario)]
    return [f"{', '.join(names)}: left out by the scenario's `checks`"] if names else []


def without_repeats(not_compared: list[str]) -> list[str]:
    """Each move between engines sets aside much the same, so there is one item for each reason."""
    items: dict[str, None] = {}
    names: dict[str, set[str]] = {}
    for item in not_compared:
        listed, separator, reason = item.partition(ACROSS_ENGINES)
        if separator:
            names.setdefault(reason, set()).update(listed.split(", "))
        else:
            items[item] = None
    return [*items, *(f"{', '.join(sorted(own))}{ACROSS_ENGINES}{reason}" for reason, own in names.items())]


def decide(result: Result, expectations: list[Expectation], unchecked: str | None) -> None:
    if result.crash and result.crash.blame != "code under test":
        # A difference that was found before the harness broke still stands.
        result.verdict = "failed" if result.failed_checks and not expectations else "error"
    elif unchecked and not result.crash and not any(check.differences for check in result.checks):
        result.verdict, result.reason = "error", unchecked
    elif not expectations:
        result.verdict = "failed" if result.crash or result.failed_checks else "passed"
    elif surprise := _surprise(result, expectations):
        result.verdict, result.reason = "failed", surprise
    else:
        result.verdict = "xfailed"
        result.reason = "; ".join(expectation.reason or describe(expectation) for expectation in expectations)


def describe(expectation: Expectation) -> str:
    parts = []
    if expectation.check or expectation.state:
        parts.append(f"{' and '.join(expectation.check) or 'a check'} to fail")
    if expectation.state:
        parts[0] += f" on {expectation.state}"
    if expectation.error:
        parts.append(f"an error with {expectation.error!r}")
    if expectation.inside:
        parts[-1] += f" inside {' or '.join(expectation.inside)}"
    return f"expected {', and '.join(parts)}"


def _surprise(result: Result, expectations: list[Expectation]) -> str | None:
    named: list[Check] = []
    for expectation in expectations:
        matches = [check for check in result.failed_checks if _matches(check, expectation, result)]
        is_unmet = set(expectation.check) - {check.name for check in matches} or (expectation.state and not matches)
        if is_unmet or (expectation.error and not _is_the_crash(result.crash, expectation)):
            outcome = "it failed in another way" if result.crash or result.failed_checks else "it passed"
            return f"{describe(expectation)}, but {outcome}"
        named += matches
    if result.crash and not any(expectation.error for expectation in expectations):
        return "it failed as expected, and crashed as well"
    for check in result.failed_checks:
        if not any(check is cause or _follows(check, cause) for cause in named):
            return f"it failed as expected, and {check.name} of phase {check.phase} failed as well"
    return None


def _is_the_crash(crash: Crash | None, expectation: Expectation) -> bool:
    if crash is None or str(expectation.error) not in str(replace(crash, place="")):
        return False
    return not expectation.inside or not set(expectation.inside).isdisjoint(_FRAME.findall(crash.detail))


def _matches(check: Check, expectation: Expectation, result: Result) -> bool:
    has_state = any(difference.state == expectation.state for difference in check.differences)
    if check.name in expectation.check and KINDS[check.name].echoes_unless_exact and not check.exact:
        # Two runs that start apart are reported as that, and not by each state that a step then spreads it to.
        has_state = has_state or any(
            cause.exact and cause.phase == check.phase and _follows(check, cause) for cause in result.failed_checks
        )
    # A check that compared nothing has not passed, and has not shown the defect either.
    if not check.differences or (expectation.state and not has_state):
        return False
    return check.name in expectation.check if expectation.check else has_state


def _follows(check: Check, cause: Check) -> bool:
    kind, causes_kind = KINDS[check.name], KINDS[cause.name]
    if cause.name in kind.echoes_unless_exact:
        return not check.exact and check.phase >= cause.phase
    return check.name in causes_kind.spoils and (check.phase, kind.position) >= (cause.phase, causes_kind.position)
