"""fused-adam-steps: without ZeRO, each parameter's saved step count is the one that FusedAdam uses for it.

FusedAdam advances only the count of a group's last parameter, and steps the whole group by that. The others stay 0,
which is wrong for any other optimizer or layout that loads them. FusedLion does the same.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import Fix, Wrapper
from harness.fixes.relevance import has_stage
from harness.scenario.schema import Scenario
from harness.scenario.vocabulary import ADAMS

_CLASSES = ("deepspeed.ops.adam.fused_adam:FusedAdam", "deepspeed.ops.lion.fused_lion:FusedLion")


def _step(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    loss = upstream(self, *arguments, **keywords)
    for group in self.param_groups:
        stepped = [weight for weight in group["params"] if weight.grad is not None]
        if len(stepped) > 1 and coverage.covers("fused-adam-steps", coverage.unknown_class(self, *_CLASSES)):
            for weight in stepped[:-1]:
                self.state[weight]["step"] = self.state[stepped[-1]]["step"]
    return loss


def _can_matter(scenario: Scenario) -> bool:
    has_adam = any(group.type in ADAMS for group in scenario.optimizer)
    is_fused = scenario.uses("Lion") or (has_adam and scenario.kernels != "portable")
    return is_fused and has_stage(scenario, 0)


FIX = Fix(
    name="fused-adam-steps",
    wrong="At ZeRO-0, FusedAdam and FusedLion count steps for each group's last parameter, and save 0 for the others.",
    remove_when="FusedAdam and FusedLion advance every parameter's count.",
    can_matter=_can_matter,
    wraps=lambda: {f"{fused}.step": _step for fused in _CLASSES},
)
