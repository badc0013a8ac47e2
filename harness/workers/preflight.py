"""Finds the mistakes that only torch can show, before any rank starts. Runs in a worker."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from harness.checks import KINDS
from harness.engines.deepspeed.ops import missing_ops
from harness.engines.deepspeed.platform import describe
from harness.lookup import look_up, search_beside
from harness.reference.schedule import Schedule
from harness.scenario.capacity import Machine, Size, declared_size, require_room
from harness.scenario.models import Custom, HuggingFace
from harness.scenario.parameters import assign_groups
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.stages import stage
from harness.workers import measuring
from harness.workers.orders import Inspection
from harness.workload.optimizers import build_optimizer, full_options
from harness.workload.tasks import Task, describe_parameters


def inspect_all(scenarios: list[Scenario], folder: Path, machine: Machine) -> Inspection:
    """`scenarios` share one folder, and so may share the user's modules."""
    search_beside(folder)
    problems = {}
    for index, scenario in enumerate(scenarios):
        try:
            with stage("trying the scenario", "input"):
                _try(scenario, folder, machine)
        except Problem as problem:
            problems[index] = (problem.keys, problem.cause)
    ops = sorted({name for scenario in scenarios for name in missing_ops(scenario)})
    return Inspection(describe(), problems, ops)


def _try(scenario: Scenario, folder: Path, machine: Machine) -> None:
    if not any(KINDS[name].phases(scenario) for name in scenario.checks):
        raise Problem(("checks",), f"these phases give {' and '.join(scenario.checks)} nothing to compare")
    for index, group in enumerate(scenario.optimizer):
        with _blamed_on("optimizer", index):
            full_options(scenario, group)
        if ":" in group.type:
            _require_readable_state(scenario, index)
    with _blamed_on("scheduler"):
        Schedule(scenario).options(scenario.steps_before(len(scenario.phases)))
    if scenario.setup:
        with _blamed_on("setup"):
            look_up(scenario.setup)
    if not isinstance(scenario.model, HuggingFace | Custom):
        _require_room(declared_size(scenario), Task(scenario, folder), folder, None, machine)
        return
    is_custom = isinstance(scenario.model, Custom)
    with _blamed_on("model", "build" if is_custom else "config"):
        task = Task(scenario, folder)
        model = measuring.build_if_it_fits(task, machine)
    assign_groups(scenario, describe_parameters(model))
    _require_room(Size.of(scenario, describe_parameters(model)), task, folder, model, machine)
    heads = None if is_custom else getattr(task.hf_config, "num_attention_heads", None)
    for index, phase in enumerate(scenario.phases):
        if heads and heads % phase.tp:
            raise Problem(("phases", index, "tp"), f"{heads} heads cannot be divided among {phase.tp} TP ranks")
    with _blamed_on("model", "batch" if is_custom else "config"):
        batch = task.micro_batches(1, scenario.phases[0])[0][0]
    with _blamed_on("model"):
        loss = task.loss(model, tuple(column.float() if column.is_floating_point() else column for column in batch))
        if getattr(loss, "ndim", None) != 0 or not loss.requires_grad:
            raise TypeError("forward(*batch) must return the mean loss, as a tensor of no dimensions")


def _require_room(size: Size, task: Task, folder: Path, model: torch.nn.Module | None, machine: Machine) -> None:
    require_room(task.scenario, size, machine)  # before a model is built to measure the batch on
    require_room(task.scenario, measuring.with_batch(size, task, folder, model), machine)


def _require_readable_state(scenario: Scenario, index: int) -> None:
    """The reference steps from the state that was captured, and cannot put an object together again."""
    group, weight = scenario.optimizer[index], torch.ones(2, 2, requires_grad=True)
    try:
        optimizer = build_optimizer(scenario, group, [weight])
        for _ in range(2):
            weight.grad = torch.eye(2)
            optimizer.step()
        saved = {
            name for state in optimizer.state_dict()["state"].values() if isinstance(state, dict) for name in state
        }
    except Exception:  # it may need a device or a process group, and the ranks will report any other cause
        return
    held = optimizer.state.get(weight, {})
    places = dict.fromkeys(sorted(saved - held.keys(), key=str), "outside its `state`")
    for name, value in held.items():
        if not isinstance(value, torch.Tensor) and not _is_plain_data(value):
            places[name] = f"in a {type(value).__name__}"
    if places:
        name, place = next(iter(places.items()))
        raise Problem(
            ("optimizer", index, "type"),
            f"{group.type} keeps its state {name!r} {place}, and a scenario can check only tensors and plain numbers "
            "in `state`; harness.snapshot compares such state in your own loop",
        )


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, numbers.Number | str)


@contextlib.contextmanager
def _blamed_on(*keys: Any) -> Iterator[None]:
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        raise Problem(keys, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}") from error
