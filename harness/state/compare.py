"""Element-wise comparison, exact or within a bound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch

from harness.results import Comparison, Difference, ElementMap, is_narrowed
from harness.state.diagnosis import diagnose
from harness.state.digests import Digest
from harness.state.large import LargeTensor, digest_of, is_tensor, loaded
from harness.state.names import FROZEN, Key, is_extra_state
from harness.state.snapshot import Region, Snapshot
from harness.state.stretches import map_chunks
from harness.state.values import Unreadable, leaves

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FEW = 4096  # elements
_MAP_CELLS = 48
_LEAVES_SHOWN = 16


def compare_snapshots(expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
    """Bit-exact. `initial` is what `actual` was before a load, and serves the diagnosis."""
    comparison = Comparison(differences=[replace(found) for found in (*expected.conflicts, *actual.conflicts)])
    comparison.differences += key_differences(expected.values, actual.values)
    for key, value in expected.values.items():
        if key in actual.values:
            regions = actual.regions.get(key) or expected.regions.get(key)
            found = compare_values(key, value, actual.values[key], regions=regions)
            for difference in found.differences:
                if not is_narrowed(difference):
                    difference.diagnosis = _lookalike(key, expected, actual, initial) or difference.diagnosis
            comparison.add(found)
            if key not in expected.copies and not found.differences:
                comparison.differences += _copies_that_parted(key, actual.copies.get(key, {}))
    return comparison


def stray_copies(before: Snapshot, after: Snapshot, own_rank_only: bool = False) -> list[Difference]:
    """Of the buffers that differed between ranks before, each rank's copy that is none of those from before."""
    strays = []
    for key, earlier in before.copies.items():
        for rank in sorted({region.rank for region in after.regions.get(key, [])} - {0}):
            copy = after.copies[key][rank] if key in after.copies else after.values[key]
            sources = [earlier.get(rank)] if own_rank_only else earlier.values()
            found = [compare_values(key, source, copy).differences for source in sources]
            if all(found):
                strays.append(replace(found[0][0], ranks=[rank]))
    return strays


def _copies_that_parted(key: Key, copies: dict[int, Any]) -> list[Difference]:
    first = min(copies, default=0)
    for rank, copy in copies.items():
        if found := compare_values(key, copies[first], copy).differences:
            return [replace(found[0], kind="copies", ranks=[first, rank], diagnosis=None)]
    return []


def key_differences(expected: Mapping[Key, Any], actual: Mapping[Key, Any]) -> list[Difference]:
    missing = [Difference(*key, kind="missing") for key in expected if key not in actual]
    return missing + [Difference(*key, kind="extra") for key in actual if key not in expected]


