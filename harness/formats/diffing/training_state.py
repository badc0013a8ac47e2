"""The state that does not depend on the layout: weights, optimizer states, options, counters and the scaler."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from harness.deepspeed_names import SCALER_FIELDS
from harness.formats.contents import Checkpoint
from harness.formats.diffing import trees
from harness.formats.diffing.closeness import measured
from harness.formats.diffing.side import Side
from harness.formats.files.stand_ins import as_saved
from harness.formats.files.stored import AnyTensor, same_bytes
from harness.formats.universal.layout import is_small
from harness.results import Comparison
from harness.scenario.settings import setting
from harness.state import names
from harness.state.compare import compare_snapshots, compare_values, key_differences
from harness.state.names import FROZEN, Key
from harness.state.snapshot import Snapshot


def compare_state(expected: Side, actual: Side, pool: Executor) -> Comparison:
    comparison = compare_snapshots(*(Snapshot(side.checkpoint.small_values()) for side in (expected, actual)))
    comparison.add(_foreign_options(expected, actual, comparison))
    comparison.add(_settings(expected.checkpoint, actual.checkpoint))
    for difference in key_differences(expected.entries, actual.entries):
        having, lacking = (expected, actual) if difference.kind == "missing" else (actual, expected)
        if difference.state == FROZEN and _left_out_frozen(lacking, having, difference.param):
            comparison.not_compared.append(f"{difference.param}: {lacking.given} was saved without its frozen weights")
        else:
            comparison.differences.append(difference)
    shared = [key for key in expected.entries if key in actual.entries]
    large = [key for key in shared if _is_large(key, expected.checkpoint, actual.checkpoint)]
    streamed = dict(zip(large, pool.map(functools.partial(_same_stretches, expected, actual), large), strict=True))
    for key in shared:
        if streamed.get(key):
            comparison.elements += math.prod(expected.checkpoint.shapes[key[0]])
        else:
            comparison.add(compare_entry(key, expected.read, actual.read))
    return comparison


def compare_entry(key: Key, expected: Callable[[Key], Any], actual: Callable[[Key], Any]) -> Comparison:
    first, second = expected(key), actual(key)
    if key[1] == FROZEN and isinstance(first, AnyTensor) and isinstance(second, AnyTensor):
        return trees.compare_bits(key, first, second)
    comparison = compare_values(key, first, second)
    comparison.differences = measured(comparison.differences, first, second)
    return comparison


def _is_large(key: Key, first: Checkpoint, second: Checkpoint) -> bool:
    if key not in first.stretches or key not in second.stretches:
        return False
    shape = tuple(first.shapes[key[0]])
    return not is_small(shape) and shape == tuple(second.shapes[key[0]])


def _same_stretches(expected: Side, actual: Side, key: Key) -> bool:
    first, second = expected.checkpoint.stretches[key](), actual.checkpoint.stretches[key]()
    return bool(first and second) and same_bytes(first, second, reject_nan=key[1] != FROZEN)


def _left_out_frozen(lacking: Side, having: Side, name: str) -> bool:
    """`exclude_frozen_parameters` overlooks the second name of a tied weight, which ZeRO-3 then saves empty."""
    header = lacking.checkpoint.header
    is_saved_empty = lacking.checkpoint.zero == 3 and having.checkpoint.zero < 3 and name in header["module"]
    return is_saved_empty and header.get("frozen_param_fragments") is None


def _foreign_options(expected: Side, actual: Side, so_far: Comparison) -> Comparison:
    """Options that are objects. Our converter leaves them out, and the stock one keeps them among the rest."""
    comparison = Comparison()
    for group, name in expected.checkpoint.unread_options | actual.checkpoint.unread_options:
        owner, options = names.group_name(group), []
        for checkpoint in (expected.checkpoint, actual.checkpoint):
            held = checkpoint.groups[group] if group < len(checkpoint.groups) else {}
            held = held | {key[1]: value for key, value in checkpoint.unread_options.items() if key[0] == group}
            options.append({name: held[name]} if name in held else {})
        so_far.differences = [found for found in so_far.differences if (found.param, found.state) != (owner, name)]
        if any(side.is_ours and not held for side, held in zip((expected, actual), options, strict=True)):
            comparison.not_compared.append(f"{owner} {name}: it is an object, which the converter leaves out")
        else:
            comparison.differences += trees.differences(owner, *options)
    return comparison


def _settings(expected: Checkpoint, actual: Checkpoint) -> Comparison:
    comparison, first, second = Comparison(), _scaler_settings(expected), _scaler_settings(actual)
    one_release = expected.header.get("ds_version") == actual.header.get("ds_version")
    for difference in trees.differences(names.LOSS_SCALER, first, second):
        if difference.kind == "values" or one_release:
            comparison.differences.append(difference)
        else:
            comparison.not_compared.append(f"{names.LOSS_SCALER} {difference.state}: only one release saves it")
    clips = [{"clip_grad": clip} for clip in (_clip(expected), _clip(actual)) if clip is not None]
    if len(clips) == 2:
        comparison.differences += trees.differences(names.ENGINE, *clips)
    elif clips:
        comparison.not_compared.append(f"{names.ENGINE} clip_grad: only one of the two records it")
    return comparison


def _scaler_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    fields = vars(checkpoint.loss_scaler) if checkpoint.loss_scaler else {"dynamic": False}
    return {name: as_saved(value) for name, value in fields.items() if name not in SCALER_FIELDS}


def _clip(checkpoint: Checkpoint) -> Any:
    """ZeRO-3 has it only in its config, and so has ZeRO-0 without a wrapper."""
    if checkpoint.clip is not None:
        return checkpoint.clip
    return setting(checkpoint.header, "optimizer.clip_grad", setting(checkpoint.header, "ds_config.gradient_clipping"))
