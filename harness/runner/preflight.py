"""Finds the mistakes that only torch can show, before any rank starts. Runs in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.engine.ops import missing_ops
from harness.engine.platform import describe
from harness.reference.schedule import Schedule
from harness.scenario.parameters import assign_groups
from harness.scenario.problems import Problem
from harness.scenario.schema import Custom, HuggingFace, Scenario
from harness.stages import stage
from harness.workload.lookup import look_up, search_beside
from harness.workload.optimizers import full_options
from harness.workload.tasks import Task, describe_parameters


def inspect_all(rank: int, scenarios: list[Scenario], folder: Path) -> dict[str, Any]:
    """`scenarios` share one folder, and so may share the user's modules."""
    search_beside(folder)
    problems = {}
    for index, scenario in enumerate(scenarios):
        try:
            with stage("trying the scenario", "input"):
                _try(scenario, folder)
        except Problem as problem:
            problems[index] = (problem.keys, problem.cause)
    ops = sorted({name for scenario in scenarios for name in missing_ops(scenario)})
    return {"environment": describe(), "problems": problems, "ops": ops}


def _try(scenario: Scenario, folder: Path) -> None:
    for index, group in enumerate(scenario.optimizer):
        with _blamed_on("optimizer", index):
            full_options(scenario, group)
    with _blamed_on("scheduler"):
        Schedule(scenario).options(scenario.steps_before(len(scenario.phases)))
    if scenario.setup:
        with _blamed_on("setup"):
            look_up(scenario.setup)
    if not isinstance(scenario.model, HuggingFace | Custom):
        return
    is_custom = isinstance(scenario.model, Custom)
    with _blamed_on("model", "build" if is_custom else "config"):
        task = Task(scenario, folder)
        model = task.build_model(0)
    assign_groups(scenario, describe_parameters(model))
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


@contextlib.contextmanager
def _blamed_on(*keys: Any) -> Iterator[None]:
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        raise Problem(keys, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}") from error
