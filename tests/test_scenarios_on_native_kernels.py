"""On a GPU `kernels: auto` means DeepSpeed's own kernels. Every scenario must hold with those on a CPU too."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.report import text
from harness.scenario.cases import load_cases

CASES = [case for case in load_cases([Path(__file__).parent.parent / "scenarios"]) if case.scenario.kernels == "auto"]


def differs_on_native_kernels(scenario):
    return any(group.is_muon or group.type in ("Adam", "AdamW") for group in scenario.optimizer)


@pytest.mark.nightly
@pytest.mark.parametrize(
    "case", [c for c in CASES if differs_on_native_kernels(c.scenario)], ids=lambda case: case.name
)
def test_it_holds(session, case):
    native = replace(case, scenario=case.scenario.model_copy(update={"kernels": "native"}))
    session.prepare([native])
    result = session.run(native)
    assert result.verdict in ("passed", "xfailed"), "\n".join(text.failure_lines(result))
