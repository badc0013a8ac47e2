"""adagrad-rebuild: the Adagrad that the script made stays the one that trains.

ZeRO builds a second Adagrad to get state for its partitions. A scheduler that holds the first one steers the second
only while the two share their group dicts, which a checkpoint load ends. So the new state goes to the first one.
The half-precision wrappers build no second one, and leave the first with state for weights that it no longer holds.
"""

from __future__ import annotations

from typing import Any

import torch

from harness.fixes import coverage
from harness.fixes.patching import BF16, UNFUSED, ZERO3, ZERO12, Fix, Wrapper

_ADAGRAD = "torch.optim.adagrad:Adagrad"


def _acts_on(wrapper: Any) -> bool:
    if not isinstance(wrapper.optimizer, torch.optim.Adagrad):
        return False
    unknown = coverage.unknown_wrapper(wrapper) or coverage.unknown_class(wrapper.optimizer, _ADAGRAD)
    return coverage.covers("adagrad-rebuild", unknown)


def fresh_state(adagrad: Any, group: dict[str, Any], weight: torch.Tensor) -> dict[str, Any]:
    """On torch 2.11, Adagrad makes a weight's state only as it is built."""
    return torch.optim.Adagrad([group | {"params": [weight]}], **adagrad.defaults).state[weight]


def move_state_to_masters(adagrad: Any) -> None:
    """Its state is for weights that master copies have replaced. Stepping and saving trip on that."""
    held = {master: group for group in adagrad.param_groups for master in group["params"]}
    for weight in [weight for weight in adagrad.state if weight not in held]:
        del adagrad.state[weight]
    for master, group in held.items():
        if not adagrad.state[master]:
            adagrad.state[master] = fresh_state(adagrad, group, master)


def _keep_optimizer(upstream: Wrapper, self: Any) -> None:
    original, is_covered = self.optimizer, _acts_on(self)
    upstream(self)
    if is_covered and self.optimizer is not original:
        original.state, self.optimizer = self.optimizer.state, original


def _set_up_bf16(upstream: Wrapper, self: Any) -> None:
    upstream(self)
    if _acts_on(self):
        move_state_to_masters(self.optimizer)


def _set_up_zero0(upstream: Wrapper, self: Any) -> None:
    if _acts_on(self):
        move_state_to_masters(self.optimizer)
    upstream(self)


FIX = Fix(
    name="adagrad-rebuild",
    wrong="ZeRO replaces the script's Adagrad, so after a resume its scheduler no longer changes the learning rate.",
    remove_when="ZeRO keeps the Adagrad that it was given, and the half-precision wrappers move its state.",
    wraps={
        f"{ZERO12}.initialize_optimizer_states": _keep_optimizer,
        f"{ZERO3}.initialize_optimizer_states": _keep_optimizer,
        f"{BF16}._setup_for_real_optimizer": _set_up_bf16,
        f"{UNFUSED}.initialize_optimizer_states": _set_up_zero0,
    },
)
