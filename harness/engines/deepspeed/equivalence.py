"""Compares two states that other engines or kernels may hold. docs/reference/state.md lists what may differ."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.deepspeed_names import is_setting
from harness.results import Comparison
from harness.state.compare import compare_snapshots
from harness.state.groups import numbered_like
from harness.state.names import KERNEL_CHOICES, Key, is_group
from harness.state.snapshot import Snapshot

# Only some of Adam's kernels have these options, and the others behave as with these values. FusedAdam starts a
# parameter that has no state from its group's `step`.
_NEUTRAL_OPTIONS = {"amsgrad": False, "bias_correction": True, "differentiable": False, "maximize": False, "step": 0}
# DeepSpeed's kernels keep this outside the groups, so only a step can show whether they agree with torch's.
_KEPT_ELSEWHERE = "decoupled_weight_decay"


def compare_states(expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
    """Bit-exact, but for what says nothing of the run."""
    if expected.numbers_vary or actual.numbers_vary:
        expected = numbered_like(expected, expected)
        actual = numbered_like(actual, expected)
    first = replace(expected, values=comparable(expected.values, actual.values))
    return compare_snapshots(first, replace(actual, values=comparable(actual.values, expected.values)), initial)


def comparable(values: dict[Key, Any], other: dict[Key, Any]) -> dict[Key, Any]:
    """`values` without those that may differ from `other`."""
    return {key: value for key, value in values.items() if not _may_differ(key, value, key in other)}


def _may_differ(key: Key, value: Any, other_has_it: bool) -> bool:
    owner, name = key
    if not is_group(owner):
        return is_setting(key) and not other_has_it  # each class of engine has a few settings of its own
    if name in KERNEL_CHOICES:
        return True
    is_neutral = name in _NEUTRAL_OPTIONS and value == _NEUTRAL_OPTIONS[name]
    return not other_has_it and (is_neutral or name == _KEPT_ELSEWHERE)
