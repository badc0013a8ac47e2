"""adagrad-rebuild: the Adagrad that the script made stays the one that trains.

ZeRO builds a second Adagrad to get state for its partitions. A scheduler that holds the first one steers the second
only while the two share their group dicts, which a checkpoint load ends. So the new state goes to the first one.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import ZERO3, ZERO12, Fix, Wrapper


def _keep_optimizer(upstream: Wrapper, self: Any) -> None:
    original = self.optimizer
    upstream(self)
    if self.optimizer is not original:
        original.state, self.optimizer = self.optimizer.state, original


FIX = Fix(
    name="adagrad-rebuild",
    wrong="ZeRO replaces the script's Adagrad, so after a resume its scheduler no longer changes the learning rate.",
    remove_when="ZeRO keeps the Adagrad that it was given.",
    wraps={
        f"{ZERO12}.initialize_optimizer_states": _keep_optimizer,
        f"{ZERO3}.initialize_optimizer_states": _keep_optimizer,
    },
)
