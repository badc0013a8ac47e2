"""Compares two states of a user's script, of which one is DeepSpeed's and the other torch's.

No scenario says what the script asked for, and no reference checks its steps. So less is set aside than in `crossing`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.checks.evidence import ACROSS_ENGINES
from harness.checks.kept_in_fp32 import bring_to_one_type
from harness.checks.kind import with_remark
from harness.engines.crossing import KERNEL, ONE_ENGINE, compare_the_rest, is_deepspeeds_own
from harness.engines.torch.capture import CALLS_OF_A_SCHEDULER
from harness.formats.dcp import options, schedules
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.compare import compare_snapshots, compare_values
from harness.state.groups import numbered_like
from harness.state.names import Key
from harness.state.snapshot import Snapshot

_LABEL = "name"  # which DeepSpeed gives a group
_LISTS_OF_A_LAMBDA_LR = ("base_lrs", "_last_lr", "lr_lambdas")


def compare_scripts(saved: Snapshot, loaded: Snapshot) -> Comparison:
    stale = [found for state in (saved, loaded) for found in _stale_working_weights(state)]
    saved, loaded = _grouped_alike(*(_for_either_engine(state) for state in (saved, loaded)))
    not_compared = bring_to_one_type(saved.values, loaded.values) + _bring_to_one_scheduler(saved, loaded)
    both, aside = saved.values | loaded.values, {}
    for key, value in both.items():
        if names.is_group(key[0]) and key[1] in names.KERNEL_CHOICES:
            aside[key] = KERNEL
        elif (key not in saved.values or key not in loaded.values) and _may_be_one_sided(key, value):
            aside[key] = ONE_ENGINE
    comparison = compare_the_rest(saved, loaded, aside, compare_snapshots)
    comparison.differences += stale
    comparison.not_compared += not_compared
    return comparison


def _may_be_one_sided(key: Key, value: Any) -> bool:
    if names.is_group(key[0]):
        return key[1] == _LABEL or options.is_neutral(key[1], value)
    return is_deepspeeds_own(key)


def _stale_working_weights(state: Snapshot) -> list[Difference]:
    """Only DeepSpeed keeps working weights. They must be its master weights, rounded."""
    differences = []
    for name, kind in state.values:
        if kind == names.WORKING and (name, names.MASTER) in state.values:
            working = state[name, kind]
            found = compare_values((name, kind), state[name, names.MASTER].to(working.dtype), working).differences
            differences += [with_remark(own, "it is not the master weight, rounded") for own in found]
    return differences


def _for_either_engine(state: Snapshot) -> Snapshot:
    """DeepSpeed drops an empty group, and a scheduler that was built before that keeps an entry too many."""
    values, groups = {}, {names.group_index(owner) for owner, _ in state.values} - {None}
    for key, value in state.values.items():
        if key[0] == names.SCHEDULER and key[1] in _LISTS_OF_A_LAMBDA_LR and isinstance(value, list):
            values[key] = value[: len(groups)]
        elif key[1] != names.WORKING and key != (names.SCHEDULER, CALLS_OF_A_SCHEDULER):
            values[key] = value
    return replace(state, values=values)


def _grouped_alike(*states: Snapshot) -> list[Snapshot]:
    """By their members, and without empty groups. The optimizer in a DeepSpeed config has one where Trainer has two."""
    finer = max(states, key=lambda state: len(_groups_with_members(state)))
    kept = _groups_with_members(finer)

    def is_kept(key: Key) -> bool:
        group = names.group_in(key)
        return group is None or names.group_index(group) is None or group in kept

    alike = [numbered_like(state, finer) for state in states]
    return [replace(own, values={key: value for key, value in own.values.items() if is_kept(key)}) for own in alike]


def _groups_with_members(state: Snapshot) -> set[str]:
    return {names.group_name(value) for key, value in state.values.items() if key[1] == names.GROUP}


def _bring_to_one_scheduler(*states: Snapshot) -> list[str]:
    """DeepSpeed's schedulers have no twin in torch. Changes the states, and returns what is then not compared."""
    fields = [state.by_owner().get(names.SCHEDULER, {}) for state in states]
    if not all(fields) or len(set(map(schedules.is_deepspeeds, fields))) == 1:
        return []
    for state, own in zip(states, fields, strict=True):
        state.values = {
            key: value for key, value in state.values.items() if key[0] != names.SCHEDULER and key[1] != "initial_lr"
        }
        state.values[names.SCHEDULER, "last_epoch"] = schedules.steps_taken(own)
    return [f"initial_lr and the scheduler, but for its step,{ACROSS_ENGINES}one is DeepSpeed's and the other torch's"]
