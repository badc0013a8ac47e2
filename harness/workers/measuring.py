"""Finds how large a scenario's model and batch are, without allocating more of them than fits. Runs in a worker."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.scenario.capacity import Machine, Size, require_room
from harness.scenario.models import HuggingFace
from harness.workload.tasks import Batch, Task, describe_parameters

_FEW_ROWS = 256  # so few weigh nothing beside the model
_SAMPLE_ROWS = 8


def build_if_it_fits(task: Task, machine: Machine) -> nn.Module:
    scenario = task.scenario
    if isinstance(scenario.model, HuggingFace):
        with torch.device("meta"):
            require_room(scenario, Size.of(scenario, describe_parameters(task.build_model(0))), machine)
    # A user's function may not work on the meta device, so it is stopped once it has made too much. A parameter takes
    # no memory until it is filled, and may yet be frozen.
    made: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: Any) -> None:
        if not isinstance(parameter, nn.UninitializedParameter):
            made[id(parameter)] = parameter.numel()
            require_room(scenario, Size(0, sum(made.values())), machine)

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        return task.build_model(0)
    finally:
        hook.remove()


def with_batch(size: Size, task: Task, folder: Path, model: nn.Module | None) -> Size:
    """Adds what a row costs, from forward passes over a few. `model` is None if it has not been built."""
    if task.scenario.rows <= _FEW_ROWS:
        return size
    phase = task.scenario.phases[0].model_copy(update={"dp": 1, "accumulate": 1})
    model = task.build_model(0) if model is None else model
    kept = []
    try:
        for rows in (_SAMPLE_ROWS, 2 * _SAMPLE_ROWS):
            sample = Task(task.scenario.model_copy(update={"batch": rows, "precision": "fp32"}), folder)
            ((batch,),) = sample.micro_batches(1, phase)
            kept.append(_kept_for_backward(sample, model, batch))
    except Exception:  # a user's functions may take no other size; if they take none, the real batch will show it
        return size
    row_bytes = sum(column.nbytes for column in batch) / rows
    return replace(size, row_bytes=row_bytes, activation_bytes=(kept[1] - kept[0]) / _SAMPLE_ROWS)


def _kept_for_backward(task: Task, model: nn.Module, batch: Batch) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        task.loss(model, batch)
    return sum(storages.values())
