"""What the reference finds of one step. Needs no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from harness.results import Comparison, Step
from harness.scenario.models import Custom, HuggingFace
from harness.scenario.schema import Scenario

_COARSE = {"fp32": 0.01, "bf16": 0.25, "fp16": 0.25}


@dataclass
class Sharpness:
    """How large an error the bounds would have let through, by group. A bound is measured, so it can grow useless."""

    gradients: dict[int, float] = field(default_factory=dict)  # the relative error in its scale that would pass
    shows_step: dict[int, bool] = field(default_factory=dict)  # whether unchanged weights would have failed
    caveats: list[str] = field(default_factory=list)
    idle_experts: list[set[tuple[str, int]]] = field(default_factory=list)  # in each step: those without a token

    def add(self, other: Sharpness) -> None:
        """Keeps each group at its sharpest step."""
        for index, error in other.gradients.items():
            self.gradients[index] = min(self.gradients.get(index, error), error)
        for index, shows in other.shows_step.items():
            self.shows_step[index] = self.shows_step.get(index, False) or shows
        self.caveats = list(dict.fromkeys(self.caveats + other.caveats))
        self.idle_experts += other.idle_experts

    def warnings(self, scenario: Scenario) -> list[str]:
        found = [
            f"noise in this model would hide an error of {error:.0%} in group {index}'s gradient"
            for index, error in self.gradients.items()
            if error > _COARSE[scenario.precision]
        ]
        found += [
            f"group {index}'s steps are too small to tell from the rounding of its weights"
            for index, shows in self.shows_step.items()
            if not shows
        ]
        return found + self.caveats + self._of_idle_experts()

    def _of_idle_experts(self) -> list[str]:
        steps = Counter(expert for idle in self.idle_experts for expert in idle)
        always = [expert for expert, count in steps.items() if count == len(self.idle_experts)]
        sometimes = [expert for expert in steps if expert not in always]
        found = []
        if always:
            found.append(f"{_listed(always)} got no token in any step, so lost moments would not show there")
        if sometimes:
            found.append(f"{_listed(sometimes)} got no token in some of the steps")
        return found

    def blindness(self, scenario: Scenario) -> str | None:
        """Why a pass would say nothing of any gradient. The built-in models are smooth."""
        if isinstance(scenario.model, Custom | HuggingFace) and min(self.gradients.values(), default=0) >= 1:
            return (
                "the reference cannot tell this model's gradient from zero: "
                "the model magnifies rounding until it is as large as the gradient"
            )
        return None


def _listed(experts: list[tuple[str, int]]) -> str:
    layer, index = min(experts)
    others = f" and {len(experts) - 1} more" if len(experts) > 1 else ""
    return f"expert {index} of {layer}{others}"


@dataclass
class CheckedStep:
    comparison: Comparison
    history: Step | None = None  # None if no step can start from the state before
    sharpness: Sharpness = field(default_factory=Sharpness)
