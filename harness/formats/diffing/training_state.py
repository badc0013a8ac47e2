"""The state that does not depend on the layout: weights, optimizer states, options, counters and the scaler."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch

from harness.deepspeed_names import SCALER_FIELDS
from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.diffing import trees
from harness.formats.diffing.closeness import measured
from harness.formats.diffing.notes import listed
from harness.formats.diffing.side import Side
from harness.formats.files.stand_ins import as_saved
from harness.formats.files.stored import AnyTensor, same_bytes
from harness.formats.model_file import excludes_frozen, first_names
from harness.formats.universal.layout import is_small
from harness.results import Comparison, Difference
from harness.scenario.settings import setting
from harness.state import names
from harness.state.compare import compare_snapshots, compare_values, key_differences
from harness.state.groups import numbered_like
from harness.state.names import FROZEN, Key
from harness.state.snapshot import Snapshot
from harness.state.values import leaves


def compare_state(expected: Side, actual: Side, pool: Executor) -> Comparison:
    if expected.checkpoint.is_unnamed != actual.checkpoint.is_unnamed:
        raise CheckpointError((expected if expected.checkpoint.is_unnamed else actual).checkpoint.immovable)
    comparison = compare_snapshots(*_small_values(expected.checkpoint, actual.checkpoint))
    comparison.add(_foreign_options(expected, actual, comparison))
    comparison.add(_settings(expected.checkpoint, actual.checkpoint))
    excused: set[Key] = set()
    for having, lacking in ((expected, actual), (actual, expected)):
        if left_out := left_out_frozen(lacking, having):
            comparison.not_compared.append(f"{listed(left_out)}: {lacking.given} was saved without its frozen weights")
            excused |= {(name, FROZEN) for name in left_out}
    found = key_differences(expected.entries, actual.entries)
    comparison.differences += [one for one in found if (one.param, one.state) not in excused]
    comparison.add(_compare_other_states(expected.checkpoint, actual.checkpoint))
    shared = [key for key in expected.entries if key in actual.entries]
    large = [key for key in shared if _is_large(key, expected.checkpoint, actual.checkpoint)]
    streamed = dict(zip(large, pool.map(functools.partial(_same_stretches, expected, actual), large), strict=True))
    for key in shared:
        if streamed.get(key):
            comparison.elements += math.prod(expected.checkpoint.shapes[key[0]])
        else:
            comparison.add(compare_entry(key, expected.read, actual.read))
    return comparison


def _small_values(*checkpoints: Checkpoint) -> tuple[Snapshot, Snapshot]:
    """With experts or a pipeline, the number and the order of the groups depend on the layout."""
    first, second = (Snapshot(checkpoint.small_values()) for checkpoint in checkpoints)
    if not any(checkpoint.ep or checkpoint.pp for checkpoint in checkpoints):
        return first, second
    if checkpoints[0].members == checkpoints[1].members:
        return first, second
    for own in (first, second):
        own.values = {key: value for key, value in own.values.items() if not names.is_group(key[0]) or key[1] != "moe"}
    return numbered_like(first, first), numbered_like(second, first)


def compare_entry(key: Key, expected: Callable[[Key], Any], actual: Callable[[Key], Any]) -> Comparison:
    first, second = expected(key), actual(key)
    if key[1] == FROZEN and isinstance(first, AnyTensor) and isinstance(second, AnyTensor):
        return trees.compare_bits(key, first, second)
    if _is_of_codes(first) != _is_of_codes(second) or (_is_of_codes(first) and first.dtype != second.dtype):
        return Comparison(differences=trees.differences(key[0], {key[1]: first}, {key[1]: second}))
    comparison = compare_values(key, first, second)
    comparison.differences = measured(comparison.differences, first, second)
    return comparison


def _is_of_codes(value: Any) -> bool:
    """Integers that were made floats keep their values and not their meaning. A count may be of either type."""
    return isinstance(value, torch.Tensor) and value.ndim > 0 and not value.is_floating_point()


def _compare_other_states(expected: Checkpoint, actual: Checkpoint) -> Comparison:
    comparison = Comparison(differences=key_differences(expected.other_states, actual.other_states))
    for key in filter(actual.other_states.__contains__, expected.other_states):
        owner, state = key
        found = trees.differences(owner, {state: expected.other_states[key]}, {state: actual.other_states[key]})
        reported = {difference.state for difference in found}
        for name, part in actual.parts(key).items():
            comparison.elements += part.numel() if isinstance(part, torch.Tensor) else 1
            if name not in reported and _holds_nan(part):  # which `trees` takes to equal itself
                found.append(Difference(owner, name, expected="numbers", actual="a NaN"))
        comparison.differences += found
    return comparison


def _holds_nan(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return bool(part.isnan().any())
    return any(isinstance(leaf, float) and math.isnan(leaf) for leaf in leaves(part))


def _is_large(key: Key, first: Checkpoint, second: Checkpoint) -> bool:
    if key not in first.stretches or key not in second.stretches:
        return False
    shape = tuple(first.shapes[key[0]])
    return not is_small(shape) and shape == tuple(second.shapes[key[0]])


def _same_stretches(expected: Side, actual: Side, key: Key) -> bool:
    first, second = expected.checkpoint.stretches[key](), actual.checkpoint.stretches[key]()
    return bool(first and second) and same_bytes(first, second, reject_nan=key[1] != FROZEN)


def left_out_frozen(lacking: Side, having: Side) -> list[str]:
    """The frozen weights that only one side has, because of `exclude_frozen_parameters` on either."""
    header, is_excluded = lacking.checkpoint.header, excludes_frozen(lacking.checkpoint)
    # That setting overlooks the second name of a tied weight. ZeRO-3 then saves it empty, and the others whole.
    are_empty = lacking.checkpoint.zero == 3 and having.checkpoint.zero < 3
    is_excluded_there = excludes_frozen(having.checkpoint)
    ties = (header.get("shared_params") or {}) if lacking.checkpoint.zero == 3 else first_names(header)

    def is_left_out(name: str) -> bool:
        if name not in header["module"]:
            return is_excluded(name)
        if are_empty and header.get("frozen_param_fragments") is None:
            return True
        first = ties.get(name, name)
        return is_excluded_there(first) and not is_excluded(first)

    return [key[0] for key in having.entries if key[1] == FROZEN and key not in lacking.entries and is_left_out(key[0])]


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
