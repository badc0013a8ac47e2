"""Compares two checkpoints of which at least one is DCP or safetensors, or was converted from that."""

from __future__ import annotations

import functools
import os
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.dcp import front_ends, options, schedules
from harness.formats.dcp.groups import scheduler_for
from harness.formats.dcp.nesting import Items, dotted, flatten
from harness.formats.diffing import copies, trees
from harness.formats.diffing.closeness import CLIENT
from harness.formats.diffing.loose_files import compare_loose_files
from harness.formats.diffing.notes import listed
from harness.formats.diffing.side import Side, files_under
from harness.formats.diffing.training_state import compare_entry
from harness.formats.exports import FILE_LIST
from harness.formats.files.changes import Watch
from harness.formats.files.lazy import Lazy, value_of
from harness.formats.files.stand_ins import as_saved
from harness.formats.files.stored import same_bytes
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.leaving import run_state
from harness.formats.reading import open_keyed
from harness.formats.run_state import RunState
from harness.formats.stamps import converted_from
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.compare import compare_values, key_differences
from harness.state.names import FROZEN, MASTER, Key
from harness.state.values import plain


class AnySide:
    """Like `Side`, for a checkpoint of any kind."""

    def __init__(self, path: str | os.PathLike[str], strict: bool, watch: Watch) -> None:
        self.given, self.watch = Path(path), watch
        keyed = open_keyed(self.given, strict, watch)
        self.deepspeed = None if keyed else Side(path, strict, watch)
        self.checkpoint = keyed or self.deepspeed.checkpoint  # type: ignore[union-attr]

    @functools.cached_property
    def state(self) -> RunState:
        return run_state(self.checkpoint)

    @property
    def kind(self) -> tuple[str, bool, bool]:
        """Two checkpoints of one kind have a place for the same things."""
        keying = self.checkpoint.keying if isinstance(self.checkpoint, KeyedCheckpoint) else None
        is_converted = bool(converted_from(self.checkpoint.header))
        return self.checkpoint.kind, bool(keying and keying.is_accelerates), is_converted

    def client_items(self, other: AnySide) -> Items:
        """With its count of steps, if the other has that among the script's own items."""
        count = self.checkpoint.step_item() if isinstance(self.checkpoint, KeyedCheckpoint) else {}
        return {path: item for path, item in count.items() if path in other.state.client} | self.state.client

    def loose_files(self) -> dict[str, Path]:
        """Those in it or beside it that hold none of `state`."""
        folder, known = self.checkpoint.folder, set(self.checkpoint.files)
        if not self.deepspeed:
            inside = [] if self.given.is_file() else files_under(folder)
            return {name: folder / name for name in inside if name != FILE_LIST and folder / name not in known}
        files = {f"{folder.name}/{name}": folder / name for name in self.deepspeed.other_files()}
        around = self.given if self.given != folder else self.state.beside
        return files | front_ends.entries_beside(around, folder)


def compare_across(expected: AnySide, actual: AnySide, pool: Executor) -> Comparison:
    deepspeeds = [side.deepspeed for side in (expected, actual) if side.deepspeed]
    for check in [pool.submit(check) for side in deepspeeds for check in side.checks()]:
        check.result()
    for side in (expected, actual):
        if side.checkpoint.is_unnamed:
            raise CheckpointError(side.checkpoint.immovable)
    comparison = _compare_weights(expected, actual, pool)
    comparison.add(_compare_optimizers(expected, actual, pool))
    comparison.add(_compare_progress(expected, actual))
    comparison.add(_compare_items("<module>", expected, actual, expected.state.extra_states, actual.state.extra_states))
    clients = expected.client_items(actual), actual.client_items(expected)
    comparison.add(_compare_items(CLIENT, expected, actual, *clients))
    for own in deepspeeds:
        comparison.add(copies.check_copies(own))
        comparison.not_compared.append(
            f"the config, loss scaler, other counters, working weights and ranks' own records in {own.given}: "
            "only a run under DeepSpeed has them"
        )
    files = expected.loose_files(), actual.loose_files()
    for side, held in zip((expected, actual), files, strict=True):
        if _are_regrouped(expected, actual) and (scheduler := front_ends.scheduler_file(side.state.beside)):
            held.pop(scheduler.name, None)  # it has been compared, group for group
    expected.watch.add(file for own in files for file in own.values())
    one_layout = expected.kind == actual.kind and expected.checkpoint.dp == actual.checkpoint.dp
    comparison.add(compare_loose_files(*files, expected.kind == actual.kind, one_layout))
    return comparison


