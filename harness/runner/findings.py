"""What the checks hand back, and what it says about how much the run exercised."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.results import Check, Step
from harness.runner.resolution import Resolution
from harness.scenario.schema import Scenario

if TYPE_CHECKING:
    from harness.state.snapshot import Snapshot


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    split_by_zero: set[str] = field(default_factory=set)  # matrices that crossed a partition's edge in some phase
    split_by_tp: set[str] = field(default_factory=set)
    parted_at: dict[int, int] = field(default_factory=dict)  # by phase: the step that overflowed at one layout only
    not_compared: list[str] = field(default_factory=list)
    resolution: Resolution = field(default_factory=Resolution)

    def note_layout(self, state: Snapshot) -> None:
        for (name, kind), regions in state.regions.items():
            if kind == "fp32" and state[name, kind].ndim >= 2:
                if any(region.start for region in regions):
                    self.split_by_zero.add(name)
                if any(region.shard for region in regions):
                    self.split_by_tp.add(name)

    def exercised(self, scenario: Scenario) -> dict[str, Any]:
        applied = [step for step in self.steps if not step.skipped]
        return {
            "steps": len(self.steps),
            "steps_clipped": sum(0 < scenario.clip < step.reference_gradient_norm for step in applied),
            "steps_with_learning_rate": sum(all(step.reference_lr) for step in applied),
            "steps_skipped": len(self.steps) - len(applied),
            "matrices_across_partitions": len(self.split_by_zero),
            "matrices_across_tp": len(self.split_by_tp),
        }

    def warnings(self, scenario: Scenario) -> list[str]:
        """What a pass does not prove, because the run never came to it."""
        counts, found = self.exercised(scenario), []
        largest = max(step.reference_gradient_norm for step in self.steps)
        if largest == 0:
            found.append("every gradient was zero, so no state of the optimizer could show a loss")
        elif scenario.clip and not counts["steps_clipped"]:
            found.append(
                f"the clip never fired: the largest gradient norm was {largest:.3g}, and clip is {scenario.clip:g}"
            )
        for phase in sorted({step.phase for step in self.steps}):
            own = [step for step in self.steps if step.phase == phase]
            if all(step.skipped for step in own):
                found.append(f"every step of phase {phase} overflowed and was skipped")
            elif not any(all(step.reference_lr) and not step.skipped for step in own):
                found.append(f"no step of phase {phase} had a learning rate above zero in every group")
        for phase, number in self.parted_at.items():
            found.append(f"continue stopped at step {number} of phase {phase}: it overflowed at one layout only")
        if any(phase.zero and phase.dp > 1 for phase in scenario.phases) and not self.split_by_zero:
            found.append("no matrix crossed a partition's edge")
        if any(phase.tp > 1 for phase in scenario.phases) and not self.split_by_tp:
            found.append("TP split no matrix")
        return found + self.resolution.warnings(scenario)

    def unchecked(self, scenario: Scenario) -> str | None:
        """A check that a whole run owes and that compared nothing, or could not have failed."""
        due = [("reference", phase) for phase in range(len(scenario.phases))]
        for index, phase in enumerate(scenario.phases[1:], 1):
            due += [("restore", index), ("continue", index), *[("convert", index - 1)] * (phase.resume == "universal")]
        made = {(check.name, check.phase) for check in self.checks if check.elements or check.differences}
        missing = [f"{name} of phase {phase}" for name, phase in due if (name, phase) not in made]
        if len(self.steps) != scenario.steps_before(len(scenario.phases)):
            missing.append(f"the steps after step {len(self.steps)}")
        return f"nothing was compared for {', '.join(missing)}" if missing else self.resolution.blindness(scenario)
