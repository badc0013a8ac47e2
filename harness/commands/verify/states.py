"""Compares two runs' states by their digests, each rank with the same rank."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from harness.commands.verify.recording import Recording, side_model
from harness.drivers.script.journal import TENSOR_FIELDS, Digests
from harness.engines.deepspeed.equivalence import comparable
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.compare import compare_values, key_differences
from harness.state.names import Key


class StateComparer:
    """For two runs at one layout. It knows what may differ between them."""

    def __init__(self, first: Recording, resumed: Recording) -> None:
        self.borrowed = _buffers_of_rank_0(first, resumed)

    def compare(self, expected: Iterable[Digests], actual: Iterable[Digests]) -> Comparison:
        """Takes each rank's state. A difference lists all the ranks that have it."""
        found: dict[Key, Difference] = {}
        elements, notes = 0, []
        if self.borrowed:
            buffer = min(self.borrowed)[1][0]
            notes.append(f"the other ranks' own copies of buffers such as {buffer}: they resumed with rank 0's")
        for rank, pair in enumerate(zip(expected, actual, strict=True)):
            lone = lone_models(*pair)
            notes += map(lone_note, lone)
            one, other = (self._values(rank, digests, lone) for digests in pair)
            one, other = comparable(one, other), comparable(other, one)
            differences = key_differences(one, other)
            for key in (key for key in one if key in other):
                elements += one[key]["elements"] if _is_tensor(one[key]) else 1
                if json.dumps(one[key], sort_keys=True) != json.dumps(other[key], sort_keys=True):
                    differences += _differences(key, one[key], other[key])
            for difference in differences:
                found.setdefault((difference.param, difference.state), difference).ranks.append(rank)
        return Comparison(elements, list(found.values()), not_compared=notes)

    def _values(self, rank: int, digests: Digests, lone: list[str]) -> dict[Key, Any]:
        return {
            key: value
            for key, value in _by_key(digests).items()
            if side_model(key[0]) not in lone and (rank, key) not in self.borrowed
        }


def lone_models(one: Digests, other: Digests) -> list[str]:
    """Those that no optimizer trains, and that only one of two states has. Most are temporary copies."""
    trained = {side_model(name) for own in (one, other) for name, states in own.items() if names.MASTER in states}
    return sorted((set(map(side_model, one)) ^ set(map(side_model, other))) - trained - {""})


def lone_note(model: str) -> str:
    return f"{model}, while only one of the runs had this model"


def _by_key(digests: Digests) -> dict[Key, Any]:
    return {(name, state): value for name, states in digests.items() for state, value in states.items()}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == TENSOR_FIELDS


def _differences(key: Key, expected: Any, actual: Any) -> list[Difference]:
    if _is_tensor(expected) and _is_tensor(actual):
        digests = [f"digest {value['digest']}" for value in (expected, actual)]
        return [Difference(*key, total=expected["elements"], expected=digests[0], actual=digests[1])]
    return compare_values(key, expected, actual).differences


def _buffers_of_rank_0(first: Recording, resumed: Recording) -> set[tuple[int, Key]]:
    """Only rank 0's BatchNorm statistics are saved, and DDP gives them to every rank in each forward pass anyway."""
    states = (_by_key(rank.start.state) for rank in reversed(first.ranks))  # each stage's first rank saves its own
    saved = {key: value for state in states for key, value in state.items() if key[1] == names.BUFFER}
    borrowed = set()
    for rank, (before, after) in enumerate(zip(first.ranks, resumed.ranks, strict=True)):
        own, loaded = _by_key(before.start.state), _by_key(after.start.state)
        borrowed |= {(rank, key) for key, value in saved.items() if own.get(key, value) != value == loaded.get(key)}
    return borrowed
