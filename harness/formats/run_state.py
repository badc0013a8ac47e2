"""A training state without a trace of the engine that saved it. Conversions between engines go through it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.formats.dcp.nesting import Items
from harness.formats.files.lazy import Lazy
from harness.state.names import Key


@dataclass
class RunState:
    """Names are those of the model's `state_dict()`."""

    weights: dict[str, Lazy] = field(default_factory=dict)  # with the buffers, in the model's order
    roles: dict[str, str] = field(default_factory=dict)  # of each: MASTER, FROZEN or BUFFER
    ties: dict[str, str] = field(default_factory=dict)  # the other names of some of `weights`
    # Without it, a buffer and the second name of a tied weight pass for frozen weights.
    knows_roles: bool = False
    extra_states: Items = field(default_factory=dict)  # what else the modules saved
    groups: list[dict[str, Any]] = field(default_factory=list)
    members: list[list[str]] = field(default_factory=list)
    knows_groups: bool = True  # a flattened optimizer's are lost, and those with equal options count as one
    states: dict[Key, Any] = field(default_factory=dict)  # a `Lazy` of its weights' shape, or else a single value
    whole_states: dict[Key, Items] = field(default_factory=dict)  # the rest, such as Adafactor's factors
    scheduler: dict[str, Any] | None = None
    step: int | None = None
    client: Items = field(default_factory=dict)  # all else that the script saved
    obstacle: str | None = None  # why the optimizer's state cannot be converted
    beside: Path | None = None  # the folder with Trainer's or Accelerate's own files
    notes: list[str] = field(default_factory=list)  # what the weights lack

    def module(self) -> dict[str, Lazy]:
        """With a tied weight under each of its names."""
        return self.weights | {name: self.weights[first] for name, first in self.ties.items()}

    def states_by_name(self) -> dict[str, dict[str, Any]]:
        by_name: dict[str, dict[str, Any]] = {}
        for (name, key), value in self.states.items():
            by_name.setdefault(name, {})[key] = value
        return by_name
