"""The optimizer's state of a model with experts. The DP ranks of one EP rank partition its experts among them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats import expert_names, experts
from harness.formats.contents import Checkpoint
from harness.formats.files import pickles
from harness.formats.folders import ep_optimizer_file_name, unknown_layout
from harness.formats.model_file import module_weights
from harness.formats.stamps import STAMP
from harness.formats.zero import agreement
from harness.formats.zero.joined_state import JoinedState
from harness.formats.zero.partitioned import (
    Shards,
    add_frozen_fragments,
    inner_state,
    optimizer_states,
    read_sub_groups,
    read_zero12,
)
from harness.formats.zero.tp_rank_state import TpRankState
from harness.formats.zero.unpartitioned import read_all_zero0, zero0_state

OTHER_EXPERTS = "experts that are neither MoE's nor AutoEP's"


def read_experts(checkpoint: Checkpoint, models: Shards, files: Shards, strict: bool) -> TpRankState:
    by_rank = experts.join_files(checkpoint)
    dense = {name: value for name, value in checkpoint.header["module"].items() if not _is_experts(checkpoint, name)}
    shards = optimizer_states(files)
    agreement.check_shard_counts(shards)
    if checkpoint.zero == 3:
        parts = _read_zero3(checkpoint, models, shards)
    elif checkpoint.zero:
        parts = _read_zero12(checkpoint, shards, by_rank, strict)
    else:
        parts = _read_zero0(checkpoint, dense, by_rank)
    joined = JoinedState(parts[0].groups, stacked=checkpoint.stacked)
    for rank, part in enumerate(parts):
        joined.add(part, f"EP rank {rank}" if rank < checkpoint.ep else "every EP rank")
    file = checkpoint.model_files[0]
    if checkpoint.zero == 3 and strict:
        agreement.check_step_counts(file, checkpoint.header, shards, joined)
    if checkpoint.zero < 3 and not joined.unnamed:
        frozen = TpRankState([])
        frozen.add_frozen(module_weights(checkpoint.header), joined.group_of, file)
        joined.add(frozen, "every EP rank")
    for name, count in checkpoint.stacked.items():
        if name in joined.shapes and joined.shapes[name][0] != count:
            raise CheckpointError(f"{file}: the ranks hold {joined.shapes[name][0]} of the {count} experts of {name}")
    return joined


def _is_experts(checkpoint: Checkpoint, name: str) -> bool:
    return name in checkpoint.stacked or expert_names.parse(name) is not None


class _Names:
    """Gives an EP rank's parameters their global names."""

    def __init__(self, checkpoint: Checkpoint, own: dict[str, Any]) -> None:
        self.file, self.own = checkpoint.model_files[0], own
        self.firsts: dict[str, int] = {}  # by layer
        for expert in filter(None, map(expert_names.parse, own)):
            self.firsts.setdefault(expert.layer, expert.number)

    def __call__(self, name: str) -> str:
        if not (expert := expert_names.parse(name or "")):
            return name
        global_name = expert.numbered(self.firsts.get(expert.layer, 0) + expert.number)
        if global_name not in self.own:
            raise CheckpointError(f"{self.file}: the optimizer has {name}, which is in no expert's file")
        return global_name


def _expert_groups(checkpoint: Checkpoint) -> set[int]:
    """The groups, or ZeRO-3's sub-groups, that hold experts."""
    kinds = [{_is_experts(checkpoint, name) for name in shapes} for shapes in checkpoint.header["param_shapes"]]
    if checkpoint.ep > 1 and any(len(own) > 1 for own in kinds):
        raise unknown_layout(checkpoint.model_files[0], "experts that share a group with other parameters")
    return {index for index, own in enumerate(kinds) if True in own}


