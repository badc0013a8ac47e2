"""What one rank holds, and how the ranks' pieces become a snapshot."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from harness.results import Difference
from harness.state.compare import compare_values, same_bits, unlocated
from harness.state.digests import Digest, PartDigest, digest_of_part, joined
from harness.state.forms import Form
from harness.state.large import LargeTensor, TensorFile, digest_of, loaded
from harness.state.names import BUFFER, GRADIENT, MASTER, OWN_STATES, Key, group_in, is_parameter
from harness.state.snapshot import Region, Snapshot
from harness.state.stretches import WHOLE_TENSORS, map_on_all_cores


class Piece(NamedTuple):
    key: Key
    value: Any  # with a `shape`, the region's elements, flat; else a whole value. Or its file, or its digest
    region: Region
    shape: tuple[int, ...] | None = None
    # A whole value that an optimizer keeps for the rank's partition or shard, and so may differ from another rank's.
    is_local: bool = False
    form: Form | None = None
    part: tuple[int, ...] = ()  # tells apart the ranks that hold other layers or other experts


def assemble(pieces: Iterable[Piece]) -> Snapshot:
    """Where copies disagree, the first piece's value is kept and the disagreement is recorded."""
    by_key: dict[Key, list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_key[piece.key].append(piece)
    snapshot = Snapshot(regions={key: [part.region for part in parts] for key, parts in by_key.items()})
    for one in map_on_all_cores(_assemble_one, by_key.values(), WHOLE_TENSORS):
        snapshot.values |= one.values
        snapshot.conflicts += one.conflicts
        snapshot.copies |= one.copies
    snapshot.forms = {key: parts[0].form for key, parts in by_key.items() if parts[0].form}
    snapshot.conflicts += _absent_copies(snapshot, parts_by_rank(own for parts in by_key.values() for own in parts))
    return snapshot


def parts_by_rank(pieces: Iterable[Piece]) -> dict[int, tuple[int, ...]]:
    parts: dict[int, tuple[int, ...]] = {}
    for piece in pieces:
        parts[piece.region.rank] = parts.get(piece.region.rank) or piece.part
    return parts


def _assemble_one(parts: list[Piece]) -> Snapshot:
    snapshot, key = Snapshot(), parts[0].key
    if key[1] == BUFFER:
        _add_buffer(parts, snapshot)
        return snapshot
    if all(part.is_local for part in parts):
        _add_local(parts, snapshot)
        return snapshot
    digested = [part for part in parts if isinstance(part.value, PartDigest)]
    held = [part for part in parts if not isinstance(part.value, PartDigest)]
    if held and all(map(_is_whole, digested)):
        value = _lazily(_join(held, snapshot.conflicts), held, functools.partial(_join, held))
        copies = [(held[0], digest_of(value)), *_digests_of_copies(digested, snapshot.conflicts)] if digested else []
    else:
        copies = _digests_of_copies(parts, snapshot.conflicts)
        value = LargeTensor(copies[0][1], digested[0].value.dtype)
    snapshot.values[key] = value
    for part, digest in copies[1:]:
        if digest != copies[0][1]:
            conflict = unlocated(key, copies[0][1], digest)
            snapshot.conflicts.append(_as_conflict(conflict, [copies[0][0].region.rank, part.region.rank]))
            break
    return snapshot


def _digests_of_copies(parts: list[Piece], conflicts: list[Difference]) -> list[tuple[Piece, Digest]]:
    """Each whole part is one copy, and all the others together are one. Each comes with its first part."""
    copies = [[part] for part in parts if _is_whole(part)]
    if stretches := sorted((part for part in parts if not _is_whole(part)), key=lambda part: part.region.start):
        copies.insert(0, stretches)
        size = math.prod(stretches[0].shape or ())
        if not _lie_end_to_end(stretches, size):
            conflicts.append(Difference(*stretches[0].key, kind="missing", total=size))

    def digest(part: Piece) -> PartDigest:
        is_digest = isinstance(part.value, PartDigest)
        return part.value if is_digest else digest_of_part(loaded(part.value), part.region.start)

    return [(copy[0], joined(map(digest, copy), copy[0].shape or ())) for copy in copies]


def _lazily(value: Any, parts: list[Piece], read: Callable[[], torch.Tensor]) -> Any:
    files = tuple(part.value.path for part in parts if isinstance(part.value, TensorFile))
    return LargeTensor.of(value, read, files) if files and isinstance(value, torch.Tensor) else value


def _own_copy(part: Piece) -> Any:
    return loaded(part.value) if part.shape is None else loaded(part.value).view(part.shape)


def _add_buffer(parts: list[Piece], snapshot: Snapshot) -> None:
    """No engine keeps a buffer in step across ranks, so copies that disagree are no fault in themselves."""
    key = parts[0].key
    copies = {part.region.rank: _lazily(_own_copy(part), [part], functools.partial(_own_copy, part)) for part in parts}
    first, *others = copies.values()
    snapshot.values[key] = first
    if any(compare_values(key, first, other).differences for other in others):
        snapshot.copies[key] = copies
    elif isinstance(first, LargeTensor):
        snapshot.values[key] = replace(first, files=tuple(file for copy in copies.values() for file in copy.files))


def _add_local(parts: list[Piece], snapshot: Snapshot) -> None:
    """Another rank's value that is not the first one's is a state of its own."""
    name, state = key = parts[0].key
    for part in parts:
        value = _lazily(loaded(part.value), [part], functools.partial(loaded, part.value))
        if key not in snapshot.values:
            snapshot.values[key] = value
        elif compare_values(key, snapshot.values[key], value).differences:
            snapshot.values[name, f"{state} on rank {part.region.rank}"] = value


def _join(parts: list[Piece], conflicts: list[Difference] | None = None) -> Any:
    """Compares the copies only if there are `conflicts` to add to."""
    if conflicts is None and parts[0].shape is not None and _is_whole(parts[0]):
        parts = parts[:1]
    parts = [part._replace(value=part.value.read()) if isinstance(part.value, TensorFile) else part for part in parts]
    join = _join_whole if all(part.shape is None for part in parts) else _join_parts
    return join(parts, [] if conflicts is None else conflicts)


def _is_whole(part: Piece) -> bool:
    return part.region.shard is None and part.region.count == math.prod(part.shape or ())


def _join_whole(parts: list[Piece], conflicts: list[Difference]) -> Any:
    first = parts[0]
    for other in parts[1:]:
        if differences := compare_values(first.key, first.value, other.value).differences:
            conflicts.append(_as_conflict(differences[0], [first.region.rank, other.region.rank]))
            break
    return first.value


def _join_parts(parts: list[Piece], conflicts: list[Difference]) -> Any:
    key, shape = parts[0].key, parts[0].shape
    if shape is None or any(part.shape != shape for part in parts):
        other = next(part for part in parts if part.shape != shape)
        ranks = [parts[0].region.rank, other.region.rank]
        conflicts.append(Difference(*key, kind="shape", expected=shape, actual=other.shape, ranks=ranks))
        return parts[0].value
    dtype = functools.reduce(torch.promote_types, {part.value.dtype for part in parts})
    if _lie_end_to_end(parts, math.prod(shape)):
        return (parts[0].value if len(parts) == 1 else torch.cat([part.value.to(dtype) for part in parts])).view(shape)
    first = parts[0].value.to(dtype)
    if all(map(_is_whole, parts)) and all(same_bits(first, part.value.to(dtype)) for part in parts[1:]):
        return first.view(shape)
    full = torch.zeros(math.prod(shape), dtype=dtype)
    held = torch.zeros(len(full), dtype=torch.bool)
    selectors = [part.region.selector(shape) for part in parts]
    for part, selector in zip(reversed(parts), reversed(selectors), strict=True):
        full[selector] = part.value.to(dtype)
        held[selector] = True
    if not held.all():
        gaps = (~held).view(shape).nonzero()
        conflicts.append(Difference(*key, kind="missing", count=len(gaps), total=len(full), index=gaps[0].tolist()))
    elif sum(part.region.count for part in parts) > len(full):
        for part, selector in zip(parts[1:], selectors[1:], strict=True):
            if not same_bits(full[selector], part.value.to(dtype)):
                copy = full.clone()
                copy[selector] = part.value.to(dtype)
                found = compare_values(key, full.view(shape), copy.view(shape), regions=[p.region for p in parts])
                conflicts.append(_as_conflict(found.differences[0], [found.differences[0].ranks[0], part.region.rank]))
                break
    return full.view(shape)


def _lie_end_to_end(parts: list[Piece], size: int) -> bool:
    reached = 0
    for part in parts:
        if part.region.shard or part.region.start != reached:
            return False
        reached += part.region.count
    return reached == size


def _as_conflict(difference: Difference, ranks: list[int]) -> Difference:
    difference.kind, difference.ranks, difference.diagnosis = "copies", ranks, None
    return difference


def _absent_copies(snapshot: Snapshot, part_of: dict[int, tuple[int, ...]]) -> list[Difference]:
    """A rank that holds part of a master weight holds each of its states too.

    A buffer or a group is held by every rank that has the same part of the model, and all the rest by every rank.
    """
    holders = {key: {region.rank for region in regions} for key, regions in snapshot.regions.items()}
    in_group: dict[str | None, set[int]] = defaultdict(set)
    for key, ranks in holders.items():
        in_group[group_in(key)] |= ranks

    def with_the_same_parts(ranks: set[int]) -> set[int]:
        parts = {part_of[rank] for rank in ranks}
        return {rank for rank, part in part_of.items() if part in parts}

    def due(key: Key) -> set[int]:
        name, state = key
        if state == BUFFER:
            return with_the_same_parts(holders[key])
        if state in (*OWN_STATES, GRADIENT):
            return set()
        if is_parameter(name):
            return holders.get((name, MASTER), set())
        return with_the_same_parts(in_group[group_in(key)]) if group_in(key) else set(part_of)

    absent = {key: due(key) - ranks for key, ranks in holders.items()}
    return [Difference(*key, kind="missing", ranks=sorted(ranks)) for key, ranks in absent.items() if ranks]
