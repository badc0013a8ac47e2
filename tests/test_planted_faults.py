"""Each fault of fixtures/faults, in a real engine, is caught by the right check. Without it the scenario passes."""

import pytest

from fixtures.faults import FAULTS
from fixtures.faults.fault import run
from fixtures.faults.hosts import HOSTS
from harness.results import Check, Difference, Result


def case(subject, name, precision, is_quick):
    return pytest.param(subject, precision, id=f"{name}-{precision}", marks=() if is_quick else pytest.mark.nightly)


def controls():
    for name, host in HOSTS.items():
        guests = [fault for fault in FAULTS if fault.host == host]
        for precision in sorted({precision for fault in guests for precision in fault.precisions}):
            yield case(host, name, precision, any(precision in fault.quick for fault in guests))


@pytest.mark.parametrize(
    ("fault", "precision"),
    [case(f, f.name, precision, precision in f.quick) for f in FAULTS for precision in f.precisions],
)
def test_the_right_check_catches_it(session, fault, precision):
    miss = fault.miss(run(session, fault.scenario(precision)))
    assert miss is None, miss


@pytest.mark.parametrize(("host", "precision"), list(controls()))
def test_without_a_fault_it_passes(session, host, precision):
    result = run(session, host | {"precision": precision})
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
