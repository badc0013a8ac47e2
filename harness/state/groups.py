"""Numbers optimizer groups by their members, for engines whose own numbers depend on the layout or on the rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.state import names
from harness.state.compare import compare_values
from harness.state.names import Key, group_name
from harness.state.pieces import Piece
from harness.state.snapshot import Snapshot

# The fields of torch's schedulers that have an entry for each group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")


def _renumbered(key: Key, value: Any, numbers: Sequence[Sequence[int]]) -> Iterator[tuple[Key, Any]]:
    """What stands for an option, or a field of the scheduler, once group i is each of the groups `numbers[i]`."""
    owner, state = key
    if names.is_group(owner):
        yield from (((group_name(number), state), value) for number in numbers[names.group_index(owner)])
    elif owner == names.SCHEDULER:
        yield from (((owner, field), own) for field, own in _scheduler_fields(state, value, numbers))
    else:
        yield key, value


def _scheduler_fields(field: str, value: Any, numbers: Sequence[Sequence[int]]) -> Iterator[tuple[str, Any]]:
    if group := names.group_in((names.SCHEDULER, field)):  # it has been taken apart before
        for number in numbers[names.group_index(group)]:
            yield names.of_group(field.rpartition(" of ")[0], number), value
    elif not isinstance(value, list):
        yield field, value
    elif field.rpartition(".")[2] in _BY_GROUP and len(value) == len(numbers):
        for own_numbers, entry in zip(numbers, value, strict=True):
            yield from ((names.of_group(field, number), entry) for number in own_numbers)
    elif field.endswith("_schedulers") and all(isinstance(inner, dict) for inner in value):
        for index, inner in enumerate(value):
            for name, own in inner.items():
                yield from _scheduler_fields(f"{field}[{index}].{name}", own, numbers)
    else:
        yield field, value


def in_groups(pieces: list[Piece], numbers: Sequence[int]) -> list[Piece]:
    """One rank's pieces, once its group i is group `numbers[i]`. Those of groups that fall together become copies."""
    singly = [[number] for number in numbers]
    return [
        piece._replace(key=key, value=numbers[value] if key[1] == names.GROUP else value)
        for piece in pieces
        for key, value in _renumbered(piece.key, piece.value, singly)
    ]


def numbered_like(state: Snapshot, model: Snapshot) -> Snapshot:
    """Each parameter takes the group that it has in `model`, and brings the options of its own group there.

    Options that meet so must agree. A group that has no member in `model` gets a number of its own. The scheduler's
    lists are taken apart, so give `model` the same treatment unless that has been done.
    """
    own_groups = {key: index for key, index in state.values.items() if key[1] == names.GROUP}
    found: dict[int, set[int]] = defaultdict(set)
    for key, index in own_groups.items():
        if key in model.values:
            found[index].add(model.values[key])
    numbers = [sorted(found[index]) or [group_count(model) + index] for index in range(group_count(state))]
    result = replace(state, values={}, conflicts=list(state.conflicts))
    for old_key, old_value in state.values.items():
        for key, value in _renumbered(old_key, old_value, numbers):
            if key in result.values:
                apart = compare_values(key, result.values[key], value).differences
                result.conflicts += [replace(difference, kind="copies") for difference in apart]
            else:
                result.values[key] = value
    result.values |= {key: model.values.get(key, numbers[index][0]) for key, index in own_groups.items()}
    return result


def group_count(state: Snapshot) -> int:
    indices = [names.group_index(owner) for owner, _ in state.values if names.is_group(owner)]
    indices += [index for (_, kind), index in state.values.items() if kind == names.GROUP]
    return max(indices, default=-1) + 1
