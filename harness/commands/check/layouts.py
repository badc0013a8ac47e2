"""The phases of a check: train, restart as it stands, then move."""

from __future__ import annotations

import math
import re
from typing import Any

from harness.commands.check.draft import Draft
from harness.scenario.layout import Layout
from harness.scenario.vocabulary import brief, unknown

SomeAxes = dict[str, int]  # those of a Layout that the user names

_RANGES = {"zero": range(4)} | dict.fromkeys(("dp", "tp", "accumulate", "ep"), range(1, 65))
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu")
# DeepSpeed's warm-ups spend two steps at a rate of 0, and in fp16 a third overflows.
_STEPS = (4, 2, 3)


def parse_layout(text: str) -> SomeAxes:
    """`zero=3,dp=3`. Raises ValueError."""
    layout: SomeAxes = {}
    for part in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text.strip(", ").lower())):
        key, equals, value = part.partition("=")
        if not equals:
            raise ValueError(f"expected a layout such as zero=3,dp=3,tp=1, not {brief(text)}")
        if key not in _RANGES:
            raise ValueError(unknown("key", key, _RANGES))
        if key in layout:
            raise ValueError(f"{key} is given twice")
        if value not in map(str, allowed := _RANGES[key]):
            raise ValueError(f"{key} must be a whole number from {allowed[0]} to {allowed[-1]}, not {brief(value)}")
        layout[key] = int(value)
    return layout


def has_tp(draft: Draft, start: SomeAxes, target: SomeAxes | None) -> bool:
    """Call it before `phases`, which takes the key."""
    first = start.get("tp", draft.number("tensor_parallel.autotp_size"))
    return first not in (None, 0, 1) or (target or {}).get("tp", 1) > 1


def phases(draft: Draft, start: SomeAxes, target: SomeAxes | None) -> list[dict[str, Any]]:
    """With no `target`, it moves to the next larger number of DP ranks that can run. An empty one is no move."""
    _take_batch(draft)
    ep = _degree(draft, "expert_parallel.autoep_size", start.get("ep"), default=1, most=2) or 1
    first = Layout(
        zero=_degree(draft, "zero_optimization.stage", start.get("zero"), default=0, most=3),
        dp=start.get("dp", max(2, ep)),
        ep=ep,
        tp=_degree(draft, "tensor_parallel.autotp_size", start.get("tp"), default=1, most=2) or 1,
        accumulate=_degree(draft, "gradient_accumulation_steps", start.get("accumulate"), default=1, most=2),
    )
    layouts = [_keys(first), _keys(first) | {"resume": "native"}]
    if target is None:
        target = {"dp": first.dp + first.ep}
    if target:
        layouts.append(_keys(first) | {"dp": math.lcm(first.dp, target.get("ep", 1))} | target)
    for layout in layouts:
        if draft.has_zero_init and layout["zero"] == 3:
            layout["zero_init"] = True
    return [layout | {"steps": steps} for layout, steps in zip(layouts, _STEPS, strict=False)]


def _keys(layout: Layout) -> dict[str, Any]:
    return {axis: getattr(layout, axis) for axis in _RANGES if axis != "ep" or layout.ep > 1}


def _degree(draft: Draft, key: str, chosen: int | None, default: int, most: int) -> int:
    given, is_stage = draft.take_number(key), key.endswith("stage")
    if isinstance(given, float) or (is_stage and given not in (None, "auto", *_RANGES["zero"])):
        raise draft.error(key, f"expected {'0, 1, 2 or 3' if is_stage else 'a whole number'}, not {given}")
    if chosen is not None:
        return draft.substitute(key, given, chosen, "set by --from")
    if given is None:
        return default
    used = 2 if given == "auto" else min(given, most)
    return draft.substitute(
        key, given, used, "two take the same code as more; --from sets it" if not is_stage else "--from sets it"
    )


def _take_batch(draft: Draft) -> None:
    sizes = {key: draft.take_number(key) for key in _BATCH_KEYS}
    for key, given in sizes.items():
        if given is not None:
            draft.substitute(key, given, "small", "the same global batch at every layout")
    if all(isinstance(size, int) for size in (*sizes.values(), draft.number("gradient_accumulation_steps"))):
        draft.warn(
            f"{', '.join(_BATCH_KEYS)} and gradient_accumulation_steps are all fixed, so DeepSpeed starts on one "
            "number of DP ranks only. Change one of them when you move."
        )
    elif None not in sizes.values() and draft.get("gradient_accumulation_steps") is None:
        draft.put("gradient_accumulation_steps", "auto")  # DeepSpeed derives it from the two
