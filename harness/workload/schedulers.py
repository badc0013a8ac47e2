"""Builds a scenario's scheduler, where it is torch's or the user's."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from harness.lookup import look_up
from harness.scenario.schema import Scheduler

_METHODS = ("step", "state_dict", "load_state_dict")


def build_scheduler(spec: Scheduler, optimizer: Any, ticks: int = 1) -> Any:
    """Transformers' scripts multiply their lengths by the number of `ticks` in a step, and so does this."""
    if not spec.is_imported:
        return getattr(torch.optim.lr_scheduler, spec.type)(optimizer, **spec.options)
    options = {name: value * ticks if _is_length(name, value) else value for name, value in spec.options.items()}
    function = look_up(spec.type)
    if "optimizer" in inspect.signature(function).parameters:  # which `get_scheduler` has in second place
        scheduler = function(optimizer=optimizer, **options)
    else:
        scheduler = function(optimizer, **options)
    for method in _METHODS:
        if not hasattr(scheduler, method):
            raise TypeError(f"{spec.type} must return a scheduler, and a {type(scheduler).__name__} has no {method}()")
    return scheduler


def _is_length(name: str, value: Any) -> bool:
    return name.startswith("num_") and name.endswith("_steps") and isinstance(value, int)
