"""Numbers optimizer groups by their members, for engines whose own numbers depend on the layout or on the rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.results import Difference
from harness.state import names
from harness.state.compare import compare_values
from harness.state.names import Key, group_index, group_name
from harness.state.pieces import Piece, assemble, parts_by_rank
from harness.state.snapshot import Snapshot

# The fields of torch's schedulers that have an entry for each group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "base_momentums", "max_momentums")
_OF_EXPERTS = ("moe", "name")  # the options that the engine adds to their groups


def in_groups(pieces: list[Piece], numbers: Sequence[int]) -> list[Piece]:
    """One rank's pieces, once its group i is group `numbers[i]`. Those of groups that fall together become copies."""
    singly = [[number] for number in numbers]
    return [
        piece._replace(key=key, value=numbers[value] if _is_membership(key) else value)
        for piece in pieces
        for key, value in _renumbered(piece.key, piece.value, singly)
    ]


def assemble_by_members(pieces: Iterable[Piece]) -> Snapshot:
    """For ranks that number their groups as they like. Where they hold parts of a model, groups alike become one."""
    by_rank: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_rank[piece.region.rank].append(piece)
    parts = parts_by_rank(piece for own in by_rank.values() for piece in own)
    if not any(parts.values()):
        return assemble(piece for own in by_rank.values() for piece in own)
    known: dict[str, int] = {}
    numbers: dict[tuple[int, ...], list[int]] = {}  # as each part's first rank has them, which the others must match
    joined = []
    for rank, own in by_rank.items():
        of_part = numbers.setdefault(parts[rank], [])
        descriptions = _descriptions(own)
        of_part += [known.setdefault(text, len(known)) for text in descriptions[len(of_part) :]]
        joined += in_groups(own, of_part[: len(descriptions)])
    return replace(assemble(joined), numbers_vary=True)


def numbered_like(state: Snapshot, model: Snapshot) -> Snapshot:
    """Each parameter takes the group that it has in `model`, and brings the options of its own group there.

    Options that meet so must agree. A group that has no member in `model` gets a number of its own. The scheduler's
    lists are taken apart, so give `model` the same treatment unless that has been done.
    """
    own_groups = {key: index for key, index in state.values.items() if _is_membership(key)}
    found: dict[int, set[int]] = defaultdict(set)
    for key, index in own_groups.items():
        if key in model.values:
            found[index].add(model.values[key])
    unused = _group_count(model.values.items())
    numbers = [sorted(found[index]) or [unused + index] for index in range(_group_count(state.values.items()))]
    result = replace(state, values={}, conflicts=list(state.conflicts))
    for old_key, old_value in state.values.items():
        for key, value in _renumbered(old_key, old_value, numbers):
            if key in result.values:
                apart = compare_values(key, result.values[key], value).differences
                result.conflicts += [replace(difference, kind="copies") for difference in apart]
            else:
                result.values[key] = value
    result.conflicts += _one_sided_options(state, numbers)
    result.values |= {key: model.values.get(key, numbers[index][0]) for key, index in own_groups.items()}
    return result


def _one_sided_options(state: Snapshot, numbers: list[list[int]]) -> Iterator[Difference]:
    """Those that some of the groups which meet have, and others lack."""
    options: dict[int, set[str]] = defaultdict(set)
    for owner, option in state.values:
        if (index := group_index(owner)) is not None and option not in _OF_EXPERTS:
            options[index].add(option)
    for number in sorted({number for own in numbers for number in own}):
        meeting = [options[index] for index, own in enumerate(numbers) if number in own]
        for option in sorted(set.union(*meeting) - set.intersection(*meeting)):
            yield Difference(group_name(number), option, kind="copies", expected="a value", actual="missing")


def _descriptions(pieces: list[Piece]) -> list[str]:
    """Of each of one rank's groups: its options and its entries in the scheduler."""
    count = _group_count((piece.key, piece.value) for piece in pieces)
    entries: dict[str | None, list[str]] = defaultdict(list)
    for piece in in_groups(pieces, range(count)):
        if group := names.group_in(piece.key):
            entries[group].append(f"{piece.key[1].removesuffix(group)} {piece.value!r}")
    return [repr(sorted(entries[group_name(index)])) for index in range(count)]


def _renumbered(key: Key, value: Any, numbers: Sequence[Sequence[int]]) -> Iterator[tuple[Key, Any]]:
    """What stands for an option, or a field of the scheduler, once group i is each of the groups `numbers[i]`."""
    owner, state = key
    if (index := group_index(owner)) is not None:
        yield from (((group_name(number), state), value) for number in numbers[index])
    elif owner == names.SCHEDULER:
        yield from (((owner, field), own) for field, own in _scheduler_fields(state, value, numbers))
    else:
        yield key, value


def _scheduler_fields(field: str, value: Any, numbers: Sequence[Sequence[int]]) -> Iterator[tuple[str, Any]]:
    whole, _, group = field.rpartition(" of ")
    if (index := group_index(group)) is not None:  # it has been taken apart before
        yield from ((names.of_group(whole, number), value) for number in numbers[index])
    elif not isinstance(value, list):
        yield field, value
    elif field.rpartition(".")[2] in _BY_GROUP and len(value) == len(numbers):
        for own_numbers, entry in zip(numbers, value, strict=True):
            yield from ((names.of_group(field, number), entry) for number in own_numbers)
    elif field.endswith("_schedulers") and all(isinstance(inner, dict) for inner in value):
        for position, inner in enumerate(value):
            for name, own in inner.items():
                yield from _scheduler_fields(f"{field}[{position}].{name}", own, numbers)
    else:
        yield field, value


def _is_membership(key: Key) -> bool:
    """Of the first model, whose groups are the only ones that are numbered here."""
    return key[1] == names.GROUP and names.SIDE_MODEL not in key[0]


def _group_count(values: Iterable[tuple[Key, Any]]) -> int:
    indices = (value if _is_membership(key) else group_index(key[0]) for key, value in values)
    return max((index for index in indices if index is not None), default=-1) + 1
