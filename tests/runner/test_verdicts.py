from dataclasses import replace

import pytest

from harness.checks.findings import Findings
from harness.results import Check, Crash, Difference, Result, Step
from harness.runner.verdicts import applicable, decide
from harness.scenario.schema import Expectation, Scenario

KEY_ERROR = Crash("exception", "code under test", "KeyError: 'exp_avg'", "converting")
OUR_CRASH = Crash("exception", "harness", "KeyError: 'exp_avg'", "capturing")
PASSED = Check("reference", 0, True, 10, False)
EMPTY = Check("restore", 1, False, 0, True)
ZERO2 = {"zero": 2, "dp": 2, "steps": 2}


def failed(name, phase, state="fp32", exact=True):
    return Check(name, phase, False, 10, exact, [Difference("weight", state)])


def decided(expect, *checks, crash=None, unchecked=None):
    result = Result("case", checks=list(checks), crash=crash)
    decide(result, [Expectation(**keys) for keys in expect], unchecked)
    return result


def scenario(**keys):
    return Scenario(**{"optimizer": {"type": "adamw"}, "phases": [ZERO2]} | keys)


@pytest.mark.parametrize(
    ("checks", "keywords", "verdict"),
    [
        ([PASSED], {}, "passed"),
        ([PASSED, failed("restore", 1)], {}, "failed"),
        ([PASSED], {"crash": KEY_ERROR}, "failed"),
        ([PASSED], {"crash": OUR_CRASH}, "error"),
        ([failed("reference", 0)], {"crash": OUR_CRASH}, "failed"),
        ([PASSED], {"unchecked": "nothing was compared"}, "error"),
        ([PASSED, EMPTY], {"unchecked": "nothing was compared"}, "error"),
    ],
)
def test_without_an_expectation(checks, keywords, verdict):
    assert decided([], *checks, **keywords).verdict == verdict


@pytest.mark.parametrize(
    ("expect", "checks", "crash"),
    [
        ([{"check": "restore"}], [PASSED, failed("restore", 1)], None),
        ([{"state": "step"}], [failed("restore", 1, "step")], None),
        ([{"check": "convert"}], [failed("convert", 0), failed("restore", 1), failed("continue", 1)], None),
        ([{"check": "reference"}], [failed("reference", 0), failed("continue", 1, exact=False)], None),
        ([{"error": "KeyError"}], [PASSED], KEY_ERROR),
        ([{"check": "reference"}, {"error": "KeyError"}], [failed("reference", 0)], KEY_ERROR),
    ],
)
def test_the_expected_failure_and_what_follows_from_it(expect, checks, crash):
    assert decided(expect, *checks, crash=crash).verdict == "xfailed"


@pytest.mark.parametrize(
    ("expect", "checks", "crash", "reason"),
    [
        ({"check": "restore"}, [PASSED], None, "expected restore to fail, but it passed"),
        ({"error": "KeyError"}, [PASSED], None, "but it passed"),
        ({"check": "restore"}, [failed("continue", 1)], None, "another way"),
        ({"check": ["restore", "continue"]}, [failed("restore", 1)], None, "another way"),
        ({"check": "restore", "state": "step"}, [failed("restore", 1)], None, "another way"),
        (
            {"check": "restore", "state": "step"},
            [failed("restore", 1), failed("continue", 1, "step")],
            None,
            "another way",
        ),
        ({"check": "restore"}, [PASSED], KEY_ERROR, "another way"),
        ({"check": "restore"}, [EMPTY, failed("continue", 1)], None, "another way"),
        ({"error": "IndexError"}, [PASSED], KEY_ERROR, "another way"),
        ({"check": "restore"}, [failed("restore", 1)], KEY_ERROR, "crashed as well"),
        ({"error": "KeyError"}, [failed("reference", 0)], KEY_ERROR, "reference of phase 0 failed as well"),
        ({"check": "restore"}, [failed("convert", 0), failed("restore", 1)], None, "convert of phase 0 failed"),
        ({"check": "convert"}, [failed("reference", 0), failed("convert", 0)], None, "reference of phase 0 failed"),
        ({"check": "reference"}, [failed("reference", 0), failed("restore", 1)], None, "restore of phase 1 failed"),
        ({"check": "reference"}, [failed("reference", 0), failed("continue", 1)], None, "continue of phase 1 failed"),
    ],
)
def test_passing_or_failing_in_another_way_fails(expect, checks, crash, reason):
    result = decided([expect], *checks, crash=crash)
    assert result.verdict == "failed"
    assert reason in result.reason


