"""Gives DeepSpeed a scenario's optimizer the way a user would: in the config where it can say it, else as an object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.engines.deepspeed import experts, muon, own_optimizers
from harness.scenario.native_adam import ADAM_OPTIONS, has_native_adam
from harness.scenario.parallelism import has_experts, regroups
from harness.scenario.parameters import assign_groups
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer
from harness.scenario.values import RawConfig
from harness.scenario.vocabulary import ADAMS
from harness.workload.optimizers import (
    Classes,
    MixedOptimizer,
    build_optimizer,
    declared_options,
    full_options,
    has_class,
)
from harness.workload.tasks import describe_parameters


@dataclass
class OptimizerSetup:
    section: RawConfig | None = None  # of the config, with `parameters`
    parameters: Iterable[Any] | None = None
    client: Any = None  # or an optimizer object, or a function that makes one
    not_compared: list[str] = field(default_factory=list)


def set_up_optimizer(
    scenario: Scenario, index: int, model: torch.nn.Module, native: bool, held: Callable[[], dict[str, Any]]
) -> OptimizerSetup:
    """`model` is whole. `held` gives the rank's own parameters by name, once the engine has placed any experts."""
    members = assign_groups(scenario, describe_parameters(model))
    groups = _groups(scenario, members, dict(model.named_parameters()))
    not_compared = own_optimizers.provide_kernels(scenario, index, native)
    section, is_flat = _section(scenario, index, model, groups, native)
    if regroups(scenario):
        classes = own_optimizers.classes(scenario, index)

        def make_client(_: Any) -> Any:
            return _client_optimizer(scenario, _groups(scenario, members, held()), classes)

        def parameters() -> Iterator[Any]:
            own = held()
            yield from (p for p in own.values() if p.requires_grad) if is_flat else _groups(scenario, members, own)

        if section is None:
            return OptimizerSetup(client=make_client, not_compared=not_compared)
        return OptimizerSetup(section, parameters(), not_compared=not_compared)
    # Trainer passes one flat list of parameters to an optimizer from the config, and the schedule's peak as its rate.
    has_listed_peaks = scenario.scheduler and isinstance(scenario.scheduler.options.get("warmup_max_lr"), list)
    suits_trainer = is_flat and (muon.is_used(scenario) or not has_listed_peaks)
    # Accelerate takes a script's own scheduler only beside the script's own optimizer.
    if section is None or scenario.prepares_scheduler or (scenario.frontend == "trainer" and not suits_trainer):
        client = _client_optimizer(scenario, groups, own_optimizers.classes(scenario, index))
        return OptimizerSetup(client=client, not_compared=not_compared)
    flat = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return OptimizerSetup(section, flat if is_flat else groups, not_compared=not_compared)


def _groups(scenario: Scenario, members: list[list[str]], held: dict[str, Any]) -> list[dict[str, Any]]:
    """On a pipeline's stage, a group may be empty."""
    groups = [
        {"params": [held[name] for name in names if name in held], **options}
        for names, options in zip(members, _stated_options(scenario), strict=True)
    ]
    if has_experts(scenario):  # DeepSpeed splits the groups by their names
        return [group | {"name": f"group{index}"} for index, group in enumerate(groups)]
    return groups


def _stated_options(scenario: Scenario) -> list[dict[str, Any]]:
    """What any group of a type states, all of that type state, so that none inherits another's as a default."""
    stated: dict[str, set[str]] = {}
    for group in scenario.optimizer:
        stated.setdefault(group.type, set(ADAM_OPTIONS if group.type in ADAMS else ["lr"])).update(
            declared_options(scenario, group)
        )
    return [
        {name: value for name, value in full_options(scenario, group).items() if name in stated[group.type]}
        for group in scenario.optimizer
    ]


def _section(
    scenario: Scenario, index: int, model: torch.nn.Module, groups: list[dict[str, Any]], native: bool
) -> tuple[RawConfig | None, bool]:
    """The config's optimizer section, if there can be one, and whether it needs no groups beside it."""
    types = {group.type for group in scenario.optimizer if has_class(group)}
    kernel = {"torch_adam": not (native and has_native_adam(scenario)), "adam_w_mode": types != {"Adam"}}
    if muon.is_used(scenario):
        return muon.config_section(scenario, model, groups, kernel)
    name, options = scenario.optimizer[0].type, _stated_options(scenario)[0]
    is_compiled = name == "Adagrad" and offloads_optimizer(phase_config(scenario, index))
    if len(types) > 1 or not (hasattr(torch.optim, name) or name in own_optimizers.TYPES) or is_compiled:
        return None, False
    return {"type": name, "params": options | (kernel if name in ADAMS else {})}, len(groups) == 1


def _client_optimizer(scenario: Scenario, groups: list[dict[str, Any]], classes: Classes) -> Any:
    if len({group.type for group in scenario.optimizer}) == 1 and has_class(scenario.optimizer[0]):
        groups = _with_groups_of_experts(scenario, groups)
        given = groups[0]["params"] if len(groups) == 1 else groups  # not every class takes groups
        optimizer = build_optimizer(scenario, scenario.optimizer[0], given, classes)
        optimizer.defaults.setdefault("lr", optimizer.param_groups[0].get("lr"))  # Accelerate reads it
        return optimizer
    for index, (group, spec) in enumerate(zip(groups, scenario.optimizer, strict=True)):
        group.update(full_options(scenario, spec), **({"member": index} if has_class(spec) else {}))
    if muon.is_used(scenario):
        muon.mark(scenario, groups)
        optimizer = muon.client_optimizer(scenario, _with_groups_of_experts(scenario, groups), classes)
    else:
        optimizer = MixedOptimizer(_with_groups_of_experts(scenario, groups), scenario, classes)
    optimizer.defaults["lr"] = groups[0]["lr"]
    return optimizer


def _with_groups_of_experts(scenario: Scenario, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The engine makes them for an optimizer in its config, and a script for its own."""
    return experts.split_groups(groups) if has_experts(scenario) else groups
