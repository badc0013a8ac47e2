"""Proves that a distributed training run keeps its optimizer state.

The public surface is what this module, `harness.fixes` and `harness.strategies` name in `__all__`.
Importing it does not import torch.
"""

from harness.api import assert_same_state, convert, diff, open_checkpoint, run, snapshot, verify
from harness.errors import CheckpointError, HarnessError, InputError, RoundtripError, ScenarioError, StateMismatch

__all__ = [
    "CheckpointError",
    "HarnessError",
    "InputError",
    "RoundtripError",
    "ScenarioError",
    "StateMismatch",
    "assert_same_state",
    "convert",
    "diff",
    "open_checkpoint",
    "run",
    "snapshot",
    "verify",
]
