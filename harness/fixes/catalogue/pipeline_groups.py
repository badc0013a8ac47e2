"""pipeline-groups: at ZeRO-1, a pipeline whose stages have different numbers of optimizer groups does not hang.

DeepSpeed drops a group that is empty on a stage, and then sums the gradient norm over the stages once for each group
that is left. Where the numbers differ, each stage now takes its own norm, and these are summed once.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, ZERO12, Fix, Wrapper, overridden

_IS_UNEVEN = "_roundtrip_stages_differ_in_groups"


def _compare_stages(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> None:
    import torch.distributed as dist

    upstream(engine, *arguments, **keywords)
    if not (coverage.has_stages(engine) and hasattr(engine.optimizer, "scaled_global_norm")):
        return
    stages = engine.mpu.get_model_parallel_group()
    counts: list[Any] = [None] * dist.get_world_size(stages)
    dist.all_gather_object(counts, len(engine.optimizer.param_groups), group=stages)
    if len(set(counts)) > 1:
        unknown = coverage.unknown_parallelism(engine) or coverage.unknown_wrapper(engine.optimizer)
        vars(engine.optimizer)[_IS_UNEVEN] = coverage.covers("pipeline-groups", unknown, "the first step may hang")


def _norm(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    if not vars(self).get(_IS_UNEVEN):
        return upstream(self, *arguments, **keywords)
    import torch.distributed as dist
    from deepspeed import get_accelerator

    with overridden(self, _model_parallel_all_reduce=lambda *_, **__: None):
        own = upstream(self, *arguments, **keywords)
    square = own.square().to(get_accelerator().current_device_name())
    dist.all_reduce(square, group=self.model_parallel_group)
    return square.sqrt().to(own.device)


FIX = Fix(
    name="pipeline-groups",
    wrong="At ZeRO-1, a pipeline hangs at its first step if some stage has no parameter of some optimizer group.",
    remove_when="ZeRO sums the norm over the stages once, and not once for each group.",
    can_matter=lambda scenario: (
        len(scenario.optimizer) > 1 and any(phase.pp > 1 and phase.zero == 1 for phase in scenario.phases)
    ),
    wraps=lambda: {f"{ENGINE}._configure_optimizer": _compare_stages, f"{ZERO12}.scaled_global_norm": _norm},
    uses=(f"{ZERO12}._model_parallel_all_reduce", "deepspeed.runtime.utils:combine_grad_norm_groups"),
)
