"""loss-scale-growth: gradients are unscaled by the scale that they were computed with.

Upstream updates the scale first. Here the update waits until the step is over.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import FUSED, UNFUSED, ZERO3, ZERO12, Fix, Wrapper, overridden


def _step(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    overflows: list[bool] = []
    with overridden(self, _update_scale=overflows.append):
        result = upstream(self, *arguments, **keywords)
    for overflowed in overflows:
        self._update_scale(overflowed)
    return result


FIX = Fix(
    name="loss-scale-growth",
    wrong="At the step where fp16's loss scale doubles, the gradients are divided by the new scale, and so halved.",
    remove_when="DeepSpeed's optimizers unscale before they update the scale.",
    wraps={f"{optimizer}.step": _step for optimizer in (ZERO12, ZERO3, UNFUSED, FUSED)},
    uses=tuple(f"{optimizer}._update_scale" for optimizer in (ZERO12, ZERO3, UNFUSED, FUSED)),
)
