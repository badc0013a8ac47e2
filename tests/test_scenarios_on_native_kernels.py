"""On a GPU `kernels: auto` means DeepSpeed's own kernels. Every scenario must hold with those on a CPU too."""

import importlib.metadata
from dataclasses import replace
from pathlib import Path

import pytest

from harness.report import text
from harness.runner.verdicts import applicable
from harness.scenario.cases import load_cases

INSTALLED = importlib.metadata.version("deepspeed")


def is_due(scenario):
    """An `expect` may be for the portable kernels alone. What is to pass must pass on either."""
    has_native_form = any(group.is_muon or group.type in ("Adam", "AdamW") for group in scenario.optimizer)
    is_pinned = scenario.kernels == "portable" and applicable(scenario, INSTALLED)
    return has_native_form and not is_pinned


CASES = [case for case in load_cases([Path(__file__).parent.parent / "scenarios"]) if is_due(case.scenario)]


@pytest.mark.nightly
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_holds(session, case):
    native = replace(case, scenario=case.scenario.model_copy(update={"kernels": "native"}))
    session.prepare([native])
    result = session.run(native)
    assert result.verdict in ("passed", "xfailed"), "\n".join(text.failure_lines(result))
