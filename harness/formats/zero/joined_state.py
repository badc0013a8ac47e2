"""What several EP ranks, or several stages of a pipeline, hold together."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch

from harness.errors import CheckpointError
from harness.formats.files.stored import AnyTensor, Read, place_of, same_bytes
from harness.formats.zero.tp_rank_state import TpRankState, copies_differ, same_copy
from harness.state.names import Key


@dataclass
class JoinedState(TpRankState):
    """A stacked parameter is its parts' own, end to end. Any other that several parts have must be the same in all."""

    stacked: Container[str] = ()
    holders: dict[str, list[TpRankState]] = field(default_factory=dict)
    _states: dict[str, set[str]] = field(default_factory=dict)

    def add(self, part: TpRankState, where: str, groups: Sequence[int] | None = None) -> None:
        """`groups` gives the number here of each of the part's groups."""
        first_keys: dict[str, Key] = {}
        states: dict[str, set[str]] = {}
        for key in (*part.spans, *part.scalars):
            first_keys.setdefault(key[0], key)
            states.setdefault(key[0], set()).add(key[1])
        for name, own in states.items():
            self._add_holder(part, first_keys[name], own)
        for name, position in part.group_of.items():
            self.group_of.setdefault(name, position if groups is None else groups[position])
        for key, spans in part.spans.items():
            self.spans.setdefault(key, spans)
        for key, (value, file) in part.scalars.items():
            self.add_scalar(key, value, file)
        self.loose |= {(f"{owner} on {where}", state): value for (owner, state), value in part.loose.items()}
        self.obstacles = part.obstacles | self.obstacles
        self.unnamed = self.unnamed or part.unnamed

    def _add_holder(self, part: TpRankState, key: Key, states: set[str]) -> None:
        name, holders = key[0], self.holders.setdefault(key[0], [])
        holders.append(part)
        shape = part.shapes[name]
        if self._states.setdefault(name, states) != states or holders[0].shapes[name] != shape:
            raise CheckpointError(
                f"{part.spans[key][0].file}: {name} has the states {sorted(states)} in the shape {list(shape)} here, "
                f"and {sorted(self._states[name])} in the shape {list(holders[0].shapes[name])} on another rank"
            )
        self.shapes[name] = (len(holders) * shape[0], *shape[1:]) if name in self.stacked else shape

    def stretches(self, key: Key) -> list[AnyTensor]:
        if key[0] in self.stacked:
            parts = [part for holder in self.holders[key[0]] for part in holder.stretches(key)]
            if len({part.dtype for part in parts}) > 1:
                raise CheckpointError(f"{self.spans[key][0].file}: {key[1]!r} of {key[0]} has other types elsewhere")
            return parts
        first, *others = self._copies(key)
        parts = first.stretches(key)
        for other in others:
            if not same_bytes(parts, other.stretches(key)):
                raise copies_differ(key, first.spans[key][0], other.spans[key][0])
        return parts

    def run(self, key: Key, read: Read, start: int, stop: int) -> torch.Tensor:
        if key[0] in self.stacked:
            holders = self.holders[key[0]]
            size = math.prod(holders[0].shapes[key[0]])
            parts = [
                holders[index].run(key, read, max(0, start - index * size), min(size, stop - index * size))
                for index in range(start // size, -(-stop // size))
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts)
        first, *others = self._copies(key)
        values = first.run(key, read, start, stop)
        for other in others:
            if not same_copy(values, other.run(key, read, start, stop)):
                raise copies_differ(key, first.spans[key][0], other.spans[key][0])
        return values

    def _copies(self, key: Key) -> list[TpRankState]:
        """At ZeRO-0 in fp32 the master weights of all the parts are the module's, which is saved once."""
        by_place = {(own.spans[key][0].file, place_of(own.spans[key][0].values)): own for own in self.holders[key[0]]}
        return list(by_place.values())
