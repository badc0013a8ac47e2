"""wrapped-tensors: a model file loads although it holds tensor subclasses, such as torchao's 8-bit states at ZeRO-0."""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import Fix, Wrapper
from harness.fixes.relevance import has_own_optimizer, has_stage

_FILE_READER = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine:TorchCheckpointEngine"


def _load(upstream: Wrapper, self: Any, path: str, map_location: Any = None) -> Any:
    """DeepSpeed's own function leaves each tensor on the CPU, and torch accepts that in words."""
    try:
        return upstream(self, path, map_location=map_location)
    except RuntimeError as error:
        is_deepspeeds = getattr(map_location, "__module__", "").startswith("deepspeed.")
        if not (is_deepspeeds and "Callable map_location not supported" in str(error)):
            raise
    return upstream(self, path, map_location="cpu")


FIX = Fix(
    name="wrapped-tensors",
    wrong="At ZeRO-0, a checkpoint does not load if the optimizer's state is a tensor subclass, as torchao's is.",
    remove_when="the fixes support no release before 0.20.4.",
    can_matter=lambda scenario: has_stage(scenario, 0) and has_own_optimizer(scenario),
    wraps=lambda: {f"{_FILE_READER}.load": _load},
    needed="<0.20.4",
)
