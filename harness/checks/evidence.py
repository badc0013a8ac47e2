"""What a check can ask to see. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.scenario.engine_rules import uses_dcp

if TYPE_CHECKING:
    from harness.bounds.prediction import Prediction
    from harness.reference.checked import CheckedStep
    from harness.reference.semantics import Semantics
    from harness.results import Comparison
    from harness.scenario.schema import Scenario
    from harness.state.names import Key
    from harness.state.snapshot import Snapshot

CHECKPOINT = "<checkpoint>"
ACROSS_ENGINES = " across engines: "  # between what is not compared for that reason, and the rest of the reason


@dataclass
class Evidence:
    scenario: Scenario
    semantics: Semantics  # of `phase`
    phase: int  # under which a check of it is reported
    step: int

    @staticmethod
    def phases(scenario: Scenario) -> Iterable[int]:
        """Most evidence is of a resume."""
        return range(1, len(scenario.phases))


@dataclass
class Start(Evidence):
    """The first engine, before its first step."""

    built: Snapshot  # the model that it was given
    first: Snapshot
    options: dict[Key, Prediction]  # of its groups

    @staticmethod
    def phases(scenario: Scenario) -> Iterable[int]:
        return [0]


@dataclass
class PredictedStep(Evidence):
    """A step of the phase beside the reference's. This is the evidence that takes time and memory."""

    checked: CheckedStep

    @staticmethod
    def phases(scenario: Scenario) -> Iterable[int]:
        return range(len(scenario.phases))


@dataclass
class Conversion(Evidence):
    saved: Snapshot
    converted: Snapshot | str  # or why it cannot be read
    compare: Callable[[Snapshot, Snapshot], Comparison]  # each format leaves some things unsaid

    @staticmethod
    def phases(scenario: Scenario) -> Iterable[int]:
        return filter(scenario.is_converted, range(len(scenario.phases)))


@dataclass
class Save(Evidence):
    """The live state around the save that the phase resumes from."""

    before: Snapshot
    after: Snapshot


@dataclass
class Load(Evidence):
    saved: Snapshot
    fresh: Snapshot | None  # just before the load, if the driver lets that be seen
    loaded: Snapshot


@dataclass
class LoadedKeys(Evidence):
    """Of a loader that reads only the keys that it is asked for: whether it read each one that was due."""

    keys: Snapshot

    @staticmethod
    def phases(scenario: Scenario) -> Iterable[int]:
        return [phase for phase in range(1, len(scenario.phases)) if uses_dcp(scenario, phase)]


@dataclass
class Answers(Evidence):
    """What the engine's public getters gave before the save and after the load, beside the live state then."""

    saved: Snapshot
    before: Snapshot
    loaded: Snapshot
    after: Snapshot


@dataclass
class TakenStep:
    state: Snapshot  # after it
    loss: float
    skipped: bool
    local_buffers: set[Key]  # that differed between ranks before it
    checked: CheckedStep | None  # where the two runs round differently, and some check has the reference run


@dataclass
class StepPair(Evidence):
    """One step of the resumed run, and that step of the saving run, which trains on."""

    uninterrupted: TakenStep
    resumed: TakenStep
