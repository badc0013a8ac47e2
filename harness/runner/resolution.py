"""How large an error the reference's bounds would have let through. A bound is measured, so it can grow useless."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from harness.scenario.schema import Custom, HuggingFace, Scenario

if TYPE_CHECKING:
    from harness.reference.step import ReferenceStep

_COARSE = {"fp32": 0.01, "bf16": 0.25, "fp16": 0.25}


@dataclass
class Resolution:
    """Each group at its sharpest step."""

    gradients: dict[int, float] = field(default_factory=dict)  # the relative error in its scale that would pass
    shows_step: dict[int, bool] = field(default_factory=dict)  # whether unchanged weights would have failed

    def note(self, step: ReferenceStep) -> None:
        from harness.state.snapshot import MASTER, group_name  # which imports torch

        expected = step.expected
        for index, members in enumerate([] if step.skipped else step.reference.groups):
            if scale := expected.statistics.get((group_name(index), "gradient_scale")):
                self.gradients[index] = min(self.gradients.get(index, math.inf), scale.bound)
            for name in members:
                weight = expected.predictions[name, MASTER]
                if not self.shows_step.get(index) and (change := (weight.value - weight.origin).abs()).any():
                    is_measured = (name, "step_length") in expected.statistics
                    self.shows_step[index] = is_measured or bool((change > weight.bound).any())

    def warnings(self, scenario: Scenario) -> list[str]:
        return [
            f"noise in this model would hide an error of {error:.0%} in group {index}'s gradient"
            for index, error in self.gradients.items()
            if error > _COARSE[scenario.precision]
        ] + [
            f"group {index}'s steps are too small to tell from the rounding of its weights"
            for index, shows in self.shows_step.items()
            if not shows
        ]

    def blindness(self, scenario: Scenario) -> str | None:
        """Why a pass would say nothing of any gradient. The built-in models are smooth and draw no random numbers."""
        if isinstance(scenario.model, Custom | HuggingFace) and min(self.gradients.values(), default=0) >= 1:
            return (
                "the reference cannot tell this model's gradient from zero: the model draws random numbers, "
                "or magnifies rounding until it is as large as the gradient"
            )
        return None
