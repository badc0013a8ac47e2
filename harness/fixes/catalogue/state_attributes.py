"""state-attributes: ZeRO saves an optimizer's tensors as they are, with the attributes that it has given them.

Upstream detaches every tensor of a shard, so that the master weights do not require a gradient there. A detached tensor
is a new object, which has none of the old one's attributes.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import Fix, Wrapper
from harness.fixes.relevance import has_own_optimizer


def _detach_only_weights(upstream: Wrapper, item: Any) -> Any:
    if type(item) is dict:
        return {key: _detach_only_weights(upstream, value) for key, value in item.items()}
    if type(item) is list:
        return [_detach_only_weights(upstream, value) for value in item]
    return upstream(item) if getattr(item, "requires_grad", False) else item


FIX = Fix(
    name="state-attributes",
    wrong="ZeRO saves the tensors of an optimizer's state without the attributes that the optimizer has set on them.",
    remove_when="DeepSpeedEngine._save_zero_checkpoint detaches only the master weights.",
    can_matter=lambda scenario: has_own_optimizer(scenario) and any(phase.zero for phase in scenario.phases),
    wraps=lambda: {"deepspeed.runtime.engine:detach_tensors": _detach_only_weights},
    needed=">=0.20.4",
)
