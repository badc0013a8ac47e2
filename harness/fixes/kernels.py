"""What belongs to the kernel that steps, and not to the run: some of a group's keys, and the form of a count.

A run may be saved by one kernel of an optimizer and resumed by another, as when it turns offload on.
"""

from __future__ import annotations

from typing import Any

import torch

from harness.fixes.patching import warn
from harness.state.names import KERNEL_CHOICES

_SWITCHES = (*KERNEL_CHOICES, "differentiable")
# Options that only some of Adam's kernels have, and what the others do.
_FIXED_ELSEWHERE = {"amsgrad": False, "maximize": False, "bias_correction": True}
_KEYS_OF_SOME_KERNELS = (*_FIXED_ELSEWHERE, "decoupled_weight_decay")


def stepper(optimizer: Any) -> Any:
    """What steps the groups that are not Muon's."""
    return getattr(optimizer, "aux_optimizer", None) or optimizer


def _descends_from(optimizer: Any, package: str) -> bool:
    classes = (found for found in type(stepper(optimizer)).__mro__ if found is not torch.optim.Optimizer)
    return any(found.__module__.startswith(f"{package}.") for found in classes)


def resumed_options(fix: str, optimizer: Any, live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The saved options to put over a live group's. They add no key that only another kernel reads."""
    options = {key: value for key, value in saved.items() if key not in _SWITCHES}
    for key, value in options.items():
        if isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
            options[key] = value.to(live[key].device)  # a capturable kernel's rate
    for key in _KEYS_OF_SOME_KERNELS:
        if key in options and key not in live:
            value = options.pop(key)
            if value != _FIXED_ELSEWHERE.get(key, value):
                warn(fix, f"the run was saved with {key}={value}, which {type(stepper(optimizer)).__name__} lacks")
    if "step" in options and _descends_from(optimizer, "deepspeed.ops.adam"):
        # FusedAdam counts in each state, and starts a parameter that has none from the group's count.
        options["step"] = 0
    return options


def resumed_scalar(optimizer: Any, group: dict[str, Any], key: str, value: Any, device: torch.device) -> Any:
    """DeepSpeed's kernels count in ints, and torch's in tensors. `group` has the live kernel's switches."""
    if key == "step" and _descends_from(optimizer, "torch.optim"):
        is_double = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        # Not in the default dtype: a script may have made that bf16, in which a count stops at 256.
        value = torch.tensor(float(value), dtype=torch.float64 if is_double else torch.float32)
    elif key == "step" and _descends_from(optimizer, "deepspeed"):
        value = int(value)
    if not isinstance(value, torch.Tensor):
        return value
    # This is where torch's own loader puts them. Each is a copy, since a step adds in place.
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return value.to("cpu", copy=True)
    return value.to(device, copy=True)


def is_users(optimizer: Any) -> bool:
    """Whether it may keep a state in a type of its own choosing."""
    return type(stepper(optimizer)).__module__.partition(".")[0] not in ("torch", "deepspeed", "apex")


def counts_in_states(optimizer: Any) -> bool:
    """Whether this is an Adam that needs a count in each state. Apex's keeps one in each group instead."""
    return isinstance(stepper(optimizer), torch.optim.Adam) or _descends_from(optimizer, "deepspeed.ops.adam")
