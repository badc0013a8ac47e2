"""The flat partitions of ZeRO-1, 2 and 3."""

from __future__ import annotations

import bisect
import math
from collections.abc import Container
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.files.stored import AnyTensor, flattened
from harness.formats.stamps import WHOLE_STATE
from harness.formats.zero.states import checked_state, not_understood, shaped_like
from harness.formats.zero.tp_rank_state import TpRankState
from harness.optimizers.families.muon import MOMENTUM
from harness.scenario.settings import offloads_optimizer
from harness.state.names import FROZEN, MASTER

Shards = list[tuple[Path, dict[str, Any]]]  # one TP rank's files and their contents, by DP rank

_ALIGNMENT = 2  # ZeRO-1/2 pads a group until every rank's partition has an even length


def inner_state(shard: dict[str, Any]) -> dict[str, Any]:
    """The wrapped optimizer's own `state_dict()`."""
    inner = shard.get(WHOLE_STATE) or shard.get("optimizer_state_dict") or shard["base_optimizer_state"]
    if not isinstance(inner, dict):
        raise CheckpointError(
            "this checkpoint was saved with 'elastic_checkpoint: true', which drops the groups' options, "
            "their learning rates among them; save it with the elastic-checkpoint fix or without that setting"
        )
    return inner


def optimizer_states(files: Shards) -> Shards:
    """What DeepSpeed's wrapper has saved in each of the shards' files."""
    return [(file, content["optimizer_state_dict"]) for file, content in files]


