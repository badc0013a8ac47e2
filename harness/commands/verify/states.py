"""Compares two runs' states by their digests, each rank with the same rank."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from harness.commands.verify.recording import Recording
from harness.drivers.script.journal import SIDE_MODEL, Digests
from harness.engines.deepspeed.equivalence import comparable
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.compare import compare_values, key_differences
from harness.state.names import Key


class StateComparer:
    """It knows what may differ between the two runs, and `not_compared` says what that is."""

    def __init__(self, first: Recording, resumed: Recording) -> None:
        models = [{side_model(name) for name in run.ranks[0].start.state} for run in (first, resumed)]
        self.lone_models = (models[0] ^ models[1]) - {""}
        self.borrowed = _buffers_of_rank_0(first, resumed) if first.layout == resumed.layout else set()
        self.not_compared = [f"{model}: only one of the runs has this model" for model in sorted(self.lone_models)]
        if self.borrowed:
            self.not_compared.append(
                f"the other ranks' own copies of buffers such as {min(self.borrowed)[1][0]}: they resumed with rank 0's"
            )

    def compare(self, expected: Iterable[Digests | None], actual: Iterable[Digests | None]) -> Comparison:
        """Takes each rank's state. A difference lists all the ranks that have it."""
        found: dict[Key, Difference] = {}
        elements = 0
        for rank, pair in enumerate(zip(expected, actual, strict=True)):
            one, other = (self._values(rank, digests or {}) for digests in pair)
            one, other = comparable(one, other), comparable(other, one)
            differences = key_differences(one, other)
            for key in (key for key in one if key in other):
                elements += one[key]["elements"] if _is_tensor(one[key]) else 1
                if json.dumps(one[key], sort_keys=True) != json.dumps(other[key], sort_keys=True):
                    differences += _differences(key, one[key], other[key])
            for difference in differences:
                found.setdefault((difference.param, difference.state), difference).ranks.append(rank)
        return Comparison(elements, list(found.values()))

    def _values(self, rank: int, digests: Digests) -> dict[Key, Any]:
        return {
            key: value
            for key, value in _by_key(digests).items()
            if side_model(key[0]) not in self.lone_models and (rank, key) not in self.borrowed
        }


def side_model(name: str) -> str:
    """The model that a parameter belongs to. Empty for the main one."""
    model, separator, _ = name.removeprefix("<extra state of ").partition(SIDE_MODEL)
    return model if separator else ""


def _by_key(digests: Digests) -> dict[Key, Any]:
    return {(name, state): value for name, states in digests.items() for state, value in states.items()}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"elements", "digest"}


def _differences(key: Key, expected: Any, actual: Any) -> list[Difference]:
    if _is_tensor(expected) and _is_tensor(actual):
        digests = [f"digest {value['digest']}" for value in (expected, actual)]
        return [Difference(*key, total=expected["elements"], expected=digests[0], actual=digests[1])]
    return compare_values(key, expected, actual).differences


def _buffers_of_rank_0(first: Recording, resumed: Recording) -> set[tuple[int, Key]]:
    """Only rank 0's BatchNorm statistics are saved, and DDP gives them to every rank in each forward pass anyway."""
    saved = {key: value for key, value in _by_key(first.ranks[0].start.state).items() if key[1] == names.BUFFER}
    borrowed = set()
    for rank, (before, after) in enumerate(zip(first.ranks, resumed.ranks, strict=True)):
        own, loaded = _by_key(before.start.state), _by_key(after.start.state)
        borrowed |= {(rank, key) for key, value in saved.items() if own.get(key) != value == loaded.get(key)}
    return borrowed
