"""One rank's part in one phase: what a driver needs in order to train it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from harness.checks.plan import ASKED_AFTER_LOAD, ASKED_BEFORE_SAVE, KEYS_READ, plan_of
from harness.drivers.recorder import Recorder
from harness.engines import semantics_of
from harness.engines.deepspeed.rank import DeepSpeedRank
from harness.engines.torch.rank import TorchRank
from harness.scenario.capacity import Limits
from harness.scenario.paths import PhasePaths
from harness.stages import stage
from harness.state.names import FRESH, SAVED
from harness.workload.tasks import Batch

Rank = TypeVar("Rank", DeepSpeedRank, TorchRank)


class RankRun(Generic[Rank]):
    def __init__(self, engine: Rank, paths: PhasePaths, limits: Limits) -> None:
        self.engine: Rank = engine
        self.task, self.paths, self.device, rank = engine.task, paths, engine.device, engine.rank
        self.scenario, self.index = paths.scenario, paths.phase
        self.phase = self.scenario.phases[self.index]
        self.replica = self.phase.layout.coordinates(rank).dp
        self.plan = plan_of(self.scenario, self.index, semantics_of)
        self.start = self.plan.start
        self.save_step = None if self.index + 1 == len(self.scenario.phases) else self.plan.end
        self.steps = range(self.start + 1, self.plan.last + 1)
        self.recorder = Recorder(self.engine, self.plan, paths, rank, limits)
        self.recorder.write_new_model()
        self.engine.prepare()

    @property
    def resume_from(self) -> Path | None:
        """The folder that the driver's load is given."""
        if not self.index:
            return None
        return (self.paths.link_to_older or self.paths.loaded).parent if self.phase.is_deepspeeds else self.paths.loaded

    def before_loading(self) -> None:
        self.recorder.write(FRESH)

    def before_training(self) -> None:
        self.recorder.write(self.start)
        if isinstance(self.engine, TorchRank):
            self.recorder.write_aside(KEYS_READ, self.engine.keys_read)
        self.recorder.write_aside(ASKED_AFTER_LOAD, self.engine.answers)

    def after_step(self, step: int) -> None:
        self.recorder.write(step)
        if step == self.save_step:
            self.recorder.write_aside(ASKED_BEFORE_SAVE, self.engine.answers)

    def after_saving(self) -> None:
        self.recorder.write(SAVED)
        if self.plan.is_repeated:
            self.engine.round_as_after_a_load()

    def micro_batches(self, step: int) -> list[Batch]:
        with stage("making the batch", "harness"):
            own = self.task.micro_batches(step, self.phase)[self.replica]
            return [tuple(column.to(self.device) for column in batch) for batch in own]

    def loss(self, model: Any, batch: Batch, step: int) -> torch.Tensor:
        loss = self.task.loss(model, batch)
        self.recorder.add_loss(loss.item() / self.phase.accumulate)
        return loss * math.inf if step in self.scenario.overflow and self.replica == self.phase.dp - 1 else loss