def compare_values(
    key: Key,
    expected: Any,
    actual: Any,
    *,
    bound: torch.Tensor | float | None = None,
    regions: Sequence[Region] | None = None,
    origin: torch.Tensor | None = None,
    describe: bool = True,
) -> Comparison:
    """Bit-exact without a `bound`. `origin` is where both started, for the diagnosis.

    Without `describe`, a tensor that is out of bounds gets a bare difference, which takes far less time.

    A NaN never matches, except in a frozen tensor, whose words may be packed codes and no numbers at all, and in a
    module's extra state, where it often means "none yet".
    """
    regions = regions or []
    if isinstance(expected, LargeTensor) or isinstance(actual, LargeTensor):
        if bound is None and (by_digest := _compare_digests(key, expected, actual)):
            return by_digest
        expected, actual = loaded(expected), loaded(actual)
    both_plain = not is_tensor(expected) and not is_tensor(actual)
    if (both_plain and bound is None) or not (_is_numeric(expected) and _is_numeric(actual)):
        if both_plain and (_equal_plain(expected, actual) or (is_extra_state(key) and repr(expected) == repr(actual))):
            unread = dict.fromkeys(leaf for leaf in leaves(expected) if isinstance(leaf, Unreadable))
            return Comparison(1, not_compared=[f"{' '.join(key)}: {leaf} cannot be read" for leaf in unread])
        place, expected, actual = _narrowed(expected, actual)
        difference = Difference(*key, expected=_brief(expected), actual=_brief(actual))
        difference.ranks = sorted({region.rank for region in regions})
        difference.diagnosis = f"at {place}" if place else None
        return Comparison(1, [difference])
    expected, actual = _as_tensor(expected), _as_tensor(actual)
    if expected.shape != actual.shape:
        return Comparison(0, [Difference(*key, kind="shape", expected=list(expected.shape), actual=list(actual.shape))])
    if expected.numel() == 0:
        return Comparison()
    if bound is None:
        common = torch.promote_types(expected.dtype, actual.dtype)
        if expected.is_floating_point() != actual.is_floating_point():
            common = torch.promote_types(common, torch.float64)  # a narrow float would round a count into agreement
        expected, actual = expected.to(common), actual.to(common)
        allows_nan = key[1] == FROZEN
        if same_bits(expected, actual) and (allows_nan or not actual.isnan().any()):
            return Comparison(expected.numel())
        differing = _bits(expected) != _bits(actual)
        if not allows_nan:
            differing |= actual.isnan()
        excess, limit, worst = (actual.double() - expected.double()).abs(), None, 0.0
    else:
        # A bound that is not finite would accept anything.
        limit = torch.as_tensor(bound, dtype=torch.float64).nan_to_num(0.0, 0.0, 0.0)
        shares = map_chunks(_largest_excess, expected, actual, limit)
        if all(share <= 1 for share in shares):
            return Comparison(expected.numel(), worst=max(shares))
        if not describe:
            return Comparison(expected.numel(), [Difference(*key)])
        excess = _excess(expected, actual, limit)
        worst = excess.max().item()
        differing, worst = ~(excess <= 1), math.inf if math.isnan(worst) else worst
    position = int(excess.nan_to_num(math.inf, math.inf).masked_fill(~differing, -1.0).argmax())
    difference = _describe(key, expected, actual, differing, position, regions)
    difference.bound = None if limit is None else limit.expand(actual.shape).reshape(-1)[position].item()
    difference.diagnosis = diagnose(expected, actual, differing, regions, origin)
    return Comparison(expected.numel(), [difference], worst)


def _largest_excess(expected: torch.Tensor, actual: torch.Tensor, limit: torch.Tensor) -> float:
    if limit.ndim == 0 and limit > 0:  # the common case, in half the passes
        least, most = (actual.double() - expected).aminmax()
        if math.isfinite(error := max(-least.item(), most.item())):
            return error / limit.item()
    return _excess(expected, actual, limit).max().item()


def _excess(expected: torch.Tensor, actual: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """Each element's error as a share of its limit."""
    expected, actual = expected.double(), actual.double()
    excess = (actual - expected).abs_().div_(limit)
    # Only 0/0 and inf-inf can be NaN where the two are equal.
    return torch.where(actual == expected, 0.0, excess) if math.isnan(excess.sum().item()) else excess


def _compare_digests(key: Key, expected: Any, actual: Any) -> Comparison | None:
    """None where the values themselves can say more."""
    if not (is_tensor(expected) and is_tensor(actual)):
        return None
    one, other = digest_of(expected), digest_of(actual)
    elements = math.prod(other.shape)
    if one.shape != other.shape:
        return Comparison(0, [Difference(*key, kind="shape", expected=list(one.shape), actual=list(other.shape))])
    if one == other and (key[1] == FROZEN or not other.has_nan):
        return Comparison(elements)
    if all(isinstance(value, torch.Tensor) or value.read for value in (expected, actual)):
        return None
    return Comparison(elements, [unlocated(key, one, other)])


def unlocated(key: Key, expected: Digest, actual: Digest) -> Difference:
    """A difference of which the element is not known."""
    return Difference(*key, total=math.prod(actual.shape), diagnosis="not finite" if actual.has_nan else None)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    one, other = _bits(first), _bits(second)
    if one.is_cpu and one.numel() > _FEW and first.is_floating_point() and one.dtype == other.dtype:
        return numpy.array_equal(one.numpy(), other.numpy())  # which is several times as fast
    return torch.equal(one, other)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()]) if tensor.is_floating_point() else tensor


