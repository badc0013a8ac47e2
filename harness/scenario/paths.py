"""Where one phase's files lie in a case's working folder. Each front end names its checkpoints in its own way."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from harness.scenario.schema import Scenario


def spent_folder(work: Path) -> Path:
    """Where the checks put the files that they are done with."""
    return work / "spent"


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
        step = self.scenario.steps_counted(self.phase)
        tags = {
            "deepspeed": f"global_step{step}",
            "accelerate": "pytorch_model",
            "trainer": f"checkpoint-{step}/global_step{step}",
        }
        return self.saves / tags[self.scenario.frontend]

    @property
    def universal(self) -> Path:
        if self.scenario.frontend == "accelerate":  # which always loads the same tag
            return self.folder / "universal" / self.native.name
        return self.native.with_name(f"{self.native.name}_universal")

    @property
    def loaded(self) -> Path:
        """The checkpoint that this phase resumes from."""
        source = replace(self, phase=self.scenario.source_of(self.phase))
        return source.universal if self.scenario.phases[self.phase].resume == "universal" else source.native

    @property
    def link_to_older(self) -> Path | None:
        """A plain loop loads an older save by its tag, from a folder whose `latest` names a newer one."""
        if self.scenario.frontend != "deepspeed" or not self.phase:
            return None
        if self.scenario.source_of(self.phase) == self.phase - 1:
            return None
        return replace(self, phase=self.phase - 1).saves / f"older_{self.loaded.name}"
