"""Rules on the engine of each phase."""

from __future__ import annotations

from harness.scenario.problems import Problem
from harness.scenario.schema import Phase, Scenario

_ONLY_DEEPSPEEDS = ("ep", "pp", "sp", "zero_init", "deepspeed")


def check_engines(scenario: Scenario) -> None:
    for index, phase in enumerate(scenario.phases):
        for key in () if phase.is_deepspeeds else _ONLY_DEEPSPEEDS:
            if getattr(phase, key) != Phase.model_fields[key].default:
                raise Problem(
                    ("phases", index, key), f"this needs 'engine: deepspeed', and the phase has {phase.engine}"
                )
        if phase.replicas > 1 and phase.engine != "fsdp2":
            raise Problem(("phases", index, "replicas"), "this needs 'engine: fsdp2'")
        if phase.dp % phase.replicas:
            raise Problem(
                ("phases", index, "replicas"), f"{phase.dp} DP ranks cannot be divided into {phase.replicas} replicas"
            )