@pytest.mark.parametrize("frame", ['  File "zero.py", line 7, in merge', '  File "zero.py", line 7 in merge'])
def test_an_error_must_come_from_where_it_is_expected(frame):
    crash = replace(KEY_ERROR, detail=f"{frame}\n    load(merge_all)\n")
    assert decided([{"error": "KeyError", "inside": "merge"}], PASSED, crash=crash).verdict == "xfailed"
    for elsewhere in ("load", "merge_all", "mer"):
        result = decided([{"error": "KeyError", "inside": elsewhere}], PASSED, crash=crash)
        assert result.reason == f"expected an error with 'KeyError' inside {elsewhere}, but it failed in another way"


def test_the_harnesss_own_crash_is_never_the_expected_one():
    assert decided([{"error": "KeyError"}], PASSED, crash=OUR_CRASH).verdict == "error"


@pytest.mark.parametrize(
    ("release", "fixes", "applies"),
    [("0.19.9", "none", True), ("0.19.9+abc", "muon-clip", True), ("0.20.3", "none", False), ("0.19.9", "all", False)],
)
def test_an_expectation_holds_for_its_releases_and_without_its_fix(release, fixes, applies):
    expecting = scenario(fixes=fixes, expect={"check": "restore", "versions": "<=0.19.9", "unless": "universal"})
    assert bool(applicable(expecting, {"deepspeed": release})) == applies


def steps(count=2, norm=1.0, rates=(0.1, 0.1), skipped=False):
    return [Step(0, n + 1, 1.0, skipped, list(rates), list(rates), norm, norm, 0.0) for n in range(count)]


@pytest.mark.parametrize(
    ("history", "keys", "warning"),
    [
        (steps(norm=0.5), {"clip": 1.0}, "the clip never fired: the largest gradient norm was 0.5, and clip is 1"),
        (steps(norm=0.0), {}, "every gradient was zero"),
        (steps(rates=(0.1, 0.0)), {}, "no step of phase 0 had a learning rate above zero in every group"),
        (steps(skipped=True), {}, "every step of phase 0 overflowed"),
        (steps(), {"phases": [ZERO2 | {"tp": 2}]}, "TP split no matrix"),
    ],
)
def test_what_a_run_never_came_to_is_a_warning(history, keys, warning):
    (found,) = Findings(steps=history, split_flat={"weight"}).warnings(scenario(**keys))
    assert found.startswith(warning)


def test_every_check_and_step_that_a_run_owes_must_have_compared_something():
    round_trip = scenario(phases=[ZERO2, ZERO2])
    due = [("reference", 0), ("convert", 0), ("restore", 1), ("continue", 1), ("reference", 1)]
    checks = [Check(name, phase, True, 10, True) for name, phase in due]
    assert Findings(checks, steps(4), is_complete=True).unchecked(round_trip) is None
    assert "the steps after step 3" in Findings(checks, steps(3)).unchecked(round_trip)
    for index, (name, phase) in enumerate(due):
        others = [*checks[:index], Check(name, phase, False, 0, True), *checks[index + 1 :]]
        assert (
            Findings(others, steps(4), is_complete=True).unchecked(round_trip)
            == f"nothing was compared for {name} of phase {phase}"
        )


def test_a_real_run_counts_what_it_exercised(run_scenario):
    warmup = {"type": "WarmupLR", "warmup_num_steps": 4}
    result = run_scenario(optimizer={"type": "adamw"}, scheduler=warmup, clip=0.01, phases=[ZERO2 | {"steps": 3}])
    assert (result.verdict, result.warnings) == ("passed", [])
    counts = {"steps": 3, "steps_clipped": 3, "steps_with_learning_rate": 1, "matrices_across_partitions": 1}
    assert counts.items() <= result.exercised.items()
    assert result.exercised["engines"] == [{"engine": "DeepSpeedEngine", "optimizer": "DeepSpeedZeroOptimizer > AdamW"}]


def test_a_real_run_whose_clip_never_fires_says_so(run_scenario):
    result = run_scenario(optimizer={"type": "adamw"}, clip=1000, phases=[{"zero": 1, "dp": 1, "steps": 1}])
    assert (result.verdict, result.exercised["steps_clipped"]) == ("passed", 0)
    assert [warning.partition(":")[0] for warning in result.warnings] == ["the clip never fired"]


def test_runs_that_part_at_an_overflow_pass_and_say_where_continue_stopped(run_scenario):
    result = run_scenario(
        model={"type": "tensors", "shapes": [[1]]},
        optimizer={"type": "adamw", "lr": 0.01},
        precision="fp16",
        deepspeed={"fp16": {"hysteresis": 1, "loss_scale_window": 1}},
        phases=[{"zero": 2, "dp": 1}, {"zero": 0, "dp": 4}, {"zero": 3, "dp": 1, "steps": 2}],
    )
    assert result.verdict == "passed"
    assert any(warning.endswith("it overflowed at one layout only") for warning in result.warnings)
