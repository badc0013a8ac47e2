"""A whole training state, keyed by parameter name and state name, in each parameter's full shape."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness.results import Difference
from harness.state.forms import Form
from harness.state.large import LargeTensor, loaded
from harness.state.names import SCHEDULER, Key, group_name, is_parameter
from harness.state.values import plain

_TINY_BYTES = 256  # about what a digest takes


@dataclass(frozen=True)
class Shard:
    """The part of a tensor that one TP or EP rank holds: runs of (start, length) along one dimension."""

    dim: int
    runs: tuple[tuple[int, int], ...]
    of_experts: bool = False  # whether the tensor is a stack of matrices, of which the shard has some whole

    def take(self, full: torch.Tensor) -> torch.Tensor:
        return torch.cat([full.narrow(self.dim, start, length) for start, length in self.runs], self.dim)

    def positions(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Where each of the shard's elements lies in the flattened full tensor."""
        return self.take(torch.arange(math.prod(shape)).view(shape)).reshape(-1)


@dataclass(frozen=True)
class Region:
    """The elements that one rank holds: `count` of them from `start`, in the flattened shard."""

    rank: int
    start: int = 0
    count: int = 1
    shard: Shard | None = None

    def selector(self, shape: tuple[int, ...]) -> slice | torch.Tensor:
        """Selects the region from the flattened full tensor."""
        span = slice(self.start, self.start + self.count)
        return span if self.shard is None else self.shard.positions(shape)[span]

    def mask(self, shape: tuple[int, ...]) -> torch.Tensor:
        mask = torch.zeros(math.prod(shape), dtype=torch.bool)
        mask[self.selector(shape)] = True
        return mask


@dataclass(repr=False)
class Snapshot:
    """Everything that decides a run's next step. `snapshot[name, state]` is a tensor or a plain value.

    It is how a live engine, a record and a checkpoint are all read. For the last two, `values` has a `LargeTensor` in
    place of each large tensor, and indexing reads that one tensor.
    """

    values: dict[Key, Any] = field(default_factory=dict)
    regions: dict[Key, list[Region]] = field(default_factory=dict)
    conflicts: list[Difference] = field(default_factory=list)  # copies that disagree, parts that no rank holds
    # Each rank's value of the buffers that differ between ranks, as BatchNorm's do by design. `values` has rank 0's.
    copies: dict[Key, dict[int, Any]] = field(default_factory=dict)
    forms: dict[Key, Form] = field(default_factory=dict)  # of the nested states, each under its first part's key
    numbers_vary: bool = False  # whether the same run, at another layout, may number its groups otherwise
    left_out: list[str] = field(default_factory=list)  # what the engine holds and this does not, each with its reason

    def __getitem__(self, key: Key) -> Any:
        return loaded(self.values[key])

    def __repr__(self) -> str:
        return f"<Snapshot of {dict(Counter(state for name, state in self.values if is_parameter(name)))}>"

    def keys(self) -> list[Key]:
        return list(self.values)

    def get(self, key: Key, default: Any = None) -> Any:
        return loaded(self.values.get(key, default))

    def drop(self, keep: Container[str] = ()) -> list[Path]:
        """Leaves only the digest of each tensor but the tiny ones and those of `keep`. Returns the files let go."""
        files: list[Path] = []

        def dropped(value: Any) -> Any:
            if isinstance(value, LargeTensor):
                files.extend(value.files)
                return LargeTensor(value.digest, value.dtype)
            is_worth_it = isinstance(value, torch.Tensor) and value.nbytes > _TINY_BYTES
            return LargeTensor.of(value, None) if is_worth_it else value

        for key, value in self.values.items():
            if key[0] not in keep:
                self.values[key] = dropped(value)
                if key in self.copies:
                    self.copies[key] = {rank: dropped(copy) for rank, copy in self.copies[key].items()}
        # The parameters in one partition share the files of its states.
        kept = {file for own in self.values.values() if isinstance(own, LargeTensor) for file in own.files}
        return [file for file in dict.fromkeys(files) if file not in kept]

    def by_owner(self) -> dict[str, dict[str, Any]]:
        owners: dict[str, dict[str, Any]] = {}
        for (name, state), value in self.values.items():
            owners.setdefault(name, {})[state] = value
        return owners

    def without(self, *states: str) -> Snapshot:
        values = {key: value for key, value in self.values.items() if key[1] not in states}
        conflicts = [found for found in self.conflicts if found.state not in states]
        return Snapshot(values, self.regions, conflicts, {k: own for k, own in self.copies.items() if k in values})


def group_options(index: int, group: dict[str, Any]) -> dict[Key, Any]:
    options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    return {(group_name(index), name): plain(value) for name, value in options.items()}


def scheduler_fields(state: dict[str, Any] | None, elsewhere: Container[int] = ()) -> dict[Key, Any]:
    return {(SCHEDULER, name): plain(value, elsewhere) for name, value in (state or {}).items()}
