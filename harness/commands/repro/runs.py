"""The runs that a script makes: the phases that lead to a witness, each only as far as it is needed."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from harness.commands.repro.witness import Mismatch, Stop, Witness
from harness.scenario import parallelism
from harness.scenario.models import Moe
from harness.scenario.schema import Phase, Scenario


@dataclass(frozen=True)
class Run:
    """Its moments are counts of the steps taken, across phases."""

    scenario: Scenario
    index: int
    name: str
    source: Run | None
    last: int
    save_at: int | None = None
    read_at: int | None = None
    since: int | None = None  # what is read is the change from this moment
    is_converted: bool = False

    @property
    def phase(self) -> Phase:
        return self.scenario.phases[self.index]

    @property
    def start(self) -> int:
        return self.scenario.steps_before(self.index)

    @property
    def clip(self) -> float:
        return self.scenario.clip_in(self.index)

    @property
    def is_pipeline(self) -> bool:
        return parallelism.is_pipeline(self.scenario, self.index)

    @property
    def layout(self) -> dict[str, int]:
        """What decides a rank's share of the batch, beside the number of ranks."""
        return {axis: size for axis in ("accumulate", "tp", "pp") if (size := getattr(self.phase, axis)) > 1}

    @property
    def model_keywords(self) -> dict[str, int]:
        keywords = {"seed": self.index}  # so that a load that does nothing cannot match
        if isinstance(self.scenario.model, Moe) and self.phase.ep > 1:
            keywords["ep"] = self.phase.ep
        return keywords | {"pp": self.phase.pp} if self.is_pipeline else keywords

    @property
    def load_keywords(self) -> dict[str, Any]:
        load = self.phase.load
        keywords = {"load_optimizer_states": load.optimizer_states, "load_lr_scheduler_states": load.scheduler_states}
        keywords = {name: value for name, value in keywords.items() if not value}
        return keywords | {"load_module_only": True} if load.module_only else keywords

    @property
    def conversion(self) -> str:
        return f"convert_{self.name}"

    @property
    def saves(self) -> str:
        return f"checkpoints_{self.index}" if self.index else "checkpoints"

    @property
    def trainers_folder(self) -> str:
        return f"{self.saves}/checkpoint-{self.save_at}"

    @property
    def shards(self) -> str:
        if self.scenario.frontend == "accelerate":
            return f"{self.saves}/shards"
        folder = self.trainers_folder if self.scenario.frontend == "trainer" else self.saves
        return f"{folder}/global_step{self.scenario.steps_counted(self.index)}"

    @property
    def universal(self) -> str:
        return f"{self.saves}/pytorch_model" if self.scenario.frontend == "accelerate" else f"{self.shards}_universal"

    def stretches(self) -> list[tuple[str, int]]:
        """Each moment at which it does something, after the source for the steps that lead there, if any."""
        moments = sorted({at for at in (self.since, self.save_at, self.read_at, self.last) if at is not None})
        return [(steps_between(before, at), at) for before, at in itertools.pairwise([self.start, *moments])]


def steps_between(before: int, last: int) -> str:
    steps = range(before + 1, last + 1)
    if len(steps) > 4:
        return f"range({steps.start}, {steps.stop})"
    return str(list(steps)) if steps else ""


def runs_for(scenario: Scenario, witness: Witness) -> list[Run]:
    lineage = scenario.lineage(witness.phase)
    runs: list[Run] = []
    for position, index in enumerate(lineage):
        name = "first_run" if not position else "resumed_run" if len(lineage) == 2 else f"resumed_run_{position}"
        run = Run(scenario, index, name, runs[-1] if runs else None, last=scenario.steps_through(index))
        if index != witness.phase:
            is_converted = run.phase.is_deepspeeds and scenario.phases[lineage[position + 1]].resume == "universal"
            run = replace(run, save_at=run.last, is_converted=is_converted)
        runs.append(run)
    if isinstance(witness, Stop):
        return [*runs[:-1], _up_to_a_stop(runs[-1], witness)]
    return _reading(runs, witness)


def _up_to_a_stop(run: Run, stop: Stop) -> Run:
    if stop.stage.startswith("converting"):
        return replace(run, save_at=run.last, is_converted=True)
    if step := re.fullmatch(r"step (\d+)", stop.stage):
        return _ending_at(run, int(step[1]))
    if stop.stage in ("initialising", "loading", "zero.Init", "setup"):
        return replace(run, last=run.start)
    is_followed = run.index + 1 < len(run.scenario.phases)
    return replace(run, save_at=run.last if is_followed else None)


def _reading(runs: list[Run], witness: Mismatch) -> list[Run]:
    *earlier, run = runs
    if witness.oracle == "converted":
        return [*earlier, replace(run, save_at=run.last, read_at=run.last, is_converted=True)]
    step = max(witness.step, run.start)
    since = step - 1 if witness.is_change else None
    if witness.oracle in ("saved", "uninterrupted"):
        earlier[-1] = replace(earlier[-1], last=step, read_at=step, since=since)
    return [*earlier, replace(_ending_at(run, step), read_at=step, since=since)]


def _ending_at(run: Run, step: int) -> Run:
    """A phase trains on after its save."""
    return replace(run, last=step, save_at=run.last if step > run.last else None)
