"""getter-links: `safe_get_full_optimizer_state` works right after a load at ZeRO-1/2, and not only after a step."""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import BF16, ENGINE, ZERO12, Fix, Wrapper

_NAME = "getter-links"
_LINK = "_lazy_init_hp_params_optimizer_state"


def _load(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    result, optimizer = upstream(engine, *arguments, **keywords), engine.optimizer
    # A link is made once, so one that is made before there is a state would stay empty.
    has_state = hasattr(optimizer, _LINK) and any(optimizer.optimizer.state.values())
    if has_state and coverage.covers(_NAME, coverage.unknown_wrapper(optimizer)):
        optimizer._hp_optimizer_states_linked = False
        getattr(optimizer, _LINK)()
    return result


FIX = Fix(
    name=_NAME,
    wrong="After a load at ZeRO-1/2, safe_get_full_optimizer_state raises a TypeError until the next step.",
    remove_when="the fixes support no release before 0.20.3.",
    can_matter=lambda scenario: scenario.getters and any(phase.zero in (1, 2) for phase in scenario.phases[1:]),
    wraps=lambda: {f"{ENGINE}.load_checkpoint": _load},
    uses=(f"{ZERO12}.{_LINK}", f"{BF16}.{_LINK}"),
    needed="<0.20.3",
)
