"""zero0-tp-norm: in half precision without ZeRO, the norm that clips covers every TP shard.

Upstream asks each gradient whether it is a TP shard. Only its parameter knows, so the gradients are told.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import UNFUSED, Fix, Wrapper
from harness.fixes.relevance import has_tp_at_stage


def _step(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    shards = [p for group in self.fp16_groups for p in group if getattr(p, "tensor_model_parallel", False)]
    engine = self.overflow_checker.deepspeed
    if shards and engine is not None and engine.mp_world_size > 1:
        unknown = coverage.unknown_wrapper(self) or coverage.unknown_parallelism(engine)
        if coverage.covers("zero0-tp-norm", unknown):
            for parameter in shards:
                if parameter.grad is not None:
                    parameter.grad.tensor_model_parallel = True
    return upstream(self, *arguments, **keywords)


FIX = Fix(
    name="zero0-tp-norm",
    wrong="In bf16 or fp16 at ZeRO-0, the gradient norm leaves out the shards of every TP rank but the first.",
    remove_when="the fixes support no release before 0.20.4.",
    can_matter=lambda scenario: scenario.precision != "fp32" and has_tp_at_stage(scenario, 0),
    wraps=lambda: {f"{UNFUSED}.step": _step},
    needed="<0.20.4",
)
