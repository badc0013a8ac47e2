"""The `matrix` key: one case for each combination of values."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from harness.scenario.problems import Problem
from harness.scenario.source import MAX_DEPTH, KeyPath
from harness.scenario.vocabulary import brief

MAX_CASES = 2000
MAX_TOTAL_VALUES = 1_000_000  # over all the cases of a file
_LISTS_OF_ONE = ("optimizer", "phases", "expect")  # where one mapping may stand for a list of it


@dataclass
class Variant:
    data: dict[str, Any]
    labels: list[str] = field(default_factory=list)
    origins: dict[KeyPath, KeyPath] = field(default_factory=dict)  # where in the matrix each replaced value stands


def expand(data: dict[str, Any]) -> Iterator[Variant]:
    base = {key: value for key, value in data.items() if key != "matrix"}
    matrix = {} if data.get("matrix") is None else data["matrix"]
    if not isinstance(matrix, dict):
        raise Problem(("matrix",), "expected a mapping of dotted keys to lists, as in 'phases.0.zero: [1, 2]'")
    for dotted, values in matrix.items():
        if not isinstance(values, list) or not values:
            raise Problem(("matrix", dotted), f"expected a list of at least one value, not {brief(values)}")
        if dotted.count(".") >= MAX_DEPTH:
            raise Problem(("matrix", dotted), f"the key is nested deeper than the limit of {MAX_DEPTH}")
    if (cases := math.prod(map(len, matrix.values()))) > MAX_CASES:
        raise Problem(("matrix",), f"the matrix has {cases} cases, and the limit is {MAX_CASES}")
    if cases * (_size(base) + sum(_size(values) / len(values) for values in matrix.values())) > MAX_TOTAL_VALUES:
        raise Problem(("matrix",), f"its {cases} cases hold more than {MAX_TOTAL_VALUES} values in all, the limit")
    names = dict(zip(matrix, _short_names(list(matrix)), strict=True))
    labels = {dotted: _labels(values) for dotted, values in matrix.items()}
    for choice in itertools.product(*(range(len(values)) for values in matrix.values())):
        variant = Variant(copy.deepcopy(base))
        picks = dict(zip(matrix, choice, strict=True))
        variant.labels = [f"{names[dotted]}={labels[dotted][index]}" for dotted, index in picks.items()]
        # Outer keys first, so that `optimizer` does not undo `optimizer.lr`.
        for dotted in sorted(picks, key=lambda key: key.count(".")):
            keys = _assign(variant.data, dotted, copy.deepcopy(matrix[dotted][picks[dotted]]))
            variant.origins[keys] = ("matrix", dotted, picks[dotted])
        yield variant


def _size(value: Any) -> int:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_size, inside))


def _assign(data: dict[str, Any], dotted: str, value: Any) -> KeyPath:
    words = dotted.split(".")
    if words[0] in _LISTS_OF_ONE and words[1:2] == ["0"] and isinstance(data.get(words[0]), dict):
        del words[1]
    keys: list[str | int] = []
    holder: Any = data
    for depth, word in enumerate(words, 1):
        if isinstance(holder, list) and word.isdecimal() and len(word) < 9 and int(word) < len(holder):
            keys.append(int(word))
        elif isinstance(holder, dict) and word:
            keys.append(word)
            holder.setdefault(word, {})
        else:
            have = f"a list of {len(holder)}, counted from 0" if isinstance(holder, list) else brief(holder)
            raise Problem(("matrix", dotted), f"there is no {brief(word)} in {'.'.join(words[: depth - 1])}: {have}")
        if depth == len(words):
            holder[keys[-1]] = value
        holder = holder[keys[-1]]
    return tuple(keys)


def _short_names(dotted_keys: list[str]) -> list[str]:
    """The fewest last words of each key that tell it from the others."""

    def shortest(words: list[str]) -> str:
        for length in range(1, len(words)):
            unique = sum(other.split(".")[-length:] == words[-length:] for other in dotted_keys) == 1
            is_vague = words[-length].isdecimal() or (length == 1 and words[-1] in ("type", "enabled"))
            if unique and not is_vague:
                return ".".join(words[-length:])
        return ".".join(words)

    return [shortest(dotted.split(".")) for dotted in dotted_keys]


def _labels(values: list[Any]) -> list[str]:
    labels = [_label(value)[:60] for value in values]
    counts = Counter(labels)
    return [f"{label}-{index}" if counts[label] > 1 else label for index, label in enumerate(labels)]


def _label(value: Any) -> str:
    if isinstance(value, dict):
        if "type" in value:
            return _label(value["type"])
        inner = (_label(item) if isinstance(item, dict) else f"{key}{_label(item)}" for key, item in value.items())
        return "-".join(inner) or "none"
    if isinstance(value, list):
        return "+".join(map(_label, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else "_".join(str(value).split())
