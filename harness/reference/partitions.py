"""Checks a group's update, and says so if it fails because the optimizer was handed partitions."""

from __future__ import annotations

from dataclasses import replace

from harness.errors import HarnessError
from harness.optimizers import family_of
from harness.optimizers.group_step import GroupStep, IncompleteState
from harness.results import Comparison, Difference
from harness.state.names import MASTER, OWN_STATES, group_name


def check_update(step: GroupStep, partitioning: str | None) -> None:
    """`partitioning` says how the engine splits what it hands the optimizer, if it does."""
    family = family_of(step.type)
    try:
        family.check_update(step)
    except (IncompleteState, HarnessError):  # a partition's state may be of no use for whole parameters
        if not (partitioning and (consequence := family.in_partitions(step))):
            raise
    else:
        if not (partitioning and _has_failed(step) and (consequence := family.in_partitions(step))):
            return
    group = group_name(step.index)
    weights = [found for found in step.states.differences if found.state == MASTER]
    of_group = Difference(group, "params", expected="whole parameters", actual="partitions")
    first = replace(next(iter(weights), of_group), diagnosis=f"{partitioning}, so {consequence}")
    step.states = Comparison(step.states.elements, [first], step.states.worst)
    step.is_partitions_step, step.warning = True, None


def _has_failed(step: GroupStep) -> bool:
    members = set(step.members)
    held = {key for key in step.after.state.values if key[0] in members and key[1] not in OWN_STATES}
    predicted = {key for key in step.predicted if key[0] in members and key[1] not in OWN_STATES}
    return bool(step.states.differences) or held != predicted
