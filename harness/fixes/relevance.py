"""Questions about a scenario that several fixes ask, to say whether they can matter to it."""

from __future__ import annotations

from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting


def sets(scenario: Scenario, option: str) -> bool:
    """Whether any phase's DeepSpeed config turns on this dotted option."""
    return any(setting(phase_config(scenario, index), option) for index in range(len(scenario.phases)))


def has_own_optimizer(scenario: Scenario) -> bool:
    return any(":" in group.type for group in scenario.optimizer)


def has_stage(scenario: Scenario, stage: int) -> bool:
    return any(phase.is_deepspeeds and phase.zero == stage for phase in scenario.phases)


def has_tp_at_stage(scenario: Scenario, stage: int) -> bool:
    return any(phase.is_deepspeeds and phase.zero == stage and phase.tp > 1 for phase in scenario.phases)
