"""Rules on expert, pipeline and sequence parallelism."""

from __future__ import annotations

from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario


def check_parallelism(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        if phase.dp % phase.ep:
            raise Problem(("phases", index, "ep"), f"'ep' must divide 'dp', and {phase.ep} does not divide {phase.dp}")
        if phase.pp > 1 and phase.zero > 1:
            raise Problem(
                ("phases", index, "pp"), f"DeepSpeed runs a pipeline at ZeRO-0 or 1, not at ZeRO-{phase.zero}"
            )
