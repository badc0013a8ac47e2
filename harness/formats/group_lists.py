"""What a scheduler keeps for each group, by the group's position."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")
_OF_TIMM = ("base_values", "warmup_steps")
_INNER = "_schedulers"  # of SequentialLR and ChainedScheduler

Origin = tuple[int, int]  # of a group: the model file that has it, and its position there


def regrouped(state: Any, state_in: Callable[[int], Any], origins: list[Origin], more: Iterable[str] = ()) -> Any:
    """A scheduler's `state` for those groups. `state_in` gives a model file's, and `more` names other lists."""
    if not isinstance(state, dict):
        return state
    state = dict(state)
    keys = {*PER_GROUP, *more, *(_OF_TIMM if _OF_TIMM[0] in state else ())}
    for key in (key for key in keys if isinstance(state.get(key), list)):
        state[key] = [state_in(file)[key][position] for file, position in origins]
    if isinstance(state.get(_INNER), list):
        state[_INNER] = [regrouped(own, _inner(state_in, index), origins) for index, own in enumerate(state[_INNER])]
    return state


def for_groups(state: Any, groups: Iterable[int]) -> Any:
    """A scheduler's `state`, if only those of its own groups are left."""
    return regrouped(state, lambda _: state, [(0, group) for group in groups])


def _inner(state_in: Callable[[int], Any], index: int) -> Callable[[int], Any]:
    return lambda file: state_in(file)[_INNER][index]
