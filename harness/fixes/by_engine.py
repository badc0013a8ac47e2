"""Which of a scenario's fixes a run applies. DeepSpeed's are nothing to torch's engines."""

from __future__ import annotations

from harness.fixes.registry import active_fixes, record
from harness.scenario.schema import Scenario


def applied_fixes(scenario: Scenario, phase: int | None = None) -> list[str]:
    """In that phase, or in any."""
    phases = scenario.phases if phase is None else [scenario.phases[phase]]
    has_deepspeed = any(own.is_deepspeeds for own in phases)
    return [name for name in active_fixes(scenario) if has_deepspeed or record(name).package != "deepspeed"]
