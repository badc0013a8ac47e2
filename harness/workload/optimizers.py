"""A scenario's optimizer groups, as torch optimizers."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from harness.optimizers import family_of
from harness.scenario.parallelism import is_pipeline
from harness.scenario.parameters import assign_groups, declared_parameters
from harness.scenario.problems import Problem
from harness.scenario.schema import Group, Scenario

Classes = Mapping[str, Any] | None


def has_class(group: Group) -> bool:
    """If not, the engine steps the group with code of its own."""
    return family_of(group.type).optimizer_class is not None


def build_optimizer(scenario: Scenario, group: Group, parameters: list[Any], classes: Classes = None) -> Any:
    """`parameters` may be groups. `classes` are an engine's own, by type."""
    find_class: Any = family_of(group.type).optimizer_class
    kind, options = (classes or {}).get(group.type) or find_class(group.type), declared_options(scenario, group)
    if family_of(group.type).is_users and options and _takes_only_groups(kind):
        optimizer = kind(parameters if isinstance(parameters[0], dict) else [{"params": parameters, **options}])
    else:
        optimizer = kind(parameters, **options)
    if callable(getattr(optimizer, "train", None)):  # a schedule-free optimizer takes no step before this
        optimizer.train()
        for weight in [weight for weight, state in optimizer.state.items() if not state]:
            del optimizer.state[weight]  # it only looked, and an engine may yet replace the weights
    return optimizer


def _takes_only_groups(kind: Any) -> bool:
    """As Keller Jordan's Muon with Adam beside it does."""
    return list(inspect.signature(kind).parameters) == ["param_groups"]


def declared_options(scenario: Scenario, group: Group) -> dict[str, Any]:
    """The arguments of the group's optimizer."""
    options = dict(family_of(group.type).defaults)
    for other in scenario.optimizer:
        options |= family_of(other.type).defaults_of_others.get(group.type, {})
    options |= {name: tuple(value) if isinstance(value, list) else value for name, value in group.options.items()}
    if all(other.type == "Adagrad" for other in scenario.optimizer):
        # torch reads this option from the optimizer and not from each group, so the first group's holds for all.
        options["initial_accumulator_value"] = scenario.optimizer[0].options.get("initial_accumulator_value", 0)
    return options


def full_options(scenario: Scenario, group: Group) -> dict[str, Any]:
    """Every option of the group, its optimizer's defaults included."""
    if not has_class(group):
        return declared_options(scenario, group)
    return {name: value for name, value in _stand_in(scenario, group).param_groups[0].items() if name != "params"}


def _stand_in(scenario: Scenario, group: Group, classes: Classes = None) -> Any:
    """The group's optimizer on a parameter that is not the model's: a vector, or a matrix if it takes nothing else."""
    build = functools.partial(build_optimizer, scenario, group, classes=classes)
    with contextlib.suppress(Exception):  # any other cause is met again below
        return build([torch.nn.Parameter(torch.zeros(1))])
    optimizer = build([torch.nn.Parameter(torch.zeros(1, 1))])
    _require_whole_matrices(scenario, group)
    return optimizer


def _require_whole_matrices(scenario: Scenario, group: Group) -> None:
    for index, phase in enumerate(scenario.phases):
        if phase.zero:
            raise Problem(
                ("phases", index, "zero"),
                f"{group.type} takes only matrices, and ZeRO-{phase.zero} flattens a group's parameters into one "
                "vector. Use 'zero: 0', or 'type: muon' for DeepSpeed's Muon",
            )
        if is_pipeline(scenario, index) and scenario.precision == "bf16":
            raise Problem(
                ("phases", index, "pp"),
                f"{group.type} takes only matrices, and a pipeline in bf16 flattens a group's parameters into a vector",
            )
    if parameters := declared_parameters(scenario.model):
        index = scenario.optimizer.index(group)
        members = assign_groups(scenario, parameters)[index]
        if vectors := [found.name for found in parameters if found.name in members and len(found.shape) < 2]:
            raise Problem(
                ("optimizer", index, "params"),
                f"{group.type} takes only matrices, and {vectors[0]} is not one; use 'params: matrices' here",
            )


class MixedOptimizer(torch.optim.Optimizer):
    """Another optimizer for each group, behind one `state` and one list of groups, which is all that ZeRO knows of.

    ZeRO swaps a group's parameters for flat partitions and steps one group at a time, so each group carries the
    index of its optimizer.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], scenario: Scenario, classes: Classes = None) -> None:
        self.scenario, self.classes = scenario, classes
        self.members = {
            index: _stand_in(scenario, group, classes)
            for index, group in enumerate(scenario.optimizer)
            if has_class(group)
        }
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            member = self.members[group["member"]]
            # An optimizer may make its state only as it is built, as Adagrad does in torch 2.11.
            if new := [weight for weight in group["params"] if weight.grad is not None and not self.state.get(weight)]:
                spec = self.scenario.optimizer[group["member"]]
                twins = [torch.nn.Parameter(weight.detach()) for weight in new]  # some classes take nothing else
                made = build_optimizer(self.scenario, spec, twins, self.classes).state
                self.state.update({weight: made[twin] for weight, twin in zip(new, twins, strict=True) if twin in made})
            member.param_groups, member.state = [group], self.state
            member.step()
