"""zero0-master-weights: a load without the optimizer's state reaches the master weights of half precision at ZeRO-0.

Upstream loads the model alone, and the first step then overwrites it from the master weights that it was built with.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, FUSED, UNFUSED, Fix, Wrapper

_NAME = "zero0-master-weights"


def _load(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    path, client_state = upstream(engine, *arguments, **keywords)
    has_masters = not engine.zero_optimization() and hasattr(engine.optimizer, "refresh_fp32_params")
    is_stale = path is not None and has_masters and not keywords.get("load_optimizer_states", True)
    if is_stale and _differ(engine.optimizer) and coverage.covers(_NAME, coverage.unknown_engine(engine)):
        engine.optimizer.refresh_fp32_params()
    return path, client_state


def _differ(wrapper: Any) -> bool:
    """Another loader may have set the master weights, to all their digits."""
    import torch

    if hasattr(wrapper, "fp32_groups_flat"):
        pairs = list(zip(wrapper.fp32_groups_flat, wrapper.fp16_groups_flat, strict=True))
    elif hasattr(wrapper, "fp32_groups"):
        groups = zip(wrapper.fp32_groups, wrapper.fp16_groups, strict=True)
        pairs = [pair for masters, weights in groups for pair in zip(masters, weights, strict=True)]
    else:
        return True
    return not all(torch.equal(master.to(weight.dtype), weight) for master, weight in pairs)


FIX = Fix(
    name=_NAME,
    wrong="In half precision at ZeRO-0, load_optimizer_states=False leaves the master weights as they were built, so "
    "the first step undoes the load.",
    remove_when="DeepSpeed refreshes them whenever it does not load them.",
    can_matter=lambda scenario: (
        scenario.precision != "fp32" and any(own.zero == 0 and not own.load.takes_optimizer for own in scenario.phases)
    ),
    wraps=lambda: {f"{ENGINE}._load_checkpoint": _load},
    uses=(f"{FUSED}.refresh_fp32_params", f"{UNFUSED}.refresh_fp32_params"),
)
