"""Runs the reference: on a GPU if it is lent one, and on the CPU if it is not, or if that fails."""

from __future__ import annotations

from pathlib import Path

import torch

from harness.bounds.prediction import Prediction
from harness.crashes import cause_of
from harness.reference import options
from harness.reference.checked import CheckedStep
from harness.reference.model import Reference
from harness.reference.schedule import PartialLoad, Schedule
from harness.reference.semantics import Semantics
from harness.reference.step import ReferenceStep
from harness.scenario.schema import Scenario
from harness.stages import report_progress
from harness.state.names import Key
from harness.state.records import Moment
from harness.state.snapshot import Snapshot
from harness.workload.tasks import Task


class Predictor:
    """Builds the model only when it is first asked for a step."""

    def __init__(self, scenario: Scenario, folder: Path, device: str) -> None:
        self.scenario, self.folder, self.device = scenario, folder, torch.device(device)
        self.notes: list[str] = []
        self.is_known_to_repeat = False  # whether an earlier step has shown that the model draws no random numbers
        self._reference: Reference | None = None

    def first_options(self, first: Snapshot) -> dict[Key, Prediction]:
        schedule = Schedule(self.scenario)
        return options.predictions(schedule.options(0), schedule.declared, first.by_owner())

    def check(
        self,
        semantics: Semantics,
        phase: int,
        number: int,
        applied: int,
        before: Snapshot,
        after: Moment,
        partial_loads: tuple[PartialLoad, ...] = (),
    ) -> CheckedStep:
        def attempt() -> CheckedStep:
            self._reference = self._reference or Reference(Task(self.scenario, self.folder), self.device)
            self._reference.models.is_known_to_repeat |= self.is_known_to_repeat
            if self._reference.schedule.partial_loads != partial_loads:
                self._reference.schedule = Schedule(self.scenario, partial_loads)
            step = ReferenceStep(self._reference, semantics, phase, number, applied, before, after)
            return step.check(lambda part: report_progress(f"checking step {number}: {part}"))

        if self.device.type == "cuda":
            try:
                torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # or bounds would widen
                return attempt()
            except Exception as error:  # the ranks may have left it too little memory
                cause = cause_of(error).partition("\n")[0][:200]
                self.notes.append(f"the reference ran on the CPU, since on the GPU it raised {cause}")
                self.device, self._reference = torch.device("cpu"), None
        return attempt()
