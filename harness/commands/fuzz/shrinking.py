"""Makes a failing scenario small.

Hypothesis's shrinker takes hundreds of attempts, and here each costs a run on real ranks. This one knows what a
scenario is, tries the largest cuts first, and takes a few dozen.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from harness.commands.fuzz.examples import Example
from harness.results import Difference, Result
from harness.scenario.layout import Layout
from harness.strategies.kinds import is_valid

_MOST_ATTEMPTS = 60
_OPTIONAL_KEYS = ("frontend", "scheduler", "overflow", "deepspeed", "clip", "precision", "seed")
_TENSOR = re.compile(r"tensors\.(\d+)\.weight")


def signatures(result: Result) -> set[str]:
    """What tells one kind of failure from another, whatever the sizes and the names."""
    found = set()
    for check in result.failed_checks[:1]:
        first = check.differences[0] if check.differences else None
        found.add(f"{check.name}: {_subject(first)}" if first else check.name)
    if crash := result.crash:
        message = re.sub(r"[\d/]\S*|[({\[].*", "", crash.message.partition("\n")[0])
        functions = re.findall(r", in (\w+)\n", crash.detail) if crash.kind == "exception" else []
        stage = crash.stage.rstrip("0123456789 ")
        place = f" in {functions[-1]}" if functions else ""
        found.add(f"{stage}: {' '.join(message.split()[:8])}{place}")
    return found


def _subject(difference: Difference) -> str:
    owner = difference.param.strip("<>").rstrip("0123456789 ") if difference.param.startswith("<") else ""
    what = (
        "a group's options"
        if owner == "group" and difference.state != "gradient_scale"
        else f"{owner} {difference.state}"
    )
    return f"{what.strip()} ({difference.kind})"


def shrink(example: Example, still_fails: Callable[[Example], bool]) -> Example:
    """A smaller example that fails in the same way. Each kind of cut is tried until it stops working."""
    tried = {json.dumps(example, sort_keys=True)}
    for cuts in (
        _fewer_keys,
        _fewer_phases,
        _fewer_parameters,
        _plainer_phases,
        _plainer_groups,
        _smaller_shapes,
        _fewer_keys,
    ):
        candidates = cuts(example)
        while len(tried) <= _MOST_ATTEMPTS and (candidate := next(candidates, None)):
            text = json.dumps(candidate, sort_keys=True)
            if text not in tried and is_valid(candidate):
                tried.add(text)
                if still_fails(candidate):
                    example, candidates = candidate, cuts(candidate)
    return example


def _without(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _all_then_each(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys, *([key] for key in keys)] if keys else []


def _fewer_keys(example: Example) -> Iterator[Example]:
    optional = [key for key in _OPTIONAL_KEYS if key in example]
    yield from (_without(example, *keys) for keys in _all_then_each(optional))
    if example.get("kernels") == "native":
        yield example | {"kernels": "portable"}  # without the key, it would depend on the device
    model = example["model"]
    for keys in _all_then_each([key for key in ("tied", "buffers", "unused", "kv_heads", "lora") if key in model]):
        yield example | {"model": _without(model, *keys)}


def _fewer_phases(example: Example) -> Iterator[Example]:
    phases = example["phases"]
    for keys in _all_then_each([key for key in ("load", "clip") if any(key in phase for phase in phases)]):
        yield example | {"phases": [_without(phase, *keys) for phase in phases]}
    for rest in (phases[:-1], phases[1:]) if len(phases) > 1 else ():
        yield example | {"phases": [_without(rest[0], "resume", "load"), *rest[1:]]}


def _plainer_phases(example: Example) -> Iterator[Example]:
    phases = example["phases"]
    degrees = {axis.name: 1 for axis in fields(Layout) if axis.default == 1}
    plainest: dict[str, Any] = {"deepspeed": {}, **degrees, "steps": 1, "dp": 1}
    cuts: list[dict[str, Any]] = [plainest, *({key: value} for key, value in plainest.items()), {"dp": 2}]
    for changes in cuts:
        for chosen in [range(len(phases)), *([index] for index in range(len(phases)))]:
            smaller = [_reduced(phase, changes) if index in chosen else phase for index, phase in enumerate(phases)]
            yield example | {"phases": smaller}


def _reduced(phase: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return phase | {key: value and min(value, phase.get(key, value)) for key, value in changes.items()}


def _plainer_groups(example: Example) -> Iterator[Example]:
    groups = example["optimizer"]
    for index, group in enumerate(groups):
        bare = {key: group[key] for key in ("params", "type", "lr") if key in group}
        for plainer in (bare | {"type": "adamw"}, bare):
            yield example | {"optimizer": [*groups[:index], plainer, *groups[index + 1 :]]}
    for index in range(1, len(groups)):
        joined = groups[0] | {"params": groups[0]["params"] + groups[index]["params"]}
        yield example | {"optimizer": [joined, *groups[1:index], *groups[index + 1 :]]}


def _fewer_parameters(example: Example) -> Iterator[Example]:
    indices = list(range(len(example["model"].get("shapes", []))))
    halves = [indices[: len(indices) // 2], indices[len(indices) // 2 :]] if len(indices) > 3 else []
    for kept in halves + [[other for other in indices if other != index] for index in indices]:
        yield _keeping(example, kept)


def _keeping(example: Example, kept: list[int]) -> Example:
    def renamed(names: list[str]) -> list[str]:
        numbers = [int(_TENSOR.sub(r"\1", name)) for name in names]
        return [f"tensors.{kept.index(number)}.weight" for number in numbers if number in kept]

    smaller = copy.deepcopy(example)
    model = smaller["model"]
    model |= {key: renamed(model[key]) for key in ("frozen", "unused") if key in model}
    model["shapes"] = [model["shapes"][index] for index in kept]
    groups = [group | {"params": renamed(group["params"])} for group in smaller["optimizer"]]
    smaller["optimizer"] = [group for group in groups if group["params"]]
    peaks = smaller.get("scheduler", {}).get("warmup_max_lr")
    if isinstance(peaks, list):
        peaks[:] = [peak for peak, group in zip(peaks, groups, strict=True) if group["params"]]
    return smaller


def _smaller_shapes(example: Example) -> Iterator[Example]:
    shapes = example["model"].get("shapes", [])
    for largest in (2, 4) if shapes else ():
        yield example | {"model": example["model"] | {"shapes": [[min(n, largest) for n in shape] for shape in shapes]}}
