"""What DeepSpeed counts, keeps and converts. `reference.semantics` says what each part means."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.deepspeed_names import COUNTERS, is_setting
from harness.engines.deepspeed import equivalence, getters, loading, loss_scale
from harness.engines.deepspeed.config import changes_scaler, declared_settings, first_scaler, repeats_layout
from harness.engines.deepspeed.saved_state import EXPERT_MARKS
from harness.results import Comparison
from harness.scenario import parallelism
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.state import groups, names
from harness.state.names import ENGINE, LOSS_SCALER, Key
from harness.state.snapshot import Snapshot

_STEPS, _SKIPPED, _SAMPLES = (ENGINE, "global_steps"), (ENGINE, "skipped_steps"), (ENGINE, "global_samples")


class DeepSpeedSemantics:
    def __init__(self, scenario: Scenario, phase: int) -> None:
        self.scenario, self.phase, self.layout = scenario, phase, scenario.phases[phase].layout
        self.steps_unused_parameters = True
        self.reports_gradient_norm = self.layout.zero > 0  # ZeRO-0 reports none, or a scaled one
        self.casts_or_splits_model = scenario.precision != "fp32" or self.layout.zero == 3 or self.layout.tp > 1
        self.rounds_as_before = repeats_layout(scenario, phase)
        self.partitioning: str | None = None
        if self.layout.zero:
            self.partitioning = f"ZeRO-{self.layout.zero} hands the optimizer flat partitions"
        elif self.layout.tp > 1:
            self.partitioning = "TP hands the optimizer shards of its parameters"
        elif parallelism.is_pipeline(scenario, phase) and scenario.precision == "bf16":
            self.partitioning = "a pipeline in bf16 hands the optimizer flat partitions"
        elif parallelism.uses_autoep(scenario) and self.layout.ep > 1:
            self.partitioning = "AutoEP hands the optimizer only a rank's own experts of each stack"

    def settings(self) -> dict[Key, Any]:
        return declared_settings(self.scenario, self.phase)

    def due_after_load(self, saved: Snapshot, fresh: Snapshot | None, loaded: Snapshot) -> dict[Key, Any]:
        return loading.due_after_load(self.scenario, self.phase, saved, fresh, loaded)

    def getter_of(self, state: str) -> str:
        return getters.getter_of(state)

    def first_values(self) -> dict[Key, Any]:
        return first_scaler(self.scenario, self.phase) | {(ENGINE, name): 0 for name in COUNTERS}

    def next_values(self, before: Snapshot, after: Snapshot, skipped: bool) -> dict[Key, Any]:
        # Whether it counts each sample once for each TP rank depends on how it was set up.
        samples = before[_SAMPLES] + self.scenario.rows * self.layout.tp
        if after.get(_SAMPLES) != samples:
            samples = before[_SAMPLES] + self.scenario.rows
        counters = {_STEPS: before[_STEPS] + 1, _SKIPPED: before[_SKIPPED] + skipped, _SAMPLES: samples}
        scaler = {name: value for (owner, name), value in before.values.items() if owner == LOSS_SCALER}
        scaler = loss_scale.next_scaler(scaler, skipped, setting(phase_config(self.scenario, self.phase), "fp16", {}))
        return counters | {(LOSS_SCALER, name): value for name, value in scaler.items()}

    def loss_scale(self, state: Snapshot) -> float:
        return state.get((LOSS_SCALER, "cur_scale"), 1.0)

    def skipped_steps(self, state: Snapshot) -> int:
        return state[_SKIPPED]

    def compare_states(self, expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
        return equivalence.compare_states(expected, actual, initial)

    def is_same_at_any_layout(self, key: Key) -> bool:
        """Each phase's config has its own settings, and no step depends on the count of samples."""
        if key[0] == LOSS_SCALER and changes_scaler(self.scenario, self.phase):
            return False
        return key != _SAMPLES and not is_setting(key)

    def numbered_like(self, converted: Snapshot, saved: Snapshot) -> Snapshot:
        if not parallelism.regroups(self.scenario):
            return converted
        marks = {(owner, mark) for owner, option in converted.values if option == "moe" for mark in EXPERT_MARKS}
        unmarked = {key: value for key, value in converted.values.items() if key not in marks}
        return groups.numbered_like(replace(converted, values=unmarked), saved)

    def converted_keys(self, saved: Snapshot, converted: Snapshot) -> list[Key]:
        # A front end may keep the scheduler from the engine, and save it in a file of its own.
        is_the_engines = self.scenario.frontend == "deepspeed" or (
            self.scenario.scheduler is not None and self.scenario.scheduler.is_deepspeeds
        )
        has_scheduler = is_the_engines or any(key[0] == names.SCHEDULER for key in converted.values)
        return [key for key in saved.values if _is_converted(key) and (has_scheduler or key[0] != names.SCHEDULER)]


def _is_converted(key: Key) -> bool:
    """The working weights are the master weights, rounded. The rest is copied unread, and `restore` compares it."""
    owner, state = key
    if owner == ENGINE:
        return state in COUNTERS
    return not (state == names.WORKING or owner == names.OPTIMIZER or is_setting(key) or names.is_extra_state(key))
