"""How large an error the reference's bounds would have let through. A bound is measured, so it can grow useless."""

from __future__ import annotations

from dataclasses import dataclass, field

from harness.scenario.schema import Custom, HuggingFace, Scenario

_COARSE = {"fp32": 0.01, "bf16": 0.25, "fp16": 0.25}


@dataclass
class Resolution:
    """Each group at its sharpest step."""

    gradients: dict[int, float] = field(default_factory=dict)  # the relative error in its scale that would pass
    shows_step: dict[int, bool] = field(default_factory=dict)  # whether unchanged weights would have failed
    unrecorded: set[str] = field(default_factory=set)  # Muon's matrices for which no call of Newton-Schulz was seen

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
        if self.unrecorded:
            found.append(
                f"no call of Newton-Schulz was seen for {min(self.unrecorded)}, so in half precision an error of a few "
                "percent in its step would pass"
            )
        return found

    def blindness(self, scenario: Scenario) -> str | None:
        """Why a pass would say nothing of any gradient. The built-in models are smooth."""
        if isinstance(scenario.model, Custom | HuggingFace) and min(self.gradients.values(), default=0) >= 1:
            return (
                "the reference cannot tell this model's gradient from zero: "
                "the model magnifies rounding until it is as large as the gradient"
            )
        return None
