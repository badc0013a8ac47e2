"""Each fault of fixtures/faults, in a real engine, is caught by the right check. Without it the scenario passes."""

import itertools

import pytest

from fixtures.faults import CONTROLS, FAULTS
from fixtures.faults.fault import run
from harness.results import Check, Difference, Result


def case(subject, name, precision, kernels, is_quick):
    # The test command needs no compiler, so DeepSpeed's own kernels are left to the nightly.
    marks = () if is_quick and kernels == "portable" else pytest.mark.nightly
    return pytest.param(subject, precision, kernels, id=f"{name}-{precision}-{kernels}", marks=marks)


def plantings():
    for fault in FAULTS:
        for precision, kernels in itertools.product(fault.precisions, fault.kernels):
            yield case(fault, fault.name, precision, kernels, precision in fault.quick)


def controls():
    for name, host in CONTROLS.items():
        guests = [fault for fault in FAULTS if fault.host == host]
        used = {pair for fault in guests for pair in itertools.product(fault.precisions, fault.kernels)}
        for precision, kernels in sorted(used):
            yield case(host, name, precision, kernels, any(precision in fault.quick for fault in guests))


@pytest.mark.parametrize(("fault", "precision", "kernels"), list(plantings()))
def test_the_right_check_catches_it(session, fault, precision, kernels):
    miss = fault.miss(run(session, fault.scenario(precision, kernels)))
    assert miss is None, miss


@pytest.mark.parametrize(("host", "precision", "kernels"), list(controls()))
def test_without_a_fault_it_passes(session, host, precision, kernels):
    result = run(session, host | {"precision": precision, "kernels": kernels})
    assert result.verdict == "passed", result.crash or result.failed_checks or result.reason


def test_only_the_right_finding_counts_as_a_catch():
    fault = next(fault for fault in FAULTS if fault.name == "saver.one_ulp")
    right, other = Difference(**fault.finding), Difference(**fault.finding | {"ranks": [0]})

    def miss(*checks):
        made = [Check(name, 0, False, 1, True, differences) for name, differences in checks]
        return fault.miss(Result("case", "failed" if checks else "passed", checks=made))

    assert miss(("convert", [right]), ("restore", [right])) is None
    assert "no check caught it" in miss()
    assert "reference failed first" in miss(("reference", [other]), ("convert", [right]))
    assert "did not report" in miss(("convert", [other]))
    assert "reported more than" in miss(("convert", [right, other]))
