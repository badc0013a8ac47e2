"""adagrad-rebuild: the Adagrad that the script made stays the one that trains.

ZeRO builds a second Adagrad to get state for its partitions. A scheduler that holds the first one steers the second
only while the two share their group dicts, which a checkpoint load ends. So the new state goes to the first one.
BF16_Optimizer builds no second one, and leaves the first with state for weights that it no longer holds.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import BF16, ZERO3, ZERO12, Fix, Wrapper


def _keep_optimizer(upstream: Wrapper, self: Any) -> None:
    original = self.optimizer
    upstream(self)
    if self.optimizer is not original:
        original.state, self.optimizer = self.optimizer.state, original


def drop_orphaned_state(optimizer: Any) -> None:
    """Adagrad allocates state as it is built, for weights that master copies then replace. Saving trips on it."""
    held = {master for group in optimizer.param_groups for master in group["params"]}
    for weight in [weight for weight in optimizer.state if weight not in held]:
        del optimizer.state[weight]


def _set_up_bf16(upstream: Wrapper, self: Any) -> None:
    upstream(self)
    drop_orphaned_state(self.optimizer)


FIX = Fix(
    name="adagrad-rebuild",
    wrong="ZeRO replaces the script's Adagrad, so after a resume its scheduler no longer changes the learning rate.",
    remove_when="ZeRO keeps the Adagrad that it was given, and BF16_Optimizer moves its state.",
    wraps={
        f"{ZERO12}.initialize_optimizer_states": _keep_optimizer,
        f"{ZERO3}.initialize_optimizer_states": _keep_optimizer,
        f"{BF16}._setup_for_real_optimizer": _set_up_bf16,
    },
)
