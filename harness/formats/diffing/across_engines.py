"""Compares two checkpoints of which at least one is DCP or safetensors, or was converted from that."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import Any

from harness.errors import CheckpointError
from harness.formats.dcp import front_ends
from harness.formats.dcp.nesting import Items, dotted
from harness.formats.diffing import copies, trees
from harness.formats.diffing.across_groups import are_regrouped, compare_groups, compare_progress
from harness.formats.diffing.any_side import AnySide
from harness.formats.diffing.closeness import CLIENT
from harness.formats.diffing.loose_files import compare_loose_files
from harness.formats.diffing.notes import listed
from harness.formats.diffing.training_state import compare_entry
from harness.formats.files.lazy import Lazy, value_of
from harness.formats.files.stored import same_bytes
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.compare import key_differences
from harness.state.names import FROZEN, MASTER, Key


def compare_across(expected: AnySide, actual: AnySide, pool: Executor) -> Comparison:
    deepspeeds = [side.deepspeed for side in (expected, actual) if side.deepspeed]
    for check in [pool.submit(check) for side in deepspeeds for check in side.checks()]:
        check.result()
    for side in (expected, actual):
        if side.checkpoint.is_unnamed:
            raise CheckpointError(side.checkpoint.immovable)
    comparison = _compare_weights(expected, actual, pool)
    comparison.add(_compare_optimizers(expected, actual, pool))
    comparison.add(compare_progress(expected, actual))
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
        if are_regrouped(expected, actual) and (scheduler := front_ends.scheduler_file(side.state.beside)):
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
    overlooked = _overlooked(expected, actual) + _overlooked(actual, expected)
    keyed = [{key: own for key, own in weights.items() if key[0] not in overlooked} for weights in keyed]
    comparison = _compare_states(keyed[0], keyed[1], pool)
    if overlooked:
        comparison.not_compared.append(f"{listed(overlooked)}: exclude_frozen_parameters has kept it in only one")
    if all(state.knows_roles for state in sides):
        shared = expected.state.roles.keys() & actual.state.roles.keys()
        described = [{"ties": state.ties, "roles": {name: state.roles[name] for name in shared}} for state in sides]
        comparison.differences += trees.differences("<module>", *described)
    elif any(set(state.roles.values()) != {MASTER} or state.ties for state in sides):
        comparison.not_compared.append("which untrained tensors are frozen, buffers or tied: DCP does not record it")
    empty = [{name: list(own.shape) for name, own in state.module().items() if not own.numel()} for state in sides]
    comparison.differences += trees.differences("<module>", *empty)
    return comparison


def _overlooked(having: AnySide, lacking: AnySide) -> list[str]:
    """`exclude_frozen_parameters` keeps the second name of a tied weight, and an adapter under FSDP2 does not."""
    checkpoint, held = having.checkpoint, lacking.state.module()
    if checkpoint.zero < 2 or checkpoint.header.get("frozen_param_shapes", {}) is not None:
        return []
    return [name for name, role in having.state.roles.items() if role == FROZEN and name not in held]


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
    comparison.add(compare_groups(expected, actual))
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
