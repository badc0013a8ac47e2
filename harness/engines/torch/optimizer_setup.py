"""A scenario's optimizer and scheduler, as objects for torch's engines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from harness.engines.torch.own_optimizers import Lion, Muon, ShardedLamb
from harness.optimizers.families.muon import MUON
from harness.scenario.parameters import assign_groups
from harness.scenario.schema import Scenario, Scheduler
from harness.state.records import Call
from harness.workload.optimizers import build_optimizer, declared_options, full_options
from harness.workload.schedulers import build_scheduler
from harness.workload.tasks import describe_parameters

_CLASSES = {"Lion": Lion, "Lamb": ShardedLamb}


def make_optimizer(
    scenario: Scenario, model: torch.nn.Module, in_halves: bool, on_call: Callable[[Call], None]
) -> torch.optim.Optimizer:
    """`in_halves` and `on_call` are for Muon's Newton-Schulz."""
    specs = scenario.optimizer
    members = [
        [model.get_parameter(name) for name in names] for names in assign_groups(scenario, describe_parameters(model))
    ]
    if len({spec.type for spec in specs}) == 1 and not scenario.uses(MUON):
        groups = [{"params": own, **full_options(scenario, spec)} for own, spec in zip(members, specs, strict=True)]
        given = members[0] if len(groups) == 1 else groups  # not every class takes groups
        return build_optimizer(scenario, specs[0], given, _CLASSES)

    def build(index: int, parameters: list[Any]) -> torch.optim.Optimizer:
        if specs[index].type == MUON:
            return Muon(parameters, in_halves, on_call, **declared_options(scenario, specs[index]))
        return build_optimizer(scenario, specs[index], parameters, _CLASSES)

    optimizer = OptimizerForEachGroup(members, build)
    if scenario.uses(MUON):  # as in DeepSpeed, and in Muon's first implementation
        for group, spec in zip(optimizer.param_groups, specs, strict=True):
            group["use_muon"] = spec.type == MUON
    return optimizer


class OptimizerForEachGroup(torch.optim.Optimizer):
    """Several optimizers as one, which is what a scheduler, Accelerate and Trainer take. It saves as a list does.

    It has no state before its first step, though Adagrad's would. With any, `get_state_dict` would make up no more.
    """

    def __init__(self, members: list[list[Any]], build: Callable[[int, list[Any]], torch.optim.Optimizer]) -> None:
        self.build, self.parts = build, [build(index, own) for index, own in enumerate(members)]
        super().__init__([part.param_groups[0] for part in self.parts], {})
        self.defaults["lr"] = self.param_groups[0].get("lr")

    def step(self, closure: Any = None) -> Any:
        for index, (part, group) in enumerate(zip(self.parts, self.param_groups, strict=True)):
            if new := [weight for weight in group["params"] if weight.grad is not None and not self.state.get(weight)]:
                self.state.update(self.build(index, new).state)
            part.param_groups, part.state = [group], self.state  # a load replaces both
            part.step()


def make_scheduler(spec: Scheduler, optimizer: Any, ticks: int) -> Any:
    if not spec.is_deepspeeds:
        return build_scheduler(spec, optimizer, ticks)
    from deepspeed.runtime import lr_schedules

    return getattr(lr_schedules, spec.type)(optimizer, **spec.options)
