"""What the runner and its workers tell each other. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath


@dataclass
class Inspection:
    versions: dict[str, str]  # of the packages, with the device
    problems: dict[int, tuple[KeyPath, str]]  # by scenario: the key and the cause
    missing_ops: list[str]
    frozen_groups: dict[int, list[int]]  # by scenario: those with only frozen members


@dataclass
class CheckOrder:
    scenario: Scenario
    folder: Path  # of the scenario's own modules
    work: Path
    converted: list[int]  # the phases whose conversion has ended well
    is_last: bool = True  # if not, ranks are waiting for room
    device: str = "cpu"
    keep: dict[int, set[str]] = field(default_factory=dict)  # by step: the parameters whose values must not be dropped
