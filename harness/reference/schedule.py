"""What each group's options should be after a number of applied steps."""

from __future__ import annotations

import copy
import warnings
from typing import Any, NamedTuple

import torch

from harness.reference.formulas import FORMULAS, FormulaScheduler
from harness.scenario.loads import LoadOptions
from harness.scenario.schema import Scenario, Scheduler
from harness.state.values import plain
from harness.workload.optimizers import full_options, has_class
from harness.workload.schedulers import build_scheduler


class PartialLoad(NamedTuple):
    """A resume that left out the optimizer or the scheduler, of a save after `applied` steps."""

    options: LoadOptions
    applied: int


class Schedule:
    """Runs the scheduler on a stand-in for the optimizer. Steps are counted since the optimizer's state was new."""

    def __init__(self, scenario: Scenario, partial_loads: tuple[PartialLoad, ...] = ()) -> None:
        self.scenario, self.scheduler, self.partial_loads = scenario, scenario.scheduler, partial_loads
        self.declared = [full_options(scenario, group) for group in scenario.optimizer]
        # A scheduler finds out from an optimizer's defaults whether it has a momentum, and a mix has only a rate there.
        is_uniform = len({group.type for group in scenario.optimizer}) == 1 and has_class(scenario.optimizer[0])
        self.defaults = {"lr": self.declared[0].get("lr")} | (self.declared[0] if is_uniform else {})
        # The first phase's processes set the pace, and a resumed run must keep it.
        self.ticks = scenario.phases[0].ranks if scenario.prepares_scheduler else 1
        if self.scheduler:
            self._start(self.scheduler)
            for load in partial_loads:
                self._resume(self.scheduler, load)

    def options(self, applied: int) -> list[dict[str, Any]]:
        """Each group's options for the step that follows `applied` steps."""
        if self.scheduler is None:
            return self.declared
        while applied > self._applied:
            self._step()
        return self._history[applied]

    def scheduled(self, index: int, applied: int) -> set[str]:
        """The options of a group that the scheduler sets around the step that follows `applied` steps."""
        if self.scheduler is None:
            return set()
        declared = self.declared[index]
        changed = {
            name
            for options in (self.options(applied)[index], self.options(applied + 1)[index])
            for name, value in options.items()
            if name not in declared or plain(value) != plain(declared[name])
        }
        return changed | {"lr"}

    def _start(self, spec: Scheduler) -> None:
        groups = [{**copy.deepcopy(options), "params": [torch.zeros(1)]} for options in self.declared]
        self._stand_in = torch.optim.Optimizer(groups, copy.deepcopy(self.defaults))
        self._stepper: Any
        if spec.type in FORMULAS:
            self._stepper = FormulaScheduler(spec, self._stand_in)
        else:
            self._stepper = build_scheduler(spec, self._stand_in, self.ticks)
        is_torchs = isinstance(self._stepper, torch.optim.lr_scheduler.LRScheduler)
        if self.scenario.frontend == "accelerate" and spec.is_imported and not is_torchs:
            raise TypeError(f"Accelerate takes only torch's LRScheduler, and this is a {type(self._stepper).__name__}")
        self._applied = 0
        self._history = {0: self._held()}

    def _resume(self, spec: Scheduler, load: PartialLoad) -> None:
        """As in plain PyTorch: a group's rate is the optimizer's state, and loading a scheduler does not set it."""
        groups, state = self.options(load.applied), self._stepper.state_dict()
        self._start(spec)
        if load.options.takes_optimizer:
            self._applied = load.applied
            for group, saved in zip(self._stand_in.param_groups, groups, strict=True):
                group.update(saved)
        if load.options.takes_scheduler:
            self._stepper.load_state_dict(state)
        self._history = {self._applied: self._held()}

    def _step(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the stand-in itself never steps
            for _ in range(self.ticks):
                if not self._has_ended():
                    self._stepper.step()
        self._applied += 1
        self._history[self._applied] = self._held()

    def _has_ended(self) -> bool:
        """Accelerate does not tick a one-cycle schedule beyond its end."""
        end = getattr(self._stepper, "total_steps", None)
        return self.scenario.prepares_scheduler and end is not None and self._stepper._step_count > end

    def _held(self) -> list[dict[str, Any]]:
        """Copies, since a scheduler fills a rate that is a tensor in place."""
        groups = self._stand_in.param_groups
        return [{name: copy.deepcopy(own) for name, own in group.items() if name != "params"} for group in groups]