def _read_zero12(
    checkpoint: Checkpoint, shards: Shards, by_rank: list[dict[str, Any]], strict: bool
) -> list[TpRankState]:
    header, file, of_experts = checkpoint.header, checkpoint.model_files[0], _expert_groups(checkpoint)
    groups = inner_state(shards[0][1])["param_groups"]
    for index, (group, count) in enumerate(zip(groups, shards[0][1]["partition_count"], strict=True)):
        if group.get("moe") and header["param_shapes"][index] and index not in of_experts:
            raise unknown_layout(file, OTHER_EXPERTS)
        if index in of_experts and count * checkpoint.ep != checkpoint.dp:
            raise unknown_layout(file, experts.SEVERAL_DEGREES)
    parts, weights = [], module_weights(header)
    for rank, own in enumerate(by_rank):
        named = _Names(checkpoint, own)
        shapes = [
            {named(name): shape for name, shape in local.items()} if index in of_experts else local
            for index, local in enumerate(header["param_shapes"])
        ]
        holders = [shards[dp_rank] for dp_rank in experts.holders(checkpoint, rank)]
        parts.append(read_zero12(header | {"param_shapes": shapes}, holders, of_experts))
        if strict:
            agreement.check_weights(file, own, parts[-1])
    parts.append(read_zero12(header, shards, set(range(len(groups))) - of_experts))
    if strict:
        agreement.check_weights(file, weights, parts[-1])
    return parts


def _read_zero3(checkpoint: Checkpoint, models: Shards, shards: Shards) -> list[TpRankState]:
    header, of_experts, parts = checkpoint.header, _expert_groups(checkpoint), []
    for rank in range(checkpoint.ep):
        holders = experts.holders(checkpoint, rank)
        for position, dp_rank in enumerate(holders):
            (file, shard), model = shards[dp_rank], models[dp_rank][1]
            recorded = {own["sub_group"]: own for own in shard.get("ds_zero_partition_groups", ())}
            places = {
                (own["partition_rank"], own["partition_count"])
                for index, own in recorded.items()
                if index in of_experts
            }
            ep_ranks = {layer["ep_rank"] for layer in expert_names.autoep_layers(model)}
            if places != {(position, len(holders))} or ep_ranks != {rank}:
                raise unknown_layout(file, "experts that ZeRO-3 has partitioned over other ranks than usual")
        parts.append(read_sub_groups(header, [shards[dp_rank] for dp_rank in holders], of_experts))
    parts.append(read_sub_groups(header, shards, set(range(len(header["param_shapes"]))) - of_experts))
    add_frozen_fragments(parts[-1], models)
    return parts


def _read_zero0(checkpoint: Checkpoint, dense: dict[str, Any], by_rank: list[dict[str, Any]]) -> list[TpRankState]:
    """Each EP rank saves its whole optimizer, so each has a copy of the state of what is not an expert."""
    views = []
    for rank, own in enumerate(by_rank):
        file = checkpoint.folder / ep_optimizer_file_name(rank)
        content = _read_ep_optimizer(checkpoint, file, rank)
        view = {key: value for key, value in checkpoint.header.items() if key != STAMP}
        view |= {"module": dense | own, "optimizer": content["optimizer"]}
        groups = [group.get("param_names") for group in zero0_state(view)["param_groups"]]
        stamp, named = content.get(STAMP, {"groups": groups, "frozen": []}), _Names(checkpoint, own)
        if None not in stamp["groups"]:
            renamed = [list(map(named, names)) for names in stamp["groups"]]
            view[STAMP] = {"groups": renamed, "frozen": list(map(named, stamp["frozen"]))}
        views.append((file, view))
    agreement.check_same(views, "groups' options", lambda view: agreement.options_in(zero0_state(view)))
    agreement.check_same(views, "loss scale", lambda view: view["optimizer"].get("cur_scale"))
    return read_all_zero0(views)


def _read_ep_optimizer(checkpoint: Checkpoint, file: Path, rank: int) -> dict[str, Any]:
    content = pickles.load(file, lazy=True)
    if not isinstance(content, dict) or not isinstance(content.get("optimizer"), dict):
        raise CheckpointError(f"{file}: the checkpoint holds no optimizer state")
    due = {"ep_rank": rank, "ep": checkpoint.ep, "global_steps": checkpoint.header["global_steps"]}
    if (found := {key: content.get(STAMP, due)[key] for key in due}) != due:
        raise CheckpointError(
            f"{file}: it is of EP rank {found['ep_rank']} of {found['ep']} at step {found['global_steps']}, and not "
            f"of rank {rank} of {checkpoint.ep} at step {due['global_steps']}"
        )
    rest = {key: value for key, value in content.items() if key != "optimizer"}
    checkpoint.shards[0, rank] = (file, {"optimizer_state_dict": content["optimizer"], **rest})
    checkpoint.files.append(file)
    return content
