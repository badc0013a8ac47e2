"""On a GPU `kernels: auto` means DeepSpeed's own kernels. Every scenario must hold with those on a CPU too."""

from dataclasses import replace
from pathlib import Path

import pytest

from harness.optimizers.families.muon import MUON
from harness.report import text
from harness.scenario.cases import load_cases
from harness.scenario.raw_config import merged

TORCHS_ADAM = {"optimizer": {"params": {"torch_adam": True}}}
LAST_BITS = 1e-6  # of an fp32 value near 1


def is_due(scenario):
    """Stock DeepSpeed has other defects with other kernels. With the fixes, a scenario must hold on either."""
    has_native_form = any(group.type == MUON or group.type in ("Adam", "AdamW") for group in scenario.optimizer)
    is_pinned = scenario.kernels == "portable" and not scenario.fixes
    return has_native_form and not is_pinned


CASES = [case for case in load_cases([Path(__file__).parents[2] / "scenarios"]) if is_due(case.scenario)]


def has_drifted(scenario, result):
    """Whether it met the defect of scenarios/nightly/*-drift.yaml, which on a few steps depends on the CPU.

    The compiled CPU Adam rounds an element by its place, which differs between tied stages and uneven TP shards.
    """
    model, phases = scenario.model, scenario.phases
    has_tied_stages = getattr(model, "tied", False) and any(phase.pp > 1 for phase in phases)
    has_uneven_shards = any((getattr(model, "kv_heads", None) or 0) % phase.tp for phase in phases)
    if result.verdict != "failed" or not result.failed_checks or not (has_tied_stages or has_uneven_shards):
        return False
    first = result.failed_checks[0].differences
    return all(found.kind == "copies" and abs(found.actual - found.expected) < LAST_BITS for found in first)


def with_torchs_adam(scenario):
    """The manual's remedy. Muon's kernel stays native."""
    phases = [
        phase.model_copy(update={"deepspeed": merged(phase.deepspeed, TORCHS_ADAM)}) if phase.is_deepspeeds else phase
        for phase in scenario.phases
    ]
    return scenario.model_copy(update={"phases": phases})


@pytest.mark.nightly
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_holds(session, case):
    native = replace(case, scenario=case.scenario.model_copy(update={"kernels": "native"}))
    session.prepare([native])
    result = session.run(native)
    if has_drifted(native.scenario, result):
        result = session.run(replace(case, scenario=with_torchs_adam(native.scenario)))
    assert result.verdict in ("passed", "xfailed"), "\n".join(text.failure_lines(result))
