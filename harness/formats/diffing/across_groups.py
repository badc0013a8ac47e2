"""Compares the groups, the scheduler and the step of two checkpoints that two engines may have saved."""

from __future__ import annotations

from typing import Any

from harness.formats.dcp import options, schedules
from harness.formats.dcp.groups import scheduler_for
from harness.formats.dcp.nesting import dotted, flatten
from harness.formats.diffing import trees
from harness.formats.diffing.any_side import AnySide
from harness.formats.diffing.notes import listed
from harness.formats.files.lazy import value_of
from harness.formats.files.stand_ins import as_saved
from harness.formats.run_state import RunState
from harness.results import Comparison
from harness.state import names
from harness.state.compare import compare_values, key_differences
from harness.state.values import plain


def are_regrouped(expected: AnySide, actual: AnySide) -> bool:
    """DeepSpeed drops an empty group, and the optimizer in its config has one where Trainer's has two."""
    counts = {len(side.state.groups) for side in (expected, actual)}
    return len(counts) > 1 and 0 not in counts and bool(expected.deepspeed or actual.deepspeed)


def _paired_groups(first: RunState, second: RunState) -> list[tuple[int, int]]:
    """Those that have a member in common."""
    others = {name: index for index, members in enumerate(second.members) for name in members}
    pairs = ((index, others[name]) for index, members in enumerate(first.members) for name in members if name in others)
    return list(dict.fromkeys(pairs))


def compare_groups(expected: AnySide, actual: AnySide) -> Comparison:
    sides, comparison = (expected.state, actual.state), Comparison()
    first, second = ({name: index for index, own in enumerate(state.members) for name in own} for state in sides)
    having = {name for state in sides for name, _ in (*state.states, *state.whole_states)}
    idle = {name for name in first.keys() ^ second.keys() if having and name not in having}
    if idle and (expected.deepspeed or actual.deepspeed or not all(state.knows_groups for state in sides)):
        comparison.not_compared.append(
            f"the group of {listed(sorted(idle))}: it has no state, and only one optimizer was given it"
        )
        first, second = ({name: own for name, own in groups.items() if name not in idle} for groups in (first, second))
    comparison.differences += key_differences(*({(name, names.GROUP): 0 for name in own} for own in (first, second)))
    pairs = _paired_groups(*sides)
    if are_regrouped(expected, actual):
        comparison.not_compared.append(
            f"the groups' numbers: one optimizer has {len(sides[0].groups)} and the other {len(sides[1].groups)}, so "
            "each parameter's options are compared"
        )
    elif all(state.knows_groups for state in sides):
        for name in filter(second.__contains__, first):
            comparison.add(compare_values((name, names.GROUP), first[name], second[name]))
        counts = [len(state.groups) for state in sides]
        pairs = [(index, index) for index in range(min(counts))]
        comparison.differences += trees.differences(names.OPTIMIZER, *({"groups": count} for count in counts))
    else:
        comparison.not_compared.append("the groups' numbers: a flattened optimizer has only each parameter's options")
    unused = {"initial_lr": None} if _have_unlike_schedulers(*sides) else {}
    for one, other in pairs:
        both = sides[0].groups[one] | unused, sides[1].groups[other] | unused
        comparison.add(_compare_options(names.group_name(one), *both))
    return comparison


def _compare_options(owner: str, expected: dict[str, Any], actual: dict[str, Any]) -> Comparison:
    both = expected | actual
    neutral = sorted(name for name in expected.keys() ^ actual.keys() if options.is_neutral(name, both[name]))
    comparison = _compare_fields(
        owner, *({k: v for k, v in own.items() if k not in neutral} for own in (expected, actual))
    )
    if neutral:
        comparison.not_compared.append(f"the options {listed(neutral)}: only one of the two optimizers has them")
    return comparison


def _compare_fields(owner: str, expected: dict[str, Any], actual: dict[str, Any]) -> Comparison:
    first, second = ({(owner, key): plain(as_saved(value)) for key, value in own.items()} for own in (expected, actual))
    comparison = Comparison(differences=key_differences(first, second))
    for key in filter(second.__contains__, first):
        comparison.add(compare_values(key, first[key], second[key]))
    return comparison


def _have_unlike_schedulers(*sides: RunState) -> bool:
    return all(state.scheduler for state in sides) and len({schedules.is_deepspeeds(s.scheduler) for s in sides}) > 1


def _compare_schedulers(expected: AnySide, actual: AnySide) -> Comparison:
    """Flattened, since DCP loses an empty dict."""
    sides, not_compared = (expected.state, actual.state), []
    schedulers = [state.scheduler for state in sides]
    if _have_unlike_schedulers(*sides):
        schedulers = [{"last_epoch": schedules.steps_taken(own or {})} for own in schedulers]
        not_compared.append("initial_lr and the scheduler, but for its step: one is DeepSpeed's and the other torch's")
    elif expected.kind != actual.kind and all(schedulers) and any(map(schedules.has_only_its_step, schedulers)):
        schedulers = [{"last_epoch": schedules.steps_taken(own or {})} for own in schedulers]
        not_compared.append("the scheduler, but for its step: one of the two saves no more, as torchtitan does")
    elif are_regrouped(expected, actual):
        pairs = _paired_groups(*sides)
        schedulers = [scheduler_for(state, [pair[side] for pair in pairs]) for side, state in enumerate(sides)]
    fields = (
        {dotted(path): value_of(item) for path, item in flatten(as_saved(own or {})).items()} for own in schedulers
    )
    comparison = _compare_fields(names.SCHEDULER, *fields)
    comparison.not_compared += not_compared
    return comparison


def compare_progress(expected: AnySide, actual: AnySide) -> Comparison:
    sides = (expected.state, actual.state)
    if not all(state.groups for state in sides) and any(state.groups for state in sides):
        return Comparison(not_compared=["the step and the scheduler: only one of the two has an optimizer"])
    comparison = _compare_schedulers(expected, actual)
    steps = [{} if state.step is None else {"global_steps": state.step} for state in sides]
    if all(steps) or expected.kind == actual.kind:
        comparison.add(_compare_fields(names.ENGINE, *steps))
    elif any(steps):
        comparison.not_compared.append(f"{names.ENGINE} global_steps: only one of the two records it")
    return comparison
