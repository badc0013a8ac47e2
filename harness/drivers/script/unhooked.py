"""Finds the objects that keep training state and descend from no class of torch's, so that no hook saw them made."""

from __future__ import annotations

import gc
import re
from collections.abc import Mapping
from typing import Any

import torch

_NAME_OF_AN_AVERAGE = re.compile(r"EMA|Ema(?![a-z])|MovingAverage")
# By name, since a whole trainer may have an optimizer, a `step` and a `state_dict` that communicates.
_NAME_OF_A_SCHEDULER = re.compile(r"Schedul|LR$|Warm[uU]p|Noam")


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
    return has_optimizer and bool(_NAME_OF_A_SCHEDULER.search(type(own).__name__))


def is_average(own: Any) -> bool:
    return bool(_NAME_OF_AN_AVERAGE.search(type(own).__name__))


def _is_stateful(kind: type) -> bool:
    # Not `hasattr`: some classes import a package, or raise, when they are asked for an attribute.
    bases = type.__getattribute__(kind, "__mro__")
    if torch.nn.Module in bases or not any("state_dict" in vars(base) for base in bases):
        return False
    return bool(kind.__dictoffset__ and kind.__weakrefoffset__)
