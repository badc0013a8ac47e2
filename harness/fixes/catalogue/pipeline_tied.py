"""pipeline-tied: at ZeRO-1 with `grad_accum_dtype: fp32`, a tied layer's gradients are summed over its stages.

ZeRO then moves each gradient from `grad` to `grad_accum`. The pipeline looks only in `grad`, finds nothing to sum, and
lets each stage step its copy with its own gradient. In bf16 without offload another optimizer runs, which is right.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import PIPELINE_ENGINE, Fix, Wrapper, overridden
from harness.fixes.relevance import sets


def _run_schedule(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    """The step that sums cannot be wrapped itself, since upstream keeps the function in a table."""
    optimizer, tied = engine.optimizer, engine.module.get_tied_weights_and_groups
    if not (getattr(optimizer, "use_grad_accum_attribute", False) and tied()):
        return upstream(engine, *arguments, **keywords)
    unknown = coverage.unknown_parallelism(engine) or coverage.unknown_wrapper(optimizer)
    if not coverage.covers("pipeline-tied", unknown, "tied layers drift apart"):
        return upstream(engine, *arguments, **keywords)

    def with_gradients() -> list[tuple[Any, Any]]:
        return [(_holder(weight, optimizer.gradient_accumulation_dtype), stages) for weight, stages in tied()]

    with overridden(engine.module, get_tied_weights_and_groups=with_gradients):
        return upstream(engine, *arguments, **keywords)


def _holder(weight: Any, dtype: Any) -> Any:
    """Something whose `grad` is the weight's gradient. The weight's own `grad` cannot be of another type."""
    if not hasattr(weight, "grad_accum"):  # the optimizer does not step it
        return weight
    if weight.grad_accum is None:  # a stage that did not use it must still join the sum, or the others hang
        weight.grad_accum = weight.new_zeros(weight.shape, dtype=dtype)
    return SimpleNamespace(grad=weight.grad_accum, grad_accum=weight.grad_accum)


FIX = Fix(
    name="pipeline-tied",
    wrong="At ZeRO-1 with `grad_accum_dtype: fp32`, in fp16 or with offload, a pipeline's tied layers drift apart.",
    remove_when="PipelineEngine sums the tied gradients that ZeRO keeps in `grad_accum`.",
    can_matter=lambda scenario: (
        sets(scenario, "data_types.grad_accum_dtype")
        and any(phase.pp > 1 and phase.zero == 1 for phase in scenario.phases)
    ),
    wraps=lambda: {f"{PIPELINE_ENGINE}._exec_schedule": _run_schedule},
    uses=("deepspeed.runtime.pipe.module:PipelineModule.get_tied_weights_and_groups",),
)
