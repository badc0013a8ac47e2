"""zero0-expert-norm: in half precision without ZeRO, the norm that clips covers the experts.

Upstream's unfused optimizer sets the experts' gradients aside, and never adds them. They are added as its fused
optimizer adds them, just before the clip.
"""

from __future__ import annotations

import math
from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import UNFUSED, Fix, Wrapper
from harness.fixes.relevance import has_stage
from harness.scenario.parallelism import has_experts


def _clip(upstream: Wrapper, self: Any, total_norm: Any, *arguments: Any, **keywords: Any) -> Any:
    if self.overflow_checker.has_moe_params and self.overflow_checker.deepspeed is not None:
        unknown = coverage.unknown_wrapper(self) or coverage.unknown_parallelism(self.overflow_checker.deepspeed)
        if coverage.covers("zero0-expert-norm", unknown, "the norm that clips leaves out the experts"):
            total_norm = self._global_grad_norm = _with_experts(self, total_norm)
    return upstream(self, total_norm, *arguments, **keywords)


def _with_experts(optimizer: Any, dense_norm: Any) -> float:
    from deepspeed.moe.utils import is_moe_param
    from deepspeed.runtime.utils import get_norm_with_moe_layers

    gradients: dict[str, list[Any]] = {}
    for expert in (parameter for group in optimizer.fp16_groups for parameter in group if is_moe_param(parameter)):
        # A rank whose experts got no token still takes part in the sum.
        gradient = expert.new_zeros(1) if expert.grad is None else expert.grad
        gradients.setdefault(expert.group_name, []).append(gradient)
    norm = get_norm_with_moe_layers(dense_norm, mpu=None, expert_tensors=gradients)
    return math.inf if norm < 0 else norm  # -1 is upstream's word for a norm that is not finite


FIX = Fix(
    name="zero0-expert-norm",
    wrong="In bf16 or fp16 at ZeRO-0, the gradient norm leaves out the experts, unless the optimizer is FusedAdam.",
    remove_when="FP16_UnfusedOptimizer adds the experts' gradients to its norm.",
    can_matter=lambda scenario: scenario.precision != "fp32" and has_experts(scenario) and has_stage(scenario, 0),
    wraps=lambda: {f"{UNFUSED}.unscale_and_clip_grads": _clip},
    uses=("deepspeed.runtime.utils:get_norm_with_moe_layers",),
)
