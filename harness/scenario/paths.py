"""Where one phase's files lie in a case's working folder. Each front end names its checkpoints in its own way."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from harness.scenario.schema import Scenario


def spent_folder(work: Path) -> Path:
    """Where the checks put the files that they are done with."""
    return work / "spent"


def step_folder(steps: int) -> str:
    """The name of a plain loop's DCP folder."""
    return f"step-{steps}"


@dataclass(frozen=True)
class PhasePaths:
    work: Path
    scenario: Scenario
    phase: int

    @property
    def folder(self) -> Path:
        """Logs and captured states."""
        return self.work / f"phase{self.phase}"

    @property
    def saves(self) -> Path:
        """What the front end is told to save into."""
        return self.folder / "checkpoints"

    @property
    def native(self) -> Path:
        step, frontend = self.scenario.steps_counted(self.phase), self.scenario.frontend
        folder = self.saves / f"checkpoint-{step}" if frontend == "trainer" else self.saves
        if self._is_deepspeeds:
            return folder / self._tag
        return folder / step_folder(step) if frontend == "deepspeed" else folder

    @property
    def universal(self) -> Path:
        if self.scenario.frontend == "accelerate":  # which always loads the same tag
            return self.folder / "universal" / self._tag
        return (self.native.parent if self._is_deepspeeds else self.folder / "universal") / f"{self._tag}_universal"

    @property
    def dcp(self) -> Path:
        """What torch's engines resume from. Under a front end, the DCP folders lie in it."""
        return self.folder / "dcp" if self._is_deepspeeds else self.native

    @property
    def loaded(self) -> Path:
        """The checkpoint that this phase resumes from."""
        source = replace(self, phase=self.scenario.source_of(self.phase))
        if not self._is_deepspeeds:
            return source.dcp
        return source.universal if self.scenario.phases[self.phase].resume == "universal" else source.native

    @property
    def converted(self) -> list[Path]:
        """What `convert` holds against the state at the save: what the phases with `resume: universal` load."""
        resumers = self.scenario.resumers_of(self.phase)
        converting = [later for later in resumers if self.scenario.phases[later].resume == "universal"]
        return list(dict.fromkeys(replace(self, phase=later).loaded for later in converting))

    @property
    def link_to_older(self) -> Path | None:
        """A plain loop loads an older save by its tag, from a folder whose `latest` names a newer one."""
        if self.scenario.frontend != "deepspeed" or not self.phase or not self._is_deepspeeds:
            return None
        if self.scenario.source_of(self.phase) == self.phase - 1:
            return None
        return replace(self, phase=self.phase - 1).saves / f"older_{self.loaded.name}"

    @property
    def _is_deepspeeds(self) -> bool:
        return self.scenario.phases[self.phase].is_deepspeeds

    @property
    def _tag(self) -> str:
        """DeepSpeed's name for the save."""
        if self.scenario.frontend == "accelerate":
            return "pytorch_model"
        return f"global_step{self.scenario.steps_counted(self.phase)}"
