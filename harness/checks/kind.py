"""What a check declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from harness.checks.evidence import Evidence
from harness.results import Comparison, Difference

if TYPE_CHECKING:
    from harness.scenario.schema import Scenario


@dataclass(frozen=True)
class CheckKind:
    # The ranks write down only what some check has asked for here.
    compares: dict[type[Evidence], Callable[[Any], Comparison]]
    position: int  # among the checks of one phase: the first that fails is the nearest to the fault
    symptom: str  # what its failure means
    culprits: str  # and where to look
    exact: Literal["always", "never", "where the steps round alike"] = "always"
    spoils: tuple[str, ...] = ()  # the checks that may fail afterwards, merely because this one did
    echoes_unless_exact: tuple[str, ...] = ()  # the checks whose failure it may repeat, in their phase or later
    why_not_in: Callable[[Scenario, int], str | None] = lambda scenario, phase: None  # a phase that it cannot judge

    @property
    def blame(self) -> str:
        return f"{self.symptom}: {self.culprits}"

    def phases(self, scenario: Scenario) -> set[int]:
        """Those in which a whole run owes it."""
        phases = {phase for evidence in self.compares for phase in evidence.phases(scenario)}
        return {phase for phase in phases if not self.why_not_in(scenario, phase)}


def with_remark(found: Difference, remark: str) -> Difference:
    return replace(found, diagnosis=f"{found.diagnosis}, {remark}" if found.diagnosis else remark)


def saying(when: str, comparison: Comparison) -> Comparison:
    """Adds `when` to the diagnosis of each difference."""
    return replace(comparison, differences=[with_remark(found, when) for found in comparison.differences])