def read_zero12(header: dict[str, Any], shards: Shards, only: Container[int] | None = None) -> TpRankState:
    """A group's parameters lie end to end, and each rank has one stretch of that. `only` picks some groups.

    Positions come from `param_shapes`. The shards' own `param_slice_mappings` are wrong under round_robin_gradients.
    """
    rank_state = TpRankState(inner_state(shards[0][1])["param_groups"])
    _check_count(len(header["param_shapes"]), len(rank_state.groups), "groups", shards[0][0])
    for group, shapes in enumerate(header["param_shapes"]):
        if only is not None and group not in only:
            continue
        gaps = (shards[0][1].get("param_alignment_paddings") or {group: [0] * len(shapes)})[group]
        offsets, end = {}, 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            rank_state.group_of[name], rank_state.shapes[name], offsets[name] = group, tuple(shape), end
            end += math.prod(shape) + gap
        size = -(-end // (_ALIGNMENT * len(shards))) * _ALIGNMENT
        names, starts = list(offsets), list(offsets.values())
        for rank, (file, shard) in enumerate(shards):
            low, high = rank * size, min((rank + 1) * size, end)
            inner, master = inner_state(shard), shard["single_partition_of_fp32_groups"][group]
            if not max(0, high - low) <= len(master) <= size:
                raise CheckpointError(
                    f"{file}: group {group} has {len(master)} weights here, and {size} by the model file"
                )
            state = checked_state(inner["state"].get(inner["param_groups"][group]["params"][0], {}), group, file)
            near = names[max(0, bisect.bisect_right(starts, low) - 1) : bisect.bisect_left(starts, high)]
            sizes = {name: math.prod(shapes[name]) for name in near}
            held = {name: n for name, n in sizes.items() if n and offsets[name] < high and offsets[name] + n > low}
            is_muons = rank_state.groups[group].get("use_muon") and MOMENTUM in state
            by_matrix = is_muons and keeps_whole_momenta(header, shard)
            if by_matrix:
                _add_whole_momenta(rank_state, state[MOMENTUM], held, group, file)
            partition_shaped = {key: value for key, value in state.items() if not (by_matrix and key == MOMENTUM)}
            owner = f"<partition of group {group} on DP rank {rank}>"
            flat = {MASTER: master} | flat_states(rank_state, owner, partition_shaped, size, group, file)
            for name, count in held.items():
                first, last = max(low, offsets[name]), min(high, offsets[name] + count)
                rank_state.add_state(name, state, flat, slice(first - low, last - low), first - offsets[name], file)
    return rank_state


def flat_states(
    rank_state: TpRankState, owner: str, state: dict[str, Any], size: int, group: int, file: Path
) -> dict[str, AnyTensor]:
    """The states that lie element for element beside a flat partition. The others are noted as `owner`'s."""
    flat = shaped_like(state, (size,))
    rank_state.add_loose(owner, {key: value for key, value in state.items() if key not in flat}, (size,), group, file)
    return flat


def keeps_whole_momenta(header: dict[str, Any], shard: dict[str, Any]) -> bool:
    """Optimizer offload and BF16_Optimizer, which writes no zero_stage, partition Muon's momentum like any state."""
    return "zero_stage" in shard and not offloads_optimizer(header["ds_config"])


def _add_whole_momenta(rank_state: TpRankState, momentum: Any, held: dict[str, int], group: int, file: Path) -> None:
    """Each rank keeps, end to end, the whole momentum of every matrix that touches its partition."""
    if not held:
        return
    if momentum.shape != (sum(held.values()),):
        expected = f"{sum(held.values())} (whole matrices)"
        raise CheckpointError(not_understood(file, MOMENTUM, group, momentum.numel(), expected))
    start = 0
    for name, size in held.items():
        rank_state.add_span((name, MOMENTUM), 0, momentum[start : start + size], file)
        start += size


def read_zero3(models: Shards, shards: Shards) -> TpRankState:
    rank_state = read_sub_groups(models[0][1], shards)
    add_frozen_fragments(rank_state, models)
    return rank_state


def read_sub_groups(header: dict[str, Any], shards: Shards, only: Container[int] | None = None) -> TpRankState:
    """At ZeRO-3 every parameter is cut into equal parts, and a sub-group's parts lie end to end on each rank."""
    rank_state = TpRankState(inner_state(shards[0][1])["param_groups"])
    group_of = {sub_group: index for index, group in enumerate(rank_state.groups) for sub_group in group["params"]}
    for rank, (file, shard) in enumerate(shards):
        _check_count(len(header["param_shapes"]), len(shard["fp32_flat_groups"]), "sub-groups", file)
        for sub_group, shapes in enumerate(header["param_shapes"]):
            if only is not None and sub_group not in only:
                continue
            group, master = group_of[sub_group], shard["fp32_flat_groups"][sub_group]
            size = sum(_part(shape, rank, len(shards))[0] for shape in shapes.values())
            if len(master) != size:
                raise CheckpointError(
                    f"{file}: group {group} has {len(master)} weights here, and {size} by the model file"
                )
            state = checked_state(inner_state(shard)["state"].get(sub_group, {}), group, file)
            owner = f"<partition of sub-group {sub_group} on DP rank {rank}>"
            flat = {MASTER: master} | flat_states(rank_state, owner, state, size, group, file)
            offset = 0
            for name, shape in shapes.items():
                rank_state.group_of[name], rank_state.shapes[name] = group, tuple(shape)
                length, real = _part(shape, rank, len(shards))
                if real:
                    rank_state.add_state(name, state, flat, slice(offset, offset + real), rank * length, file)
                offset += length
    return rank_state


def add_frozen_fragments(rank_state: TpRankState, models: Shards) -> None:
    for rank, (file, model) in enumerate(models):
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            length, real = _part(shape, rank, len(models))
            if real and name not in rank_state.group_of:  # one that was frozen later keeps its master weights
                rank_state.shapes[name] = tuple(shape)
                fragment = flattened(model["frozen_param_fragments"][name])
                rank_state.add_span((name, FROZEN), rank * length, fragment[:real], file)


def _part(shape: Any, rank: int, ranks: int) -> tuple[int, int]:
    """The length of a rank's part of a parameter, and how much of it is not padding."""
    length = -(-math.prod(shape) // ranks)
    return length, max(0, min(length, math.prod(shape) - rank * length))


def _check_count(listed: int, found: int, what: str, file: Path) -> None:
    if listed != found:
        raise CheckpointError(f"{file}: it has {found} {what}, and the model file lists {listed}")
