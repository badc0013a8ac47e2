"""What a family of optimizers declares. Needs no torch."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.optimizers.group_step import GroupStep, Intake


class StateKind(enum.Enum):
    ELEMENTWISE = enum.auto()  # each element goes with the weight's element in the same place, and with no other
    SCALAR = enum.auto()  # one number for a parameter, whatever its elements are
    WHOLE = enum.auto()  # of the weight's shape, and of use only in one piece
    FACTORED = enum.auto()  # of another shape, such as one number for each row


def _from_torch(optimizer_type: str) -> Any:
    import torch

    return getattr(torch.optim, optimizer_type)


@dataclass(frozen=True)
class Family:
    types: dict[str, str]  # each name that a scenario may use, with its options between spaces
    states: dict[str, StateKind]
    # Compares a group's new weights and states with those that follow from the old ones. It reports to the step.
    check_update: Callable[[GroupStep], None]
    # None if the engine steps these groups with code of its own. `defaults` must then list every option.
    optimizer_class: Callable[[str], Any] | None = _from_torch
    defaults: dict[str, Any] = field(default_factory=dict)
    defaults_of_others: dict[str, dict[str, Any]] = field(default_factory=dict)  # by type, beside one of this family
    choices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of the options that are words
    is_users: bool = False  # if so it may write to its group, and keeps its counts in whatever type it likes
    needs_matrices: bool = False
    # What follows if an engine hands it flat partitions, given the step. None if that changes nothing.
    in_partitions: Callable[[GroupStep], str | None] = lambda step: None
    unused: tuple[str, ...] = ()  # states that some kernels keep and no step reads. Only the exact checks compare them
    # For an optimizer that is never handed a gradient as such: what shows the one that went into its state.
    intake: Callable[[GroupStep, str, Any, float], Intake] | None = None
    # The states that may appear, as zeros, in a step that is then skipped.
    set_up_early: tuple[str, ...] = ()
    # What a state holds before the first step, given its name and the group's options. None if that is not known.
    first_value: Callable[[str, dict[str, Any]], float] | None = lambda state, options: 0
