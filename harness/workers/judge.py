"""Takes the ranks' records in order, makes evidence of them, and shows that to the checks.

It stops where the records do. A later call goes on from there, in another process.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
    TakenStep,
)
from harness.checks.findings import Findings
from harness.checks.plan import ASKED_AFTER_LOAD, ASKED_BEFORE_SAVE, KEYS_READ, PhasePlan, needed_evidence
from harness.checks.tally import Tally
from harness.engines.crossing import compare_with_files
from harness.errors import CheckpointError
from harness.formats.reading import open_checkpoint
from harness.reference.checked import CheckedStep
from harness.reference.schedule import PartialLoad
from harness.reference.semantics import Semantics
from harness.scenario.engine_rules import uses_dcp
from harness.scenario.paths import PhasePaths
from harness.scenario.schema import Scenario
from harness.stages import report_progress
from harness.state.compare import compare_snapshots
from harness.state.names import BUILT, FRESH, SAVED, MomentName
from harness.state.records import Moment
from harness.state.snapshot import Snapshot
from harness.workers.predictor import Predictor
from harness.workers.shelf import Shelf

_MOMENTS = {
    BUILT: "the new model",
    FRESH: "the state before the load",
    KEYS_READ: "the keys that were loaded",
    ASKED_AFTER_LOAD: "the getters after the load",
    ASKED_BEFORE_SAVE: "the getters before the save",
    SAVED: "the state after the save",
}


@dataclass
class Judge:
    scenario: Scenario
    work: Path
    semantics: list[Semantics]  # by phase
    plans: list[PhasePlan]
    shelf: Shelf

    phase: int = 0
    position: int = 0  # in the phase's moments
    has_stopped: bool = False  # at a state from which no step can start
    latest: Snapshot = field(default_factory=Snapshot)  # of the run that is being followed
    built: Snapshot | None = None
    fresh: Snapshot | None = None
    saved: dict[int, Snapshot] = field(default_factory=dict)  # by phase
    answers_at_save: dict[int, Snapshot] = field(default_factory=dict)  # by phase
    applied: int = 0  # the steps that were not skipped, since the optimizer's state was new
    applied_at_save: dict[int, int] = field(default_factory=dict)  # by phase
    started: set[int] = field(default_factory=set)  # the phases whose engine has been seen
    tallies: dict[tuple[int, str], Tally] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)

    def catch_up(self, predictor: Predictor, converted: Iterable[int]) -> Findings:
        """`converted` lists the phases whose conversion has ended well."""
        predictor.is_known_to_repeat = bool(self.findings.steps)
        while not self.has_stopped and self.phase < len(self.plans):
            moments = self.plans[self.phase].moments
            if self.position == len(moments):
                self.phase, self.position = self.phase + 1, 0
                continue
            name = moments[self.position]
            if (moment := self.shelf.read(self.phase, name, self.plans[self.phase].step_of(name))) is None:
                break
            report_progress(f"checking {_described(name)}")
            self._take(name, moment, predictor)
            self.position += 1
        for phase in converted:
            if phase in self.saved and phase not in self.shelf.checked_conversions:
                self._check_conversion(phase)
        self.findings.notes += predictor.notes
        return self._summed_up()

    def make_room(self) -> None:
        """Keeps the values of those states alone from which the reference has yet to step."""
        needed = []
        if not self.has_stopped and self.phase < len(self.plans):
            plan = self.plans[self.phase]
            if any(name in plan.predicted for name in plan.moments[self.position :]):
                needed.append(self.latest)
            if self.built:
                needed.append(self.built)
        self.shelf.drop_all_but(needed, unread_too=self.has_stopped)
        if not any(tally.failed_steps for tally in self.tallies.values()):
            self.shelf.remove_large_checkpoints(self.started)

    def _take(self, name: MomentName, moment: Moment, predictor: Predictor) -> None:
        plan, state = self.plans[self.phase], moment.state
        if name == BUILT:
            self.built = state
        elif name == FRESH:
            self.fresh = state
        elif name == SAVED:
            for resumer in self.scenario.resumers_of(self.phase):
                self._show(Save, resumer, plan.end + 1, self.saved[self.phase], state)
        elif name == ASKED_BEFORE_SAVE:
            self.answers_at_save[self.phase] = state
        elif name == KEYS_READ:
            self._show(LoadedKeys, self.phase, plan.start, state)
        elif name == ASKED_AFTER_LOAD:
            source = self.scenario.source_of(self.phase)
            self._show(
                Answers, self.phase, plan.start, self.saved[source], self.answers_at_save[source], self.latest, state
            )
        else:
            if name == plan.start:
                self._take_start(state, predictor)
            else:
                self._take_step(int(name), moment, predictor)
            if name == plan.end and not self.has_stopped:
                self.saved[self.phase], self.applied_at_save[self.phase] = state, self.applied
                self.findings.note_save(self.phase, self.semantics[self.phase].skipped_steps(state))
            if self.phase not in self.started:
                self.findings.note_layout(state)
                self.started.add(self.phase)
            self.latest = state

    def _take_start(self, state: Snapshot, predictor: Predictor) -> None:
        if self.phase and (source := self.scenario.source_of(self.phase)) in self.saved:
            self._show(Load, self.phase, self.plans[self.phase].start, self.saved[source], self.fresh, state)
            self.fresh = None
            self.applied = self.applied_at_save[source] if self.scenario.phases[self.phase].load.takes_optimizer else 0
        elif 1 not in self.plans[0].predicted:
            self._check_start(state, predictor)

    def _check_start(self, first: Snapshot, predictor: Predictor) -> None:
        if self.built:
            self._show(Start, 0, 1, self.built, first, predictor.first_options(first))
            self.built = None

    def _take_step(self, number: int, moment: Moment, predictor: Predictor) -> None:
        phase, plan, semantics, before = self.phase, self.plans[self.phase], self.semantics[self.phase], self.latest
        checked = None
        skipped = number in self.scenario.overflow
        if number in plan.predicted:
            checked = predictor.check(semantics, phase, number, self.applied, before, moment, self._partial_loads())
            skipped = checked.history is not None and checked.history.skipped
        elif self.scenario.precision == "fp16" and before.values:
            skipped = semantics.skipped_steps(moment.state) > semantics.skipped_steps(before)
        self.applied += not skipped
        taken = TakenStep(moment.state, moment.loss, skipped, set(before.copies), checked)
        if number > plan.end:
            self.shelf.trained_on[phase, number] = taken
            return
        if checked:
            self._take_prediction(number, checked, predictor)
        if self.has_stopped or phase in self.findings.parted_at or not phase:
            return
        uninterrupted = self.shelf.trained_on_step(self.scenario.source_of(phase), number)
        if uninterrupted and self.scenario.loads_everything(phase):
            self._show(StepPair, phase, number, uninterrupted, taken)
            if not semantics.rounds_as_before and uninterrupted.skipped != skipped:
                self.findings.parted_at[phase] = number

    def _partial_loads(self) -> tuple[PartialLoad, ...]:
        scenario = self.scenario
        return tuple(
            PartialLoad(scenario.phases[phase].load, self.applied_at_save[scenario.source_of(phase)])
            for phase in scenario.lineage(self.phase)[1:]
            if not scenario.loads_everything(phase)
        )

    def _take_prediction(self, number: int, checked: CheckedStep, predictor: Predictor) -> None:
        if checked.history is None:
            self.has_stopped = True
        else:
            self._check_start(self.latest, predictor)  # a run that crashes in its first step is reported as just that
            self.findings.steps.append(checked.history)
            self.findings.sharpness.add(checked.sharpness)
        self._show(PredictedStep, self.phase, number, checked)

    def _check_conversion(self, phase: int) -> None:
        self.shelf.checked_conversions.add(phase)
        scenario, paths = self.scenario, PhasePaths(self.work, self.scenario, phase)
        is_deepspeeds = scenario.phases[phase].is_deepspeeds
        if Conversion not in needed_evidence(scenario) or not (is_deepspeeds or uses_dcp(scenario, phase)):
            return
        report_progress("reading the converted checkpoint")
        for folder in paths.converted:
            converted: Snapshot | str
            try:
                converted = open_checkpoint(folder).snapshot()
            except CheckpointError as error:
                converted = str(error)
            stays = is_deepspeeds and folder == paths.universal
            compare = (
                compare_snapshots if stays else functools.partial(compare_with_files, scenario, folder != paths.native)
            )
            self._show(Conversion, phase, self.plans[phase].end, self.saved[phase], converted, compare)

    def _show(self, kind: type[Evidence], phase: int, step: int, *contents: Any) -> None:
        semantics = self.semantics[phase]
        evidence = kind(self.scenario, semantics, phase, step, *contents)
        for name in self.scenario.checks:
            check = KINDS[name]
            compare = check.compares.get(kind)
            if compare and not check.why_not_in(self.scenario, phase):
                exact = check.exact == "always" or (check.exact != "never" and semantics.rounds_as_before)
                tally = self.tallies.setdefault((phase, name), Tally(name, phase, exact))
                # A check of the steps reports what came before the first under that step.
                is_of_steps = kind is Load and StepPair in check.compares
                tally.add(step + 1 if is_of_steps else step, compare(evidence))

    def _summed_up(self) -> Findings:
        tallies = [self.tallies[key] for key in sorted(self.tallies, key=lambda key: (key[0], KINDS[key[1]].position))]
        # What the save did is left out if the phase that resumes from it never started.
        shown = [own for own in tallies if own.phase in self.started and (own.elements or own.failed_steps)]
        not_judged = [
            f"{name} in phase {phase}: {reason}"
            for phase in sorted(self.started)
            for name in self.scenario.checks
            if (reason := KINDS[name].why_not_in(self.scenario, phase))
        ]
        return replace(
            self.findings,
            checks=[tally.check() for tally in shown],
            not_compared=not_judged + [item for tally in shown for item in tally.not_compared],
            is_complete=self.phase == len(self.plans),
        )


def _described(moment: MomentName) -> str:
    return _MOMENTS[moment] if isinstance(moment, str) else f"the state after step {moment}"