def _is_numeric(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float)


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)


def _equal_plain(expected: Any, actual: Any) -> bool:
    # Python's containers take an object to equal itself, even a NaN.
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_equal_plain, expected, actual))
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_equal_plain(expected[k], actual[k]) for k in expected)
    return bool(expected == actual)


def _narrowed(expected: Any, actual: Any) -> tuple[str, Any, Any]:
    """Of two plain values that are too long to show, the first parts that differ, and where those lie."""
    if _is_long(expected) or _is_long(actual):
        keys: Iterable[Any] = ()
        if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
            keys = range(len(expected))
        if isinstance(expected, dict) and isinstance(actual, dict):
            keys = [key for key in expected if key in actual]
        for key in keys:
            if not _equal_plain(expected[key], actual[key]):
                place, expected, actual = _narrowed(expected[key], actual[key])
                return f"[{key!r}]{place}", expected, actual
    return "", expected, actual


def _is_long(value: Any) -> bool:
    return len(list(itertools.islice(leaves(value), _LEAVES_SHOWN + 1))) > _LEAVES_SHOWN


def _brief(value: Any) -> Any:
    if is_tensor(value):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__} of length {len(value)}" if _is_long(value) else value


def _describe(
    key: Key,
    expected: torch.Tensor,
    actual: torch.Tensor,
    differing: torch.Tensor,
    position: int,
    regions: Sequence[Region],
) -> Difference:
    shape = tuple(actual.shape)
    index = [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return Difference(
        *key,
        count=int(differing.sum()),
        total=actual.numel(),
        index=index,
        expected=expected.reshape(-1)[position].item(),
        actual=actual.reshape(-1)[position].item(),
        ranks=sorted({region.rank for region in regions if not shape or region.mask(shape)[position]}),
        map=_element_map(differing, regions) if actual.numel() > 1 else None,
    )


def _element_map(differing: torch.Tensor, regions: Sequence[Region]) -> ElementMap:
    shape = tuple(differing.shape)
    grid = differing.reshape(-1, shape[-1])
    owners = torch.full((differing.numel(),), -1, dtype=torch.int16)
    for region in sorted(regions, key=lambda region: -region.rank):
        owners[region.selector(shape)] = region.rank
    cells = [min(size, _MAP_CELLS) for size in grid.shape]
    rows, columns = (torch.arange(count) * size // count for count, size in zip(cells, grid.shape, strict=True))
    shares = torch.nn.functional.adaptive_avg_pool2d(grid[None].float(), (cells[0], cells[1]))[0]
    rounded_up = (shares.double() * 100).ceil() / 100  # so that one wrong element in a large cell still shows
    return ElementMap(list(shape), rounded_up.tolist(), owners.view(grid.shape)[rows][:, columns].tolist())


def _lookalike(key: Key, expected: Snapshot, actual: Snapshot, initial: Snapshot | None) -> str | None:
    found = actual[key]

    def equals(value: Any) -> bool:
        if not (is_tensor(value) and is_tensor(found)):
            return type(value) is type(found) and _equal_plain(value, found)
        if value.shape != found.shape:
            return False
        if isinstance(value, LargeTensor) or isinstance(found, LargeTensor):
            return digest_of(value) == digest_of(actual.values[key])
        return torch.equal(value.double(), found.double())

    name, state = key
    if initial and key in initial.values and equals(initial.values[key]):
        return "still the initial value"
    is_option = name.startswith("<group")
    if is_option or (isinstance(found, torch.Tensor) and found.numel() > 1 and found.any()):
        for (other, other_state), value in expected.values.items():
            if other_state == state and other != name and other.startswith("<group") == is_option and equals(value):
                return f"equal to {other.strip('<>')}'s"
        for (other, other_state), value in expected.values.items():
            if other == name and other_state != state and not is_option and equals(value):
                return f"equal to its {other_state}"
    return None