def _compare_weights(expected: AnySide, actual: AnySide, pool: Executor) -> Comparison:
    """By name alone, since DCP does not say which tensors are frozen, are buffers or are tied."""
    sides, keyed = (expected.state, actual.state), []
    trained = {name for state in sides for name, role in state.roles.items() if role == MASTER}
    for state in sides:
        weights = state.module().items()
        keyed.append({(name, MASTER if name in trained else FROZEN): own for name, own in weights if own.numel()})
    comparison = _compare_states(keyed[0], keyed[1], pool)
    if all(state.knows_roles for state in sides):
        shared = expected.state.roles.keys() & actual.state.roles.keys()
        described = [{"ties": state.ties, "roles": {name: state.roles[name] for name in shared}} for state in sides]
        comparison.differences += trees.differences("<module>", *described)
    elif any(set(state.roles.values()) != {MASTER} or state.ties for state in sides):
        comparison.not_compared.append("which untrained tensors are frozen, buffers or tied: DCP does not record it")
    empty = [{name: list(own.shape) for name, own in state.module().items() if not own.numel()} for state in sides]
    comparison.differences += trees.differences("<module>", *empty)
    return comparison


def _compare_states(expected: dict[Key, Any], actual: dict[Key, Any], pool: Executor) -> Comparison:
    comparison, shared = Comparison(differences=key_differences(expected, actual)), [k for k in expected if k in actual]
    are_same = pool.map(lambda key: _same_bits(key, expected[key], actual[key]), shared)
    for key, is_same in zip(shared, list(are_same), strict=True):
        if is_same:
            comparison.elements += expected[key].numel()
        else:
            comparison.add(compare_entry(key, lambda own: value_of(expected[own]), lambda own: value_of(actual[own])))
    return comparison


def _same_bits(key: Key, first: Any, second: Any) -> bool:
    if not isinstance(first, Lazy) or not isinstance(second, Lazy) or first.shape != second.shape:
        return False
    return same_bytes(first.parts(), second.parts(), reject_nan=key[1] != FROZEN)


def _compare_optimizers(expected: AnySide, actual: AnySide, pool: Executor) -> Comparison:
    first, second = expected.state, actual.state
    if bool(first.groups) != bool(second.groups):
        return Comparison(differences=[Difference(names.OPTIMIZER, "state", "missing" if first.groups else "extra")])
    states = [
        state.states
        | {
            (name, dotted((key, *path))): item
            for (name, key), items in state.whole_states.items()
            for path, item in items.items()
        }
        for state in (first, second)
    ]
    comparison = _compare_states(states[0], states[1], pool)
    comparison.add(_compare_groups(expected, actual))
    return comparison


def _are_regrouped(expected: AnySide, actual: AnySide) -> bool:
    """DeepSpeed drops an empty group, and the optimizer in its config has one where Trainer's has two."""
    counts = {len(side.state.groups) for side in (expected, actual)}
    return len(counts) > 1 and 0 not in counts and bool(expected.deepspeed or actual.deepspeed)


def _paired_groups(first: RunState, second: RunState) -> list[tuple[int, int]]:
    """Those that have a member in common."""
    others = {name: index for index, members in enumerate(second.members) for name in members}
    pairs = ((index, others[name]) for index, members in enumerate(first.members) for name in members if name in others)
    return list(dict.fromkeys(pairs))


def _compare_groups(expected: AnySide, actual: AnySide) -> Comparison:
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
    if _are_regrouped(expected, actual):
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
    elif _are_regrouped(expected, actual):
        pairs = _paired_groups(*sides)
        schedulers = [scheduler_for(state, [pair[side] for pair in pairs]) for side, state in enumerate(sides)]
    fields = (
        {dotted(path): value_of(item) for path, item in flatten(as_saved(own or {})).items()} for own in schedulers
    )
    comparison = _compare_fields(names.SCHEDULER, *fields)
    comparison.not_compared += not_compared
    return comparison


def _compare_progress(expected: AnySide, actual: AnySide) -> Comparison:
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


def _compare_items(owner: str, expected: AnySide, actual: AnySide, first: Items, second: Items) -> Comparison:
    comparison = Comparison()
    ours, theirs = ({dotted(path): item for path, item in items.items()} for items in (first, second))
    for key in filter(theirs.__contains__, ours):
        if _same_bits((key, FROZEN), ours[key], theirs[key]):
            comparison.elements += ours[key].numel()
        else:
            comparison.differences += trees.differences(owner, {key: value_of(ours[key])}, {key: value_of(theirs[key])})
    for side, own, other, kind in ((expected, ours, theirs, "missing"), (actual, theirs, ours, "extra")):
        alone = [key for key in own if key not in other]
        if alone and owner == CLIENT and expected.kind != actual.kind:
            comparison.not_compared.append(
                f"{listed(alone)} in {side.given}: the other is of another kind, and lacks it"
            )
        else:
            comparison.differences += [Difference(owner, key, kind) for key in alone]  # type: ignore[arg-type]
    return comparison
