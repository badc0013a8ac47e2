"""Sees which of a DCP folder's keys a load asks for. It reads only those, and says nothing of the rest."""

from __future__ import annotations

from typing import Any

from torch.distributed.checkpoint import DefaultLoadPlanner

from harness.checks.evidence import ACROSS_ENGINES, CHECKPOINT
from harness.engines.crossing import ONE_ENGINE
from harness.engines.torch import checkpoint
from harness.optimizers import family_of
from harness.scenario.models import has_adapters
from harness.scenario.parameters import Parameter
from harness.scenario.schema import Scenario
from harness.state.pieces import Piece
from harness.state.snapshot import Region

_OPTIMIZERS = (checkpoint.OPTIMIZER, "optimizer")  # the second is Accelerate's


class KeysRead:
    """Of every load in this process from now on, whoever calls it."""

    def __init__(self, scenario: Scenario, phase: int, parameters: list[Parameter]) -> None:
        self.scenario, self.load = scenario, scenario.phases[phase].load
        self.is_converted = phase > 0 and scenario.phases[scenario.source_of(phase)].is_deepspeeds
        self._empty = {parameter.name for parameter in parameters if 0 in parameter.shape}
        self._base: set[str] = set()  # Trainer loads only the adapters, though DeepSpeed has saved a tied weight
        if self.is_converted and scenario.frontend == "trainer" and has_adapters(scenario.model):
            self._base = {name for own in parameters if not own.trainable for name in (own.name, *own.aliases)}
        self._paths: dict[str, tuple[Any, ...]] = {}  # of the keys in .metadata
        self._read: set[str] = set()
        upstream = DefaultLoadPlanner.create_local_plan

        def watched(planner: Any) -> Any:
            plan, paths = upstream(planner), planner.metadata.planner_data or {}
            self._paths |= {key: tuple(paths.get(key, [key])) for key in planner.metadata.state_dict_metadata}
            self._read.update(planner.state_dict)
            return plan

        DefaultLoadPlanner.create_local_plan = watched  # type: ignore[method-assign, assignment]

    def pieces(self, rank: int) -> list[Piece]:
        """For each key that was due, whether it was loaded."""
        due = [key for key, path in self._paths.items() if self._is_asked_for(path) and not self._is_foreign(key)]
        return [Piece((CHECKPOINT, key), key in self._read, Region(rank)) for key in due]

    def not_compared(self) -> list[str]:
        """But for the groups' options, which `restore` names where the saving engine had them."""
        asked_for = {key: path for key, path in self._paths.items() if self._is_asked_for(path)}
        foreign = {
            str(path[-1]) for key, path in asked_for.items() if self._is_foreign(key) and "param_groups" not in path
        }
        return [f"{name}{ACROSS_ENGINES}{ONE_ENGINE}" for name in sorted(foreign)]

    def _is_asked_for(self, path: tuple[Any, ...]) -> bool:
        if path[0] in _OPTIMIZERS:
            return self.load.takes_optimizer and self._empty.isdisjoint(path[2:3])
        if path[0] == checkpoint.SCHEDULER:
            return self.load.takes_scheduler
        if path[0] == checkpoint.MODEL:
            return self._base.isdisjoint(path[1:2])
        return not self.load.module_only

    def _is_foreign(self, key: str) -> bool:
        """What only the other engine keeps. `restore` still requires every option that the scenario states."""
        path = self._paths[key]
        if key in self._read or not self.is_converted or path[0] in (checkpoint.MODEL, checkpoint.SCHEDULER):
            return False
        if path[0] in _OPTIMIZERS and path[1] == "state":
            return any(path[-1] in family_of(group.type).unused for group in self.scenario.optimizer)
        return True
