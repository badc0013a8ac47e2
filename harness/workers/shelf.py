"""Holds the records that have been read, and makes room on the disk once they are checked."""

from __future__ import annotations

import contextlib
import math
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from harness.checks.evidence import TakenStep
from harness.scenario.paths import PhasePaths, spent_folder
from harness.scenario.schema import Scenario
from harness.state import allocator, records
from harness.state.large import LargeTensor
from harness.state.names import MomentName
from harness.state.records import Moment
from harness.state.snapshot import Snapshot
from harness.state.stretches import use_all_cores

_LARGE_STATE = 1 << 23  # elements. Below this, threads cost more than they save


@dataclass
class Shelf:
    scenario: Scenario
    work: Path
    keep: dict[int, set[str]]  # by step: the parameters whose values stay

    is_large: bool = False
    held: list[tuple[int, Moment]] = field(default_factory=list)  # with the step of each
    files_read: list[Path] = field(default_factory=list)
    trained_on: dict[tuple[int, int], TakenStep] = field(default_factory=dict)  # by phase and step
    checked_conversions: set[int] = field(default_factory=set)

    def read(self, phase: int, name: MomentName, step: int) -> Moment | None:
        self._suit_the_size()
        moment = records.read_moment(self._folder(phase), name, self.scenario.phases[phase].ranks)
        if moment:
            self.held.append((step, moment))
            ranks = range(self.scenario.phases[phase].ranks)
            self.files_read += [records.record_path(self._folder(phase), name, rank) for rank in ranks]
            sizes = [math.prod(own.shape) for own in moment.state.values.values() if isinstance(own, LargeTensor)]
            self.is_large = self.is_large or sum(sizes) > _LARGE_STATE
            self._suit_the_size()
        return moment

    def trained_on_step(self, phase: int, step: int) -> TakenStep | None:
        file = self._file(phase, step)
        return self.trained_on.get((phase, step)) or (records.load(file) if file.exists() else None)

    def drop_all_but(self, needed: list[Snapshot], unread_too: bool) -> None:
        spent, still_held = [], []
        for step, moment in self.held:
            spent += moment.drop_step()
            if any(moment.state is state for state in needed):
                still_held.append((step, moment))
            else:
                spent += moment.state.drop(keep=self.keep.get(step, ()))
        self.held = still_held
        for (phase, step), taken in list(self.trained_on.items()):
            if not any(taken.state is state for state in needed):  # or it would name files that are yet to go
                records.dump(self.trained_on.pop((phase, step)), self._file(phase, step))
        self._discard(spent + self.files_read)
        self.files_read = []
        for phase in range(len(self.scenario.phases)) if unread_too else ():
            records.remove_records(self._folder(phase))

    def remove_large_checkpoints(self, started: set[int]) -> None:
        """Those that no phase has yet to load, and whose conversion, if one is due, has been checked."""
        if not self.is_large:
            return
        phases = range(len(self.scenario.phases))
        paths = [PhasePaths(self.work, self.scenario, phase) for phase in phases]
        awaited = {paths[phase].loaded for phase in phases[1:] if phase not in started}
        for phase in phases:
            if phase + 1 in started or phase in self.checked_conversions:
                own = paths[phase]
                self._discard([path for path in (own.native, *own.converted) if path not in awaited])

    def _discard(self, paths: list[Path]) -> None:
        """Removing a large file takes a while, so the runner does it as the ranks go on."""
        spent = spent_folder(self.work)
        spent.mkdir(exist_ok=True)
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                path.rename(spent / uuid.uuid4().hex)

    def _suit_the_size(self) -> None:
        if self.is_large:
            use_all_cores()
            allocator.reuse_freed_memory()

    def _folder(self, phase: int) -> Path:
        return PhasePaths(self.work, self.scenario, phase).folder

    def _file(self, phase: int, step: int) -> Path:
        return self._folder(phase) / f"digests-{step}.pickle"
