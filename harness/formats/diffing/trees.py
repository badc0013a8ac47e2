"""Compares any two unpickled values, place by place."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch

from harness.formats.diffing.closeness import holds_results, measured
from harness.formats.files.stand_ins import Foreign, Plain, as_array, as_saved
from harness.formats.files.stored import AnyTensor, flattened, loaded, same_bytes
from harness.results import Comparison, Difference
from harness.state.compare import compare_values
from harness.state.names import Key
from harness.state.stretches import byte_view
from harness.state.values import plain

_ABSENT = object()
_LONGEST_TEXT = 200


class Found(NamedTuple):
    path: tuple[str, ...]
    difference: Difference


def differences(owner: str, expected: Any, actual: Any) -> list[Difference]:
    return [found.difference for found in walk(owner, expected, actual)]


def walk(owner: str, expected: Any, actual: Any) -> Iterator[Found]:
    """A NaN equals a NaN here: a log or a best loss so far may well hold one."""
    waiting: list[tuple[tuple[str, ...], Any, Any]] = [((), expected, actual)]
    visited: dict[tuple[int, int], Any] = {}  # so that a cycle ends. It holds the values, or their ids would be reused
    while waiting:
        path, first, second = waiting.pop()
        if (id(first), id(second)) in visited:
            continue
        key = (owner, ".".join(path) or "content")
        if first is _ABSENT or second is _ABSENT:
            yield Found(path, Difference(*key, kind="extra" if first is _ABSENT else "missing"))
            continue
        pair = (first, second)
        first, second = as_array(first), as_array(second)
        (kind, parts), (other_kind, other_parts) = _opened(first), _opened(second)
        if parts is None or other_parts is None or kind != other_kind:
            yield from (Found(path, difference) for difference in _leaves(key, first, second))
            parts, other_parts = _attributes(first), _attributes(second)
        else:
            visited[id(pair[0]), id(pair[1])] = pair
        for name in reversed(parts | other_parts):
            waiting.append(((*path, name[1]), parts.get(name, _ABSENT), other_parts.get(name, _ABSENT)))


def _opened(value: Any) -> tuple[Any, dict[tuple[str, str], Any] | None]:
    """A container's kind, and its parts. Each is by the sort of its name and that name, since 1 is not "1"."""
    if isinstance(value, dict):
        return dict, _by_name(value)
    if isinstance(value, list | tuple):
        return list, _by_name(dict(enumerate(value)))
    if isinstance(value, Plain):
        return value.source, _by_name(vars(value))
    if isinstance(value, Foreign):
        parts = _by_name(dict(enumerate(value.items))) | _by_name(value.entries)
        if value.arguments:
            parts["made with", "arguments"] = value.arguments
        if isinstance(value.state, dict):
            parts |= {(f"attribute {sort}", name): part for (sort, name), part in _by_name(value.state).items()}
        elif value.state is not None:
            parts["set to", "state"] = value.state
        return value.source, parts
    return None, None


def _by_name(mapping: dict[Any, Any]) -> dict[tuple[str, str], Any]:
    parts: dict[tuple[str, str], Any] = {}
    for key, value in mapping.items():
        sort, name = type(key).__name__, str(key) if isinstance(key, str | int) else _described(key)
        while (sort, name) in parts:  # two objects with the same content
            name += "'"
        parts[sort, name] = value
    return parts


def _described(value: Any) -> str:
    return repr(plain(as_saved(value)))


def _attributes(value: Any) -> dict[tuple[str, str], Any]:
    attributes = getattr(value, "attributes", None) if isinstance(value, AnyTensor) else None
    return {("set to", "attributes"): attributes} if attributes else {}


def _leaves(key: Key, first: Any, second: Any) -> list[Difference]:
    if isinstance(first, numpy.ndarray) and isinstance(second, numpy.ndarray):
        if (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes()):
            return []
        wide = numpy.float64 if "f" in (first.dtype.kind, second.dtype.kind) else numpy.int64
        shown = compare_bits(key, *(torch.tensor(array.astype(wide)) for array in (first, second)))
        return shown.differences or [Difference(*key, expected=_brief(first), actual=_brief(second))]
    if isinstance(first, AnyTensor) and isinstance(second, AnyTensor):
        if first.dtype != second.dtype:
            return [Difference(*key, expected=str(first.dtype), actual=str(second.dtype))]
        return compare_bits(key, first, second).differences
    if isinstance(first, set | frozenset) and isinstance(second, set | frozenset):
        same = sorted(map(_described, first)) == sorted(map(_described, second))
    elif isinstance(first, float) and isinstance(second, float):
        same = repr(first) == repr(second)
    else:
        same = not any(isinstance(value, AnyTensor | numpy.ndarray) for value in (first, second)) and first == second
    found = [] if same else [Difference(*key, expected=_brief(first), actual=_brief(second))]
    return measured(found, first, second) if holds_results(key[0]) else found


def _brief(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    if isinstance(value, Foreign | Plain):
        return f"a {'.'.join(value.source)}"
    return ".".join(value.source) if isinstance(value, type) and hasattr(value, "source") else reprlib.repr(value)


def compare_bits(key: Key, expected: AnyTensor, actual: AnyTensor) -> Comparison:
    """Like `compare_values`, but a NaN equals one with the same bits, as it must in packed 4-bit weights."""
    if tuple(expected.shape) != tuple(actual.shape):
        return Comparison(0, [Difference(*key, kind="shape", expected=list(expected.shape), actual=list(actual.shape))])
    if same_bytes([flattened(expected)], [flattened(actual)]):
        return Comparison(expected.numel())
    first, second = unmasked = _comparable(loaded(expected)), _comparable(loaded(actual))
    if first.is_floating_point() and second.is_floating_point():
        common = torch.promote_types(first.dtype, second.dtype)
        first, second = first.to(common), second.to(common)
        bits = (byte_view(tensor).view(-1, common.itemsize) for tensor in (first, second))
        alike = torch.eq(*bits).all(1).view(first.shape) & first.isnan()
        first, second = first.masked_fill(alike, 0), second.masked_fill(alike, 0)
    found = compare_values(key, first, second)
    found.differences = measured(found.differences, *unmasked)
    if expected.dtype == actual.dtype and not found.differences:
        found.differences.append(Difference(*key, expected="the same bits", actual="other bits"))
    return found


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """In a type that torch can subtract."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
        return tensor.long()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.float() if "float8" in str(tensor.dtype) else tensor.view(torch.uint8)
    return tensor
