"""Reports to show, made from the real one in fixtures/reports."""

from dataclasses import asdict, replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.results import Check, Crash, Difference, Report, Result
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


def crashed(name, message, place="", cure=(), **fields):
    crash = Crash("exception", "code under test", message, "loading", 1, 0, "Traceback\n  the frames", place=place)
    return laid_out(Result(name, "failed", crash=crash, cure=list(cure), **fields), Layout(2, 2), Layout(2, 3))


def differing(name, *states, cure=(), check="restore", layout=None):
    differences = [Difference(f"layers.{at}.weight", state, total=15, actual=1) for at, state in enumerate(states)]
    result = Result(name, "failed", checks=[Check(check, 1, False, 30, True, differences)], cure=list(cure))
    return laid_out(result, Layout(2, 2), layout or Layout(2, 3))


def of_several_causes():
    """Seven failures. Four meet one KeyError, and one of those needs a second fix for a second cause."""
    missing = [
        crashed(f"optimizer[type={name}]", f"KeyError: '{key}'", "extract, convert.py:151", ["universal"])
        for name, key in [("sgd", "exp_avg"), ("lion", "exp_avg_sq"), ("rmsprop", "exp_avg")]
    ]
    clips = [differing(f"clip-{state}", state, cure=["muon-clip"], check="reference") for state in ("sum", "exp_avg")]
    both = differing("both", "exp_avg", cure=["muon-clip", "universal"], check="reference")
    both.crash, both.cured_symptoms = missing[0].crash, {"muon-clip": both.symptoms, "universal": missing[0].symptoms}
    return Report(results=[differing("unknown", "frozen"), *clips, both, *missing])


def every_engine():
    """A move from each engine, with experts and with a pipeline."""
    starts = [Layout(0, 2, engine="ddp"), Layout(0, 4, engine="fsdp2", replicas=2), Layout(0, 2, 2, engine="fsdp2")]
    starts += [Layout(3, 4, ep=4), Layout(2, 4, accumulate=2, ep=2), Layout(1, 2, pp=3), Layout(0, 2, sp=2)]
    results = [
        laid_out(Result(f"{name}[start={number}]", verdict), start, end)
        for name, verdict, end in [("to-fsdp2", "passed", starts[1]), ("to-experts", "xfailed", starts[4])]
        for number, start in enumerate(starts)
    ]
    return Report({"deepspeed": "0.20.3", "torch": "2.13.0", "device": "cpu"}, results)


def of_a_script():
    result = differing("train.py", "exp_avg")
    result.axes, result.layouts, result.file = [], ["DDP DP2", "DDP DP3"], "train.py"
    result.command, result.reason = ["torchrun", "train.py"], "the optimizer's state was not loaded"
    return Report({"torch": "2.13.0", "device": "cpu"}, [result])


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
