"""Reports to show, made from the real one in fixtures/reports."""

from dataclasses import asdict, replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.results import Check, Difference, Report, Result
from harness.scenario.cases import load_file
from harness.scenario.layout import Layout

FIXTURES = Path(__file__).parents[2] / "fixtures" / "reports"
MARKUP = (
    "\"'></title></pre></style></script></code></details></svg><img id=planted src=x onerror=\"document.title='ran'\">"
)
HOSTILE = f"{MARKUP} {{{{ 7*7 }}}} [bold]&amp; ``` [a](b) \x00\x1b]0;title\x07\u202e\ud800\n# passed  forged"


def as_first_released():
    return TypeAdapter(Report).validate_json((FIXTURES / "version-1.json").read_text())


def real():
    """A failure with differences and a crash, then a pass with a note."""
    report = as_first_released()
    for result in report.results:
        (case,) = load_file(FIXTURES / f"{result.name}.yaml")
        laid_out(result, *(phase.layout for phase in case.scenario.phases))
    return report


def laid_out(result, *layouts):
    result.layouts, result.axes = [str(layout) for layout in layouts], [asdict(layout) for layout in layouts]
    return result


def exact_checks_only():
    """A failure and a pass with no steps. Nothing is known of the difference but the state that has it."""
    left_out = ["the check continue", "the check reference"]
    convert = Check("convert", 0, True, 30, True)
    differs = Check("restore", 1, False, 30, True, [Difference("layers.0.weight", "exp_avg", total=15)])
    results = [
        Result("differs", "failed", checks=[convert, differs], not_compared=left_out),
        Result("holds", "passed", checks=[convert, Check("restore", 1, True, 30, True)], not_compared=left_out),
    ]
    return Report(results=[laid_out(result, Layout(2, 2), Layout(3, 3)) for result in results])


def of_verdicts(*verdicts, interrupted=False):
    report = real()
    failed, passed = report.results
    results = [
        replace(failed if verdict in ("failed", "error") else passed, name=f"case-{number}", verdict=verdict)
        for number, verdict in enumerate(verdicts)
    ]
    return Report(report.environment if verdicts else {}, results, interrupted)


def nightly():
    """1,000 results of 40 scenarios, 400 of them failures."""
    report = of_verdicts(*["passed"] * 600, *["failed"] * 400)
    for number, result in enumerate(report.results):
        result.name = f"scenario-{number // 25}[case={number}]"
        laid_out(result, Layout(number % 4, 2), Layout(number % 3, 3))
    return report


def hostile():
    """Every field that a user or the code under test can fill holds markup and control characters."""
    report = of_verdicts("failed", "passed", "skipped", "xfailed", "error")
    report.environment = {"deepspeed": HOSTILE, "device": HOSTILE, HOSTILE: HOSTILE}
    for result in report.results:
        result.name = result.description = result.file = result.log = result.kept = result.replay = HOSTILE
        result.reason = "" if result.verdict == "passed" else HOSTILE
        result.warnings = result.cure = result.fixes = [HOSTILE]
        result.cured = {HOSTILE: HOSTILE, "universal": HOSTILE}
        result.layouts = [HOSTILE, HOSTILE]
        result.exercised = {HOSTILE: HOSTILE, "engines": [{"optimizer": HOSTILE}]}
        if crash := result.crash:
            crash.message = crash.place = crash.stage = crash.detail = crash.log = HOSTILE
        for check in result.checks:
            for found in check.differences:
                found.param = found.state = found.diagnosis = found.actual = HOSTILE
    return report


# The verdicts, whether it was interrupted, and the heading.
NOT_SUCCESSES = [
    ((), False, "Nothing ran"),
    (("skipped",), False, "Nothing ran"),
    ((), True, "Interrupted after 0 cases"),
    (("passed", "passed"), True, "Interrupted after 2 cases"),
    (("passed", "failed"), True, "Interrupted after 2 cases, of which 1 failed"),
    (("passed", "error"), False, "The harness could not finish 1 of 2 cases"),
    (("passed", "failed"), False, "1 of 2 cases failed"),
]
