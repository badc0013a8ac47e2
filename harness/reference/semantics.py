"""What an engine declares about itself, so that the reference and the checks need know no engine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from harness.results import Comparison
    from harness.state.names import Key
    from harness.state.snapshot import Snapshot


class Semantics(Protocol):
    """Of the engine of one phase."""

    steps_unused_parameters: bool  # with a gradient of zero; else it leaves them and their state alone
    reports_gradient_norm: bool  # the one before clipping
    casts_or_splits_model: bool
    rounds_as_before: bool  # whether its steps are those of the phase whose save it loads, bit for bit
    partitioning: str | None  # how it splits what it hands the optimizer, as the start of a sentence

    def settings(self) -> dict[Key, Any]:
        """The values that its config gives it, and that no step changes."""

    def due_after_load(self, saved: Snapshot, fresh: Snapshot | None, loaded: Snapshot) -> dict[Key, Any]:
        """Once it has loaded what its phase asks for. `loaded` only chooses among values that are equally right."""

    def getter_of(self, state: str) -> str:
        """The function through which a script reads that state of a parameter."""

    def first_values(self) -> dict[Key, Any]:
        """Its counters and its loss scaler before the first step."""

    def next_values(self, before: Snapshot, after: Snapshot, skipped: bool) -> dict[Key, Any]:
        """The same after a step. `after` only chooses among values that are equally right."""

    def loss_scale(self, state: Snapshot) -> float: ...

    def skipped_steps(self, state: Snapshot) -> int: ...

    def compare_states(self, expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
        """Bit-exact, but for what says nothing of the run, such as the choice of a kernel."""

    def is_same_at_any_layout(self, key: Key) -> bool:
        """Of a value that belongs to no parameter: whether it must be as in the run that trained on."""

    def numbered_like(self, converted: Snapshot, saved: Snapshot) -> Snapshot:
        """Where a checkpoint may number the optimizer's groups in its own way: with the numbers of the saved state."""

    def converted_keys(self, saved: Snapshot, converted: Snapshot) -> list[Key]:
        """Those of the saved state that a converted checkpoint must hold."""
