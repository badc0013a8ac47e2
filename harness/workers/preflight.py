"""Finds the mistakes that only torch can show, before any rank starts. Runs in a worker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from harness.checks import KINDS
from harness.engines.deepspeed.ops import missing_ops
from harness.engines.deepspeed.platform import describe
from harness.engines.torch.support import require_support
from harness.lookup import look_up, search_beside
from harness.reference.schedule import Schedule
from harness.scenario.capacity import Machine, Size, declared_size, require_room
from harness.scenario.models import Custom
from harness.scenario.parallel_rules import check_experts
from harness.scenario.parameters import Parameter, declared_parameters, frozen_groups
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath
from harness.stages import stage
from harness.state.values import parts_of
from harness.workers import measuring
from harness.workers.orders import Inspection
from harness.workload.blame import blamed_on
from harness.workload.experts import routed_layers
from harness.workload.optimizers import build_optimizer, full_options
from harness.workload.tasks import Task, describe_parameters


def inspect_all(scenarios: list[Scenario], folder: Path, machine: Machine) -> Inspection:
    """`scenarios` share one folder, and so may share the user's modules."""
    search_beside(folder)
    problems, frozen = {}, {}
    for index, scenario in enumerate(scenarios):
        try:
            with stage("trying the scenario", "input"):
                frozen[index] = frozen_groups(scenario, _try(scenario, folder, machine))
        except Problem as problem:
            problems[index] = (problem.keys, problem.cause)
    ops = sorted({name for scenario in scenarios for name in missing_ops(scenario)})
    return Inspection(describe(), problems, ops, frozen)


def _try(scenario: Scenario, folder: Path, machine: Machine) -> list[Parameter]:
    """Returns the model's parameters."""
    if not any(KINDS[name].phases(scenario) for name in scenario.checks):
        raise Problem(("checks",), f"these phases give {' and '.join(scenario.checks)} nothing to compare")
    for index, group in enumerate(scenario.optimizer):
        with blamed_on("optimizer", index):
            full_options(scenario, group)
        if ":" in group.type and "reference" in scenario.checks:
            _require_state_in_reach(scenario, index)
    with blamed_on("scheduler"):
        Schedule(scenario).options(scenario.last_step)
    if scenario.setup:
        with blamed_on("setup"):
            look_up(scenario.setup)
    if (declared := declared_parameters(scenario.model)) is not None:
        _require_room(declared_size(scenario), Task(scenario, folder), folder, None, machine)
        return declared
    is_custom = isinstance(scenario.model, Custom)
    with blamed_on("model", "build" if is_custom else "config"):
        task = Task(scenario, folder)
        model = measuring.build_if_it_fits(task, machine)
    parameters = describe_parameters(model)
    _require_room(Size.of(scenario, parameters), task, folder, model, machine)
    heads = task.hf and getattr(task.hf.config, "num_attention_heads", None)
    for index, phase in enumerate(scenario.phases):
        if isinstance(heads, int) and heads % phase.tp:
            raise Problem(("phases", index, "tp"), f"{heads} heads cannot be divided among {phase.tp} TP ranks")
        if phase.sp > 1:
            _require_fit_for_ulysses(model, phase.sp, ("phases", index, "sp"))
    if layers := list(routed_layers(model).values()):
        check_experts(scenario, parameters, layers[0].width)
    require_support(scenario, model)
    with blamed_on("model", "batch" if is_custom else "config"):
        batch = task.micro_batches(1, scenario.phases[0])[0][0]
    with blamed_on("model"):
        loss = task.loss(model, tuple(column.float() if column.is_floating_point() else column for column in batch))
        if getattr(loss, "ndim", None) != 0 or not loss.requires_grad:
            raise TypeError("forward(*batch) must return the mean loss, as a tensor of no dimensions")
    return parameters


def _require_fit_for_ulysses(model: Any, sp: int, keys: KeyPath) -> None:
    config = model.config.get_text_config()
    has_interface = getattr(model, "_supports_sdpa", False) and getattr(model, "_supports_attention_backend", False)
    if not (has_interface and getattr(config, "num_key_value_heads", None)):
        needs = "num_key_value_heads, and sdpa behind Transformers' attention interface"
        raise Problem(keys, f"Ulysses needs a model with {needs}, which {config.model_type} is not")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % sp or (kv_heads % sp and sp % kv_heads):
        raise Problem(keys, f"{heads} heads with {kv_heads} KV heads cannot be divided among {sp} SP ranks")


def _require_room(size: Size, task: Task, folder: Path, model: torch.nn.Module | None, machine: Machine) -> None:
    require_room(task.scenario, size, machine)  # before a model is built to measure the batch on
    require_room(task.scenario, measuring.with_batch(size, task, folder, model), machine)


def _require_state_in_reach(scenario: Scenario, index: int) -> None:
    """The reference steps from the state that was captured, which it puts back into the optimizer's `state`."""
    group, weight = scenario.optimizer[index], torch.nn.Parameter(torch.ones(2, 2))
    try:
        optimizer = build_optimizer(scenario, group, [weight])
        for _ in range(2):
            weight.grad = torch.eye(2)
            optimizer.step()
        held = _tensors_in(optimizer.state.get(weight, {}))
        saved = [_tensors_in(state) for state in optimizer.state_dict()["state"].values()]
    except Exception:  # it may need a device or a process group, and the ranks will report any other cause
        return
    if outside := sorted(name for tensors in saved for address, name in tensors.items() if address not in held):
        raise Problem(
            ("optimizer", index, "type"),
            f"{group.type} keeps its state {outside[0]!r} outside its `state`; the reference cannot step it, but "
            "'checks: [convert, restore, continue]' compare it",
        )


def _tensors_in(state: dict[Any, Any]) -> dict[int, str]:
    """Their names, by address."""
    parts = (part for key, value in state.items() for part in parts_of(str(key), value))
    return {value.data_ptr(): name for name, value in parts if isinstance(value, torch.Tensor)}
