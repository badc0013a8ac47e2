"""getter-groups: `safe_get_full_optimizer_state` knows every group at ZeRO-1/2, and not only the first."""

from __future__ import annotations

import itertools
from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ZERO12, Fix, Wrapper
from harness.fixes.relevance import has_stage

_NAME = "getter-groups"


def _step_group(upstream: Wrapper, optimizer: Any, group_no: int) -> Any:
    """Upstream links all groups to their states once, after the first group's step, when only that group has any."""
    gets_its_state = not optimizer.optimizer.state.get(optimizer.single_partition_of_fp32_groups[group_no])
    if group_no and gets_its_state and coverage.covers(_NAME, coverage.unknown_wrapper(optimizer)):
        optimizer._hp_optimizer_states_linked = False
    return upstream(optimizer, group_no)


def _offload_states(upstream: Wrapper, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
    """A link is a view, which would keep a state on the device and then go stale. Later releases renew their own."""
    if not hasattr(optimizer, "_relink_hp_params_optimizer_state"):
        for parameter in itertools.chain.from_iterable(optimizer.bit16_groups[1:]):
            if mapping := getattr(parameter, "_hp_mapping", None):
                mapping.optim_fragment = {}
    return upstream(optimizer, *arguments, **keywords)


FIX = Fix(
    name=_NAME,
    wrong="At ZeRO-1/2, safe_get_full_optimizer_state raises a ValueError for every group after the first.",
    remove_when="ZeRO-1/2 links a group to its state after that group's first step.",
    # The harness itself goes on without a getter that raises. Only a script's own call is stopped by it.
    can_matter=lambda scenario: bool(scenario.setup) and (has_stage(scenario, 1) or has_stage(scenario, 2)),
    wraps=lambda: {f"{ZERO12}._optimizer_step": _step_group, f"{ZERO12}.offload_states": _offload_states},
    uses=(f"{ZERO12}._lazy_init_hp_params_optimizer_state",),
)
