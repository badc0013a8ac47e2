"""One check of one phase, as its comparisons come in."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from harness.results import MOST_DIFFERENCES, Check, Comparison, Difference


@dataclass
class Tally:
    name: str
    phase: int
    exact: bool
    elements: int = 0
    differences: list[Difference] = field(default_factory=list)
    failed_steps: list[int] = field(default_factory=list)
    not_compared: dict[str, None] = field(default_factory=dict)

    def add(self, step: int, comparison: Comparison) -> None:
        self.elements += comparison.elements
        self.not_compared |= dict.fromkeys(comparison.not_compared)
        if not comparison.differences:
            return
        if step not in self.failed_steps:
            self.failed_steps.append(step)
        if step == self.failed_steps[0]:
            # A state that was wrong before the step is not listed again after it.
            listed = {(found.param, found.state) for found in self.differences}
            new = [found for found in comparison.differences if (found.param, found.state) not in listed]
            room = max(0, MOST_DIFFERENCES - len(self.differences))
            self.differences += [replace(found, step=step) for found in new[:room]]

    def check(self) -> Check:
        passed = self.elements > 0 and not self.failed_steps
        return Check(self.name, self.phase, passed, self.elements, self.exact, self.differences, self.failed_steps)
