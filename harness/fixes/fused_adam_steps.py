"""fused-adam-steps: without ZeRO, each parameter's saved step count is the one that FusedAdam uses for it.

FusedAdam advances only the count of a group's last parameter, and steps the whole group by that. The others stay 0,
which is wrong for any other optimizer or layout that loads them.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import Fix, Wrapper


def _step(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    loss = upstream(self, *arguments, **keywords)
    for group in self.param_groups:
        states = [self.state[weight] for weight in group["params"] if weight.grad is not None]
        for state in states[:-1]:
            state["step"] = states[-1]["step"]
    return loss


FIX = Fix(
    name="fused-adam-steps",
    wrong="At ZeRO-0, FusedAdam counts steps for the last parameter of each group only, and saves 0 for the others.",
    remove_when="FusedAdam advances every parameter's count.",
    wraps={"deepspeed.ops.adam.fused_adam:FusedAdam.step": _step},
)
