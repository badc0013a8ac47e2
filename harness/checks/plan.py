"""Which moments of a phase the ranks write down: those that the scenario's checks need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from harness.checks import KINDS
from harness.checks.evidence import (
    Answers,
    Conversion,
    Evidence,
    Load,
    LoadedKeys,
    PredictedStep,
    Save,
    Start,
    StepPair,
)
from harness.reference.semantics import Semantics
from harness.scenario.schema import Scenario
from harness.state.names import BUILT, FRESH, SAVED, MomentName

# At these two moments a rank writes down what the engine's getters answer, and not its own pieces.
ASKED_BEFORE_SAVE, ASKED_AFTER_LOAD = "asked-before-save", "asked-after-load"
KEYS_READ = "keys-read"  # and here, which of a checkpoint's keys its load has read


@dataclass(frozen=True)
class PhasePlan:
    start: int  # the steps taken before the phase
    end: int  # and at its end, where all but the last phase save
    last: int  # the step up to which it trains on
    moments: list[MomentName]  # in order
    predicted: range  # the steps that the reference takes too
    is_repeated: bool  # whether a later phase must repeat the steps after the save bit for bit

    def step_of(self, moment: MomentName) -> int:
        """How many steps have been taken by then."""
        if isinstance(moment, int):
            return moment
        return self.end if moment in (ASKED_BEFORE_SAVE, SAVED) else self.start


def needed_evidence(scenario: Scenario) -> set[type[Evidence]]:
    needs = {evidence for name in scenario.checks for evidence in KINDS[name].compares}
    return needs if scenario.getters else needs - {Answers}


def plan_of(scenario: Scenario, phase: int, semantics_of: Callable[[Scenario, int], Semantics]) -> PhasePlan:
    needs = needed_evidence(scenario)
    start, end = scenario.steps_before(phase), scenario.steps_through(phase)
    resumes, resumers = phase > 0, scenario.resumers_of(phase)
    followers = [later for later in resumers if scenario.loads_everything(later)] if StepPair in needs else []
    last = max(map(scenario.steps_through, followers), default=end)
    moments: list[MomentName] = []
    if not resumes and Start in needs:
        moments.append(BUILT)
    if resumes and Load in needs and scenario.frontend != "trainer":  # which builds and loads in one call
        moments.append(FRESH)
    is_followed = PredictedStep in needs or (resumes and StepPair in needs)
    if is_followed or (Load if resumes else Start) in needs:
        moments.append(start)
    if LoadedKeys in needs and phase in LoadedKeys.phases(scenario):
        moments.append(KEYS_READ)
    if resumes and Answers in needs:
        moments.append(ASKED_AFTER_LOAD)
    if is_followed:
        moments += range(start + 1, end + 1)
    elif resumers and needs & {Conversion, Save, Load, StepPair}:
        moments.append(end)
    if resumers and Answers in needs:
        moments.append(ASKED_BEFORE_SAVE)
    if resumers and Save in needs:
        moments.append(SAVED)
    moments += range(end + 1, last + 1)
    # Steps that a later phase repeats bit for bit are compared with those, and need no reference of their own.
    repeats = [later for later in followers if semantics_of(scenario, later).rounds_as_before]
    last_predicted = max((scenario.steps_through(later) for later in followers if later not in repeats), default=end)
    predicted = range(start + 1, last_predicted + 1) if PredictedStep in needs else range(0)
    return PhasePlan(start, end, last, moments, predicted, bool(repeats))
