"""Saves and loads through torch.distributed.checkpoint, by the recipe in its documentation.

That recipe cannot serve four kinds of run. Each has a departure here, and a note that tells the user of it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dicts

from harness.scenario.loads import LoadOptions

MODEL, OPTIMIZER, SCHEDULER, STEP = "model", "optim", "scheduler", "step"
NOT_STEPPED = (
    "the optimizer had no state at the save, and the harness kept get_state_dict from stepping it to make some; "
    "a script must do the same"
)


def save(folder: Path, module: nn.Module, optimizer: Any, scheduler: Any, steps: int) -> None:
    with _kept_from_stepping(optimizer):
        model_state, optimizer_state = dicts.get_state_dict(module, optimizer)
    state = {MODEL: model_state, OPTIMIZER: optimizer_state, STEP: steps}
    if scheduler is not None:
        state[SCHEDULER] = scheduler.state_dict()
    # By default each buffer comes from whichever rank has least to write, and BatchNorm's differ between ranks.
    dcp.save(state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))


def load(folder: Path, module: nn.Module, optimizer: Any, scheduler: Any, what: LoadOptions, notes: list[str]) -> int:
    """Returns the count of steps. Adds to `notes`."""
    state: dict[str, Any] = {}
    if what.takes_optimizer:
        state[MODEL], state[OPTIMIZER] = dicts.get_state_dict(module, optimizer)
        notes += _ask_for_no_absent_state(state[OPTIMIZER], folder)
    else:
        state[MODEL] = dicts.get_model_state_dict(module)
    if scheduler is not None and what.takes_scheduler:
        state[SCHEDULER] = _keyed_by_text(scheduler.state_dict())
        if fields := [name for name, own in scheduler.state_dict().items() if _has_other_keys(own)]:
            notes.append(
                f"DCP turns the keys in the scheduler's {fields[0]} into text, and the harness turned them back; "
                "a script must do the same"
            )
    if not what.module_only:
        state[STEP] = 0
    dcp.load(state, checkpoint_id=folder)
    if OPTIMIZER in state:
        dicts.set_state_dict(module, optimizer, model_state_dict=state[MODEL], optim_state_dict=state[OPTIMIZER])
    else:
        dicts.set_model_state_dict(module, state[MODEL])
    if SCHEDULER in state:
        scheduler.load_state_dict(_keyed_like(scheduler.state_dict(), state[SCHEDULER]))
    return state.get(STEP, 0)


@contextlib.contextmanager
def _kept_from_stepping(optimizer: Any) -> Iterator[None]:
    """`get_state_dict` steps an optimizer that has no state, unless it finds a gradient."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is None]
    marked = [] if optimizer.state else weights[:1]
    for weight in marked:
        weight.grad = torch.zeros_like(weight)
    try:
        yield
    finally:
        for weight in marked:
            weight.grad = None


def _ask_for_no_absent_state(template: dict[str, Any], folder: Path) -> list[str]:
    """A parameter that has never had a gradient has no state. The template gives it one, and the load would raise."""
    paths = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
    saved = {path[2] for path in paths if path[:2] == (OPTIMIZER, "state") and len(path) > 2}
    absent = [name for group in template["param_groups"] for name in group["params"] if name not in saved]
    if not (absent and template["state"]):
        return []
    template["state"] |= {name: {} for name in absent}
    return [
        f"the save has no optimizer state for {absent[0]}, so the harness left that out of the template; "
        "torch's own recipe raises there"
    ]


def _has_other_keys(value: Any) -> bool:
    return isinstance(value, dict) and not all(isinstance(key, str) for key in value)


def _keyed_by_text(value: Any) -> Any:
    """Or the load would put `"3"` beside MultiStepLR's milestone 3, and the next save would raise."""
    if isinstance(value, dict):
        return {str(key): _keyed_by_text(own) for key, own in value.items()}
    return list(map(_keyed_by_text, value)) if isinstance(value, list) else value


def _keyed_like(template: Any, loaded: Any) -> Any:
    if isinstance(template, list) and any(isinstance(own, dict) for own in template):
        return [_keyed_like(*pair) for pair in zip(template, loaded, strict=True)]
    if not isinstance(template, dict):
        return loaded
    result = copy.copy(template)
    for key, own in template.items():
        result[key] = _keyed_like(own, loaded[str(key)])
    return result
