"""Fixes to DeepSpeed, Accelerate and Transformers, for real training scripts.

    import harness.fixes
    harness.fixes.apply()

Call it on every rank, before `deepspeed.initialize`, `Accelerator.prepare` or `TrainingArguments`.
"""

from harness.fixes.patching import FixStatus
from harness.fixes.registry import apply, revert, status

__all__ = ["FixStatus", "apply", "revert", "status"]
