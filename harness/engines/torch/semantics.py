"""What FSDP2 and DDP count, keep and save. `reference.semantics` says what each part means."""

from __future__ import annotations

from typing import Any

from harness.engines.partial_loads import saved_or_fresh
from harness.results import Comparison
from harness.scenario import parallelism
from harness.scenario.schema import Scenario
from harness.state import groups, names
from harness.state.compare import compare_snapshots
from harness.state.names import Key
from harness.state.snapshot import Snapshot

STEPS = names.ENGINE, "global_steps"  # the script's own count, by the name that DeepSpeed has for it


class TorchSemantics:
    def __init__(self, scenario: Scenario, phase: int) -> None:
        self.scenario, self.phase = scenario, phase
        self.steps_unused_parameters = False
        self.reports_gradient_norm = True
        self.casts_or_splits_model = scenario.phases[phase].engine == "fsdp2"
        self.rounds_as_before = phase > 0 and self._rounding(scenario.source_of(phase)) == self._rounding(phase)
        self.partitioning: str | None = None  # a DTensor stands for the whole parameter

    def settings(self) -> dict[Key, Any]:
        return {}

    def due_after_load(self, saved: Snapshot, fresh: Snapshot | None, loaded: Snapshot) -> dict[Key, Any]:
        return saved_or_fresh(self.scenario.phases[self.phase].load, saved, fresh)

    def getter_of(self, state: str) -> str:
        return "full_tensor"

    def first_values(self) -> dict[Key, Any]:
        return {STEPS: 0}

    def next_values(self, before: Snapshot, after: Snapshot, skipped: bool) -> dict[Key, Any]:
        return {STEPS: before[STEPS] + 1} if STEPS in before.values else {}

    def loss_scale(self, state: Snapshot) -> float:
        return 1.0

    def skipped_steps(self, state: Snapshot) -> int:
        return 0

    def compare_states(self, expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
        return compare_snapshots(expected, actual, initial)

    def is_same_at_any_layout(self, key: Key) -> bool:
        return True

    def numbered_like(self, converted: Snapshot, saved: Snapshot) -> Snapshot:
        return groups.numbered_like(converted, saved) if parallelism.regroups(self.scenario) else converted

    def converted_keys(self, saved: Snapshot, converted: Snapshot) -> list[Key]:
        """What is left out is not read from the files, and `restore` compares it."""
        return [
            key
            for key in saved.values
            if not (key[1] == names.WORKING or key[0] == names.OPTIMIZER or names.is_extra_state(key))
        ]

    def _rounding(self, phase: int) -> object:
        return self.scenario.phases[phase].layout, self.scenario.clip_in(phase)
