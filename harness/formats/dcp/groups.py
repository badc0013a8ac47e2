"""One script does not have the same groups under each engine, and a load fails unless they are those that it has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.formats.contents import Checkpoint
from harness.formats.dcp import front_ends
from harness.formats.group_lists import for_groups
from harness.formats.run_state import RunState
from harness.scenario.settings import setting

LOST_BY_FLATTENING = (
    "a flattened optimizer does not record its groups, so parameters with equal options are taken to share one"
)


def for_trainer(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> RunState:
    """Trainer builds a group with decay and one without. Under DeepSpeed there may be only one."""
    if len(state.groups) != 1:
        return state
    (options,), (members,) = state.groups, state.members
    second = [name for name in members if _may_be_undecayed(name, state.weights[name].shape)]
    if not second:  # DeepSpeed has dropped the empty one, as it does with LoRA
        groups = [options, options | {"weight_decay": 0.0}]
        notes.append(
            "an empty second group is added, as Trainer's own optimizer has one. If the script builds the optimizer, "
            "pass --keys trainer,same-groups"
        )
    elif setting(checkpoint.header, "ds_config.optimizer.type"):
        groups = [options, options]
        notes.append(
            "the optimizer in DeepSpeed's config had one group, and Trainer's has two. Both get its options, so "
            "biases and norms decay as they did under DeepSpeed"
        )
    else:  # the script built its own optimizer, and will do so again
        return state
    first = [name for name in members if name not in second]
    return replace(state, groups=groups, members=[first, second], scheduler=scheduler_for(state, [0, 0]))


def _may_be_undecayed(name: str, shape: tuple[int, ...]) -> bool:
    """It may say so of too many: torch finds a saved group's place by the last of its members."""
    may_be_a_norms = len(shape) == 1 and name.endswith(".weight") and "lora_magnitude_vector" not in name
    return "bias" in name or "norm" in name.lower() or may_be_a_norms


def without_empty_groups(state: RunState, notes: list[str]) -> RunState:
    """DeepSpeed drops them, and its loader takes the groups by position."""
    kept = [index for index, members in enumerate(state.members) if members]
    if len(kept) == len(state.groups):
        return state
    if file := front_ends.scheduler_file(state.beside):
        empty = next(index for index in range(len(state.groups)) if index not in kept)
        notes.append(
            f"group {empty} is empty, and DeepSpeed drops it. {file} still has a rate for it, on which the resume "
            f"will stop: take entry {empty} out of each list in that file"
        )
    groups, members = [state.groups[index] for index in kept], [state.members[index] for index in kept]
    return replace(state, groups=groups, members=members, scheduler=scheduler_for(state, kept))


def scheduler_for(state: RunState, groups: list[int]) -> dict[str, Any] | None:
    """The scheduler with its values for those groups. One whose lists are not of all the groups is left as it is."""
    scheduler = state.scheduler
    if not scheduler or len(scheduler.get("base_lrs", state.groups)) != len(state.groups):
        return scheduler
    try:
        return for_groups(scheduler, groups)
    except LookupError:
        return scheduler
