"""What the DP ranks of one TP rank hold together: each parameter's states, as spans of their files."""

from __future__ import annotations

import bisect
import math
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.errors import CheckpointError
from harness.formats.files.stored import AnyTensor, Read, joined, loaded, same_bytes
from harness.formats.stacked import flat_runs
from harness.formats.zero.states import ONLY_ELEMENTWISE, is_scalar, why_not_elementwise
from harness.state.compare import same_bits
from harness.state.names import FROZEN, Key
from harness.state.values import plain

PER_PARTITION = (
    "the optimizer keeps such a number for each rank's partition, as Lamb and Adafactor do, and no value of it is "
    f"right for another layout. {ONLY_ELEMENTWISE}"
)


class Span(NamedTuple):
    start: int  # in the flattened parameter
    values: AnyTensor
    file: Path


@dataclass
class TpRankState:
    groups: list[dict[str, Any]]
    group_of: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    spans: dict[Key, list[Span]] = field(default_factory=dict)
    scalars: dict[Key, tuple[Any, Path]] = field(default_factory=dict)
    # By the tensor that the optimizer stepped, all of its states that do not lie beside its elements.
    loose: dict[Key, Any] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # by a state's name, why it cannot be cut up or joined
    numbers: dict[str, int] = field(default_factory=dict)  # at ZeRO-0, each parameter's in the optimizer's state
    unnamed: str | None = None  # why, at ZeRO-0, the states could not be given to the parameters
    _state_names: dict[str, tuple[set[str], Path]] = field(default_factory=dict)

    def add_span(self, key: Key, start: int, values: AnyTensor, file: Path) -> None:
        self.spans.setdefault(key, []).append(Span(start, values, file))

    def add_whole(self, key: Key, tensor: AnyTensor, file: Path) -> None:
        """`file` is named if the tensor does not know its own."""
        self.shapes[key[0]] = tuple(tensor.shape)
        for start, values in flat_runs(tensor):
            self.add_span(key, start, values, getattr(values, "file", file))

    def add_frozen(self, weights: dict[str, AnyTensor], trained: Container[str], file: Path) -> None:
        for name, weight in weights.items():
            if name not in trained and weight.numel():
                self.add_whole((name, FROZEN), weight, file)

    def add_scalar(self, key: Key, value: Any, file: Path) -> None:
        first, first_file = self.scalars.setdefault(key, (value, file))
        if first is value or _same_scalar(first, value):
            return
        message = f"{file}: {key[1]!r} of {key[0]} is {plain(value)} here and {plain(first)} in {first_file.name}"
        if key[1] == "step":
            raise CheckpointError(f"{message}; the shards are from different steps")
        self.obstacles.setdefault(key[1], f"{message}; {PER_PARTITION}")

    def add_loose(self, owner: str, state: dict[str, Any], shape: tuple[int, ...], group: int, file: Path) -> None:
        """`state` has what is kept for a tensor of that shape, but for the states that lie beside its elements."""
        for key, value in state.items():
            self.loose[owner, key] = value
            if not is_scalar(value) and key not in self.obstacles:
                self.obstacles[key] = why_not_elementwise(file, key, group, value, shape)

    def add_state(
        self, name: str, state: dict[str, Any], flat: dict[str, AnyTensor], place: slice, start: int, file: Path
    ) -> None:
        """Adds `place` of each `flat` state as the elements of `name` from `start`, and the single values whole."""
        first, first_file = self._state_names.setdefault(name, (set(state), file))
        if first != set(state):
            raise CheckpointError(
                f"{file}: {name} has the states {sorted(state)} here and {sorted(first)} in {first_file.name}"
            )
        for key, values in flat.items():
            self.add_span((name, key), start, values[place], file)
        for key, value in state.items():
            if key not in flat and is_scalar(value):
                self.add_scalar((name, key), value, file)

    def flat(self, key: Key) -> torch.Tensor:
        return joined(self.stretches(key))

    def stretches(self, key: Key) -> list[AnyTensor]:
        """One state of one parameter, end to end. Where ranks hold copies of it, they must agree."""
        size, spans = math.prod(self.shapes[key[0]]), self.spans[key]
        parts, found = [spans[0].values], len(spans[0].values)
        for span in spans[1:]:
            if len(span.values) == len(parts[0]) == size:
                if not same_copy(parts[0], span.values):
                    raise copies_differ(key, spans[0], span)
            elif span.start == found:
                parts.append(span.values)
                found += len(span.values)
        if found != size:
            raise _incomplete(key, spans[-1], found, size)
        return parts if len({part.dtype for part in parts}) == 1 else [torch.cat([loaded(part) for part in parts])]

    def run(self, key: Key, read: Read, start: int, stop: int) -> torch.Tensor:
        """Those elements of `flat(key)`, for which no others are read."""
        size, spans = math.prod(self.shapes[key[0]]), self.spans[key]
        if len(spans[0].values) == size:
            first = read(spans[0].values[start:stop])
            for span in spans[1:]:
                if not same_copy(first, read(span.values[start:stop])):
                    raise copies_differ(key, spans[0], span)
            return first
        parts, position = [], start
        for span in spans[max(0, bisect.bisect_right(spans, start, key=lambda span: span.start) - 1) :]:
            if not span.start <= position < stop:
                break
            parts.append(read(span.values[position - span.start : stop - span.start]))
            position += len(parts[-1])
        if position != stop:
            raise _incomplete(key, spans[-1], sum(len(span.values) for span in spans), size)
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def copies_differ(key: Key, first: Span, other: Span) -> CheckpointError:
    return CheckpointError(f"{other.file}: its copy of {key[1]!r} of {key[0]} differs from {first.file.name}'s")


def _incomplete(key: Key, last: Span, found: int, size: int) -> CheckpointError:
    return CheckpointError(f"{last.file}: the shards hold {found} of the {size} elements of {key[1]!r} of {key[0]}")


def _same_scalar(*values: Any) -> bool:
    first, second = (value.item() if isinstance(value, torch.Tensor) else value for value in values)
    return first == second or repr(first) == repr(second)  # or both are NaN


def same_copy(first: AnyTensor, second: AnyTensor) -> bool:
    if first.dtype == second.dtype:
        return same_bytes([first], [second])
    common = torch.promote_types(first.dtype, second.dtype)
    return same_bits(loaded(first).to(common), loaded(second).to(common))
