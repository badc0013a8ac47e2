"""What DeepSpeed's own loader, from 0.20.4 on, cannot take from a conversion."""

from __future__ import annotations

from harness.formats.contents import Checkpoint
from harness.state.names import OWN_STATES

NEEDS_THE_FIXES = "load it with the fixes"
_ADAMS = {"exp_avg", "exp_avg_sq"}


def beyond_stock_loader(checkpoint: Checkpoint) -> list[str]:
    """Notes for warnings. That loader takes a group without Adam's moments for one that has never stepped."""
    risks = []
    kinds = (set(states) - {*OWN_STATES, "step"} for states in checkpoint.state_names().values())
    if others := sorted({state for states in kinds if states != _ADAMS for state in states}):
        named = ", ".join(map(repr, others))
        risks.append(f"knows only Adam. It may refuse the states {named}, or at ZeRO-3 drop them without an error")
    if checkpoint.pp:
        risks.append("loses a pipeline's buffers and frozen weights, and may mix up its stages' schedules")
    return [f"DeepSpeed's own loader {risk}; {NEEDS_THE_FIXES}" for risk in risks]
