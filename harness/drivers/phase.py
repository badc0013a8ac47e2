"""What each rank process runs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness import fixes
from harness.drivers import loop
from harness.drivers.run import RankRun
from harness.drivers.trained import TrainedPhase
from harness.engines.deepspeed import ops
from harness.engines.deepspeed.platform import join_ranks
from harness.engines.deepspeed.rank import DeepSpeedRank
from harness.engines.torch.rank import TorchRank
from harness.fixes.by_engine import applied_fixes
from harness.lookup import look_up, search_beside
from harness.scenario.capacity import Limits
from harness.scenario.paths import PhasePaths
from harness.stages import stage
from harness.workload.tasks import Task


def run_phase(rank: int, paths: PhasePaths, folder: Path, limits: Limits) -> TrainedPhase:
    scenario, phase = paths.scenario, paths.scenario.phases[paths.phase]
    search_beside(folder)
    with stage("joining the other ranks", "harness"):
        device = join_ranks(rank, phase.ranks, paths.folder / "rendezvous", scenario.precision, scenario.timeout)
    if phase.is_deepspeeds:
        ops.import_built(scenario)
    # The checks will show if they hold.
    statuses = fixes.apply(applied_fixes(scenario, paths.phase), untested=True, warn=False)
    run_setup(paths, rank)
    kind: Any = DeepSpeedRank if phase.is_deepspeeds else TorchRank
    run: RankRun[Any] = RankRun(kind(Task(scenario, folder), paths.phase, rank, device), paths, limits)
    if scenario.frontend == "accelerate":
        from harness.drivers import accelerate

        accelerate.train(run)
    elif scenario.frontend == "trainer":
        from harness.drivers import trainer

        trainer.train(run)
    else:
        loop.train(run)
    engine, optimizer = run.engine.classes()
    return TrainedPhase(engine, optimizer, statuses, run.engine.notes, run.engine.not_compared)


def run_setup(paths: PhasePaths, rank: int | None) -> None:
    if paths.scenario.setup:
        with stage("setup", "code under test"):
            look_up(paths.scenario.setup)(paths.phase, rank)
