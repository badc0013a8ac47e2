"""One optimizer group's part in one step: what its family is given, and what the family finds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from harness.bounds.prediction import Prediction
from harness.results import Comparison, Difference
from harness.state.forms import Form
from harness.state.large import loaded
from harness.state.names import GRADIENT, Key
from harness.state.records import Moment


class IncompleteState(Exception):
    """The optimizer asked for a state that the engine did not have, so there is no step to predict."""

    def __init__(self, differences: list[Difference]) -> None:
        self.differences = differences


class Intake(NamedTuple):
    """What shows the gradient that went into one parameter's step."""

    key: Key
    comparison: Comparison  # with the reference's gradient
    gradient: torch.Tensor | None  # None if it cannot be worked out
    error: torch.Tensor | None = None  # a bound on each element's, if it was worked out from something stored


@dataclass
class GroupStep:
    index: int
    type: str
    members: list[str]
    options: dict[str, Any]  # as they should be during this step
    scheduled: set[str]  # the options of which the scheduler has the last word
    build: Callable[[list[torch.Tensor]], Any]  # a new optimizer of this type for these weights
    before: dict[str, dict[str, Any]]  # by owner, unread
    forms: dict[Key, Form]  # of the nested states before the step
    after: Moment
    exact_gradients: dict[str, torch.Tensor]
    dtype: torch.dtype  # of the gradients
    per_shard: bool  # whether each TP shard is meant to be stepped as a parameter of its own
    device: torch.device
    on_done: Callable[[int], None]  # takes a number of elements

    predicted: dict[Key, None] = field(default_factory=dict)  # in order
    states: Comparison = field(default_factory=Comparison)
    links: Comparison = field(default_factory=Comparison)  # what lies between the gradient and the new weight
    # For each weight that was due to change, whether it would have failed unchanged. Threads add to it.
    shown: set[bool] = field(default_factory=set)
    warning: str | None = None
    is_partitions_step: bool = False  # whether it has been reported as one that the optimizer took on partitions

    def state_before(self, name: str) -> dict[str, Any]:
        return {state: loaded(value) for state, value in self.before[name].items()}

    def gradient(self, name: str) -> torch.Tensor:
        """As the engine's optimizer received it, so that the update is checked apart from it."""
        exact, received = self.exact_gradients[name], self.after.gradients.get((name, GRADIENT))
        return received if getattr(received, "shape", None) == exact.shape else exact

    def report(self, keys: list[Key], comparison: Comparison) -> None:
        self.predicted |= dict.fromkeys(keys)
        self.states.add(comparison)

    def note_change(self, weight: Prediction, is_measured: bool = False) -> None:
        if True not in self.shown and (change := (weight.value - weight.origin).abs()).any():
            self.shown.add(is_measured or bool((change > weight.bound).any()))
