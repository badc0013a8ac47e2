"""What the checks hand back, and what it says about how much the run exercised."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.checks import KINDS
from harness.reference.checked import Sharpness
from harness.results import Check, Step
from harness.scenario.schema import Scenario
from harness.state.names import MASTER

if TYPE_CHECKING:
    from harness.state.snapshot import Snapshot


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    split_flat: set[str] = field(default_factory=set)  # matrices that crossed a partition's edge in some phase
    split_by_tp: set[str] = field(default_factory=set)
    parted_at: dict[int, int] = field(default_factory=dict)  # by phase: the step that overflowed at one layout only
    not_compared: list[str] = field(default_factory=list)
    sharpness: Sharpness = field(default_factory=Sharpness)
    skipped_by_save: dict[int, int] = field(default_factory=dict)  # by phase: the steps skipped since the run began
    notes: list[str] = field(default_factory=list)
    is_complete: bool = False  # whether every record that was due has been read

    def note_save(self, phase: int, skipped: int) -> None:
        self.skipped_by_save[phase] = skipped

    def note_layout(self, state: Snapshot) -> None:
        for (name, kind), regions in state.regions.items():
            if kind == MASTER and len(state.values[name, kind].shape) >= 2:
                if any(region.start for region in regions):
                    self.split_flat.add(name)
                if any(region.shard and not region.shard.of_experts for region in regions):
                    self.split_by_tp.add(name)

    def exercised(self, scenario: Scenario) -> dict[str, Any]:
        applied = [step for step in self.steps if not step.skipped]
        return {
            "steps": len(self.steps),
            "steps_clipped": sum(0 < scenario.clip_in(step.phase) < step.reference_gradient_norm for step in applied),
            "steps_with_learning_rate": sum(all(step.reference_lr) for step in applied),
            "steps_skipped": len(self.steps) - len(applied),
            "matrices_across_partitions": len(self.split_flat),
            "matrices_across_tp": len(self.split_by_tp),
        }

    def warnings(self, scenario: Scenario) -> list[str]:
        """What a pass does not prove, because the run never came to it."""
        found = self._idle_steps(scenario) if self.steps else self._idle_saves(scenario)
        for phase, number in self.parted_at.items():
            found.append(f"continue stopped at step {number} of phase {phase}: it overflowed at one layout only")
        if any(phase.layout.partitions_state for phase in scenario.phases) and not self.split_flat:
            found.append("no matrix crossed a partition's edge")
        if any(phase.tp > 1 for phase in scenario.phases) and not self.split_by_tp:
            found.append("TP split no matrix")
        return found + self.sharpness.warnings(scenario)

    def _idle_saves(self, scenario: Scenario) -> list[str]:
        """All that is known of the steps without the reference."""
        return [
            f"every step up to the end of phase {phase} overflowed and was skipped"
            for phase, skipped in self.skipped_by_save.items()
            if skipped == scenario.steps_counted(phase)
        ]

    def _idle_steps(self, scenario: Scenario) -> list[str]:
        if max(step.reference_gradient_norm for step in self.steps) == 0:
            found = ["every gradient was zero, so no state of the optimizer could show a loss"]
        else:
            found = self._idle_clips(scenario)
        for phase in sorted({step.phase for step in self.steps}):
            own = [step for step in self.steps if step.phase == phase]
            if all(step.skipped for step in own):
                found.append(f"every step of phase {phase} overflowed and was skipped")
            elif not any(all(step.reference_lr) and not step.skipped for step in own):
                found.append(f"no step of phase {phase} had a learning rate above zero in every group")
        return found

    def _idle_clips(self, scenario: Scenario) -> list[str]:
        found = []
        for clip in dict.fromkeys(scenario.clip_in(step.phase) for step in self.steps):
            steps = [step for step in self.steps if scenario.clip_in(step.phase) == clip]
            if clip and not any(clip < step.reference_gradient_norm and not step.skipped for step in steps):
                largest = max(step.reference_gradient_norm for step in steps)
                found.append(f"the clip never fired: the largest gradient norm was {largest:.3g}, and clip is {clip:g}")
        return found

    def unchecked(self, scenario: Scenario) -> str | None:
        """A check that a whole run owes and that compared nothing, or could not have failed."""
        due = [(name, phase) for name in scenario.checks for phase in sorted(KINDS[name].phases(scenario))]
        made = {(check.name, check.phase) for check in self.checks if check.elements or check.differences}
        missing = [f"{name} of phase {phase}" for name, phase in due if (name, phase) not in made]
        if not self.is_complete:
            missing.append(f"the steps after step {len(self.steps)}" if self.steps else "the end of the run")
        return f"nothing was compared for {', '.join(missing)}" if missing else self.sharpness.blindness(scenario)
