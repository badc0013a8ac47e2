"""Finds the objects that keep training state and descend from no class of torch's, so that no hook saw them made."""

from __future__ import annotations

import gc
import re
from collections.abc import Mapping
from typing import Any

import torch

from harness.engines.torch.capture import saved_fields

_NAME_OF_AN_AVERAGE = re.compile(r"EMA|Ema(?![a-z])|MovingAverage")
# By name, since a whole trainer may have an optimizer, a `step` and a `state_dict` that communicates.
_NAME_OF_A_SCHEDULER = re.compile(r"Schedul|LR$|Warm[uU]p|Noam")
# Where an average puts the model's own weights during an evaluation.
_NAME_OF_A_BACKUP = re.compile(r"backup|original|collected|stored|temp|tmp|cache")


def stateful_objects() -> list[Any]:
    """In no order."""
    objects = gc.get_objects()
    kinds = {id(type(own)): type(own) for own in objects}  # by id: a metaclass may make a class unhashable
    stateful = {key for key, kind in kinds.items() if _is_stateful(kind)}
    return [own for own in objects if id(type(own)) in stateful]


def is_wrapper(own: Any) -> bool:
    """Of an optimizer, with state of its own, as Lookahead has its slow weights."""
    wraps = any(isinstance(part, torch.optim.Optimizer) for part in vars(own).values())
    return wraps and isinstance(vars(own).get("state"), Mapping)


def is_scheduler(own: Any) -> bool:
    has_optimizer = isinstance(vars(own).get("optimizer"), torch.optim.Optimizer)
    return has_optimizer and hasattr(own, "state_dict") and bool(_NAME_OF_A_SCHEDULER.search(type(own).__name__))


def is_average(own: Any) -> bool:
    return bool(_NAME_OF_AN_AVERAGE.search(type(own).__name__))


def kept_by_an_average(own: Any) -> dict[str, Any]:
    """One that is never saved has no `state_dict`. Then its tensors count, but for a single number: that is a meter."""
    if hasattr(own, "state_dict"):
        return saved_fields(own)
    return {
        name: value for name, value in vars(own).items() if _are_weights(value) and not _NAME_OF_A_BACKUP.search(name)
    }


def _are_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    items = value if isinstance(value, list) else [value]
    return all(map(torch.is_tensor, items)) and sum(item.numel() for item in items) > 1


def _is_stateful(kind: type) -> bool:
    # Not `hasattr`: some classes import a package, or raise, when they are asked for an attribute.
    bases = type.__getattribute__(kind, "__mro__")
    is_an_average = _NAME_OF_AN_AVERAGE.search(type.__getattribute__(kind, "__name__"))
    if torch.nn.Module in bases or not (is_an_average or any("state_dict" in vars(base) for base in bases)):
        return False
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__)
