"""pipeline-clip: in fp32 without ZeRO, the norm that clips a pipeline covers every stage.

Upstream counts a parameter only on model-parallel rank 0, unless it is marked as a TP shard. In a pipeline that rank
is the first stage. While it clips, no rank is rank 0, and the mark is on exactly the parameters that are to count.
"""

from __future__ import annotations

import contextlib
from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, Fix, Wrapper, overridden


def _clip(upstream: Wrapper, engine: Any) -> Any:
    if not coverage.has_stages(engine):
        return upstream(engine)
    if not coverage.covers("pipeline-clip", coverage.unknown_parallelism(engine), "the first stage's norm clips all"):
        return upstream(engine)
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(engine.mpu, get_model_parallel_rank=lambda: 1))
        for parameter in engine.module.parameters():
            counts = not getattr(parameter, "ds_pipe_replicated", False)  # a tied layer counts on its first stage
            stack.enter_context(overridden(parameter, model_parallel=counts, tensor_model_parallel=False))
        return upstream(engine)


FIX = Fix(
    name="pipeline-clip",
    wrong="In fp32 at ZeRO-0, a pipeline is clipped by the gradient norm of its first stage alone.",
    remove_when="DeepSpeed's clip_grad_norm_ asks for the tensor-parallel rank, and skips the copies of tied layers.",
    can_matter=lambda scenario: (
        scenario.precision == "fp32" and any(phase.pp > 1 and phase.zero == 0 for phase in scenario.phases)
    ),
    wraps=lambda: {f"{ENGINE}.clip_fp32_gradients": _clip},
)
