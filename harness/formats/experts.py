"""How a checkpoint spreads its experts over the ranks, and the files of their weights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats import expert_names, ties
from harness.formats.contents import Checkpoint
from harness.formats.files import pickles
from harness.formats.files.stored import Stored
from harness.formats.folders import Listing, expert_file_name, unknown_layout
from harness.formats.stacked import Stacked
from harness.formats.stamps import STAMP, is_our_index
from harness.formats.universal.layout import GLOBAL_FILE
from harness.scenario.settings import setting

SEVERAL_DEGREES = "experts of several EP degrees"


def has_experts(header: dict[str, Any]) -> bool:
    """The client's state may have the first key too. Older releases do not write the second."""
    if not (isinstance(header.get("num_experts"), list) and header["num_experts"]):
        return False
    is_marked = "ds_autoep_layers" in header or "autoep_layers" in header
    return is_marked or any("deepspeed_moe." in name for name in header["module"] or ())


def degree_of(file: Path, header: dict[str, Any], listing: Listing) -> int:
    """The EP degree. A group's name says it too, but DeepSpeed's loaders overwrite that with an earlier run's."""
    if layers := expert_names.autoep_layers(header):
        _check_autoep(file, header, layers)
        return layers[0]["ep_size"]
    if "ep" in header.get(STAMP, {}):
        return header[STAMP]["ep"]
    if listing.is_universal:
        index = pickles.load(listing.folder / GLOBAL_FILE, lazy=True)
        if is_our_index(index):
            return index[STAMP]["ep"]
        return _degree_of_partitions(header, index)
    if header.get("param_shapes") is None:
        return _degree_at_zero0(file, header, listing)
    if (0, 0) not in listing.optimizers:
        return 1  # the reader says what is missing
    return _degree_of_partitions(header, pickles.load(listing.optimizers[0, 0], lazy=True)["optimizer_state_dict"])


def _degree_of_partitions(header: dict[str, Any], shard: dict[str, Any]) -> int:
    return header["dp_world_size"] // min(shard["partition_count"])


def _degree_at_zero0(file: Path, header: dict[str, Any], listing: Listing) -> int:
    saved = header.get("optimizer") or {}
    groups = saved.get("optimizer_state_dict", saved).get("param_groups", [])
    names = (re.fullmatch(r"ep_size_(\d+)", str(group.get("name"))) for group in groups if group.get("moe"))
    named = {int(match[1]) for match in names if match}
    if len(named) > 1:
        raise unknown_layout(file, SEVERAL_DEGREES)
    return max({max(listing.ep_optimizers, default=0) + 1, *named})


def _check_autoep(file: Path, header: dict[str, Any], layers: list[dict[str, Any]]) -> None:
    if len(layers) != len(header["num_experts"]):
        raise unknown_layout(file, "AutoEP beside MoE layers")
    if len({layer["ep_size"] for layer in layers}) > 1:
        raise unknown_layout(file, SEVERAL_DEGREES)
    for layer in layers:
        local = layer["num_experts"] // layer["ep_size"]
        for placed in setting(layer, "expert_placement.ranks", []):
            if list(placed["experts"]) != list(range(placed["rank"] * local, (placed["rank"] + 1) * local)):
                raise unknown_layout(file, "experts that are not placed in order")


def is_data_first(header: dict[str, Any]) -> bool:
    return bool(setting(header, "ds_config.use_data_before_expert_parallelism"))


def holders(checkpoint: Checkpoint, ep_rank: int) -> range:
    """The DP ranks that have the experts of that EP rank."""
    if is_data_first(checkpoint.header):
        count = checkpoint.dp // checkpoint.ep
        return range(ep_rank * count, (ep_rank + 1) * count)
    return range(ep_rank, checkpoint.dp, checkpoint.ep)


def join_files(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """Adds the experts to the header's module. Returns each EP rank's part of them, under global names."""
    header, by_rank = checkpoint.header, [dict[str, Any]() for _ in range(checkpoint.ep)]
    if checkpoint.zero == 3:  # their weights are in the shards alone
        return by_rank
    module = header["module"]
    ties.tie_again(module, ties.second_names(header))
    autoep = {layer["moe_layer_id"]: layer for layer in expert_names.autoep_layers(header)}
    for layer, count in enumerate(header["num_experts"]):
        if count % checkpoint.ep and len(set(header["num_experts"])) > 1:
            raise unknown_layout(checkpoint.folder, SEVERAL_DEGREES)
        if count % checkpoint.ep or checkpoint.dp % checkpoint.ep:
            raise CheckpointError(
                f"{checkpoint.folder}: {checkpoint.ep} EP ranks cannot share {count} experts and {checkpoint.dp} ranks"
            )
        files = [checkpoint.folder / expert_file_name(layer, expert) for expert in range(count)]
        checkpoint.module_files += files
        local = count // checkpoint.ep
        if autoep:
            for name, matrices in _matrices(files, autoep[layer]).items():
                module[name] = Stacked(matrices)
                for rank, own in enumerate(by_rank):
                    own[name] = Stacked(matrices[rank * local : (rank + 1) * local])
            continue
        for expert, file in enumerate(files):
            tensors = _one_expert(checkpoint, file, expert)
            module.update(tensors)
            by_rank[expert // local] |= tensors
    _name_all_buffers(header)
    return by_rank


def _one_expert(checkpoint: Checkpoint, file: Path, expert: int) -> dict[str, Any]:
    tensors = {}
    for key, value in _state_dict(file).items():
        name = key.removeprefix(".")  # as the names begin when the layer is the whole model
        if not (parsed := expert_names.parse(name)) or parsed.number != expert:
            raise CheckpointError(f"{file}: it holds {key}, which is not of expert {expert}")
        if name in checkpoint.module_sources:
            raise CheckpointError(f"{file}: it holds {key}, and so does {checkpoint.module_sources[name][0].name}")
        tensors[name], checkpoint.module_sources[name] = value, (file, key)
    return tensors


def _matrices(files: list[Path], layer: dict[str, Any]) -> dict[str, list[Stored]]:
    matrices: dict[str, list[Stored]] = {name: [] for name in expert_names.matrices_of(layer)}
    for expert, file in enumerate(files):
        content = _state_dict(file)
        if odd := set(content) ^ {f"{name}.{expert}" for name in matrices}:
            cause = "holds" if (key := min(odd)) in content else "lacks"
            raise CheckpointError(f"{file}: it {cause} {key}, so it is not the file of that layer and expert")
        for name, own in matrices.items():
            own.append(content[f"{name}.{expert}"])
            if (own[-1].shape, own[-1].dtype) != (own[0].shape, own[0].dtype):
                raise CheckpointError(f"{file}: its {name} has another shape or type than {files[0].name}'s")
    return matrices


def _state_dict(file: Path) -> dict[str, Any]:
    content = pickles.load(file, lazy=True)
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise CheckpointError(f"{file}: this is not the file of an expert")
    return content


def _name_all_buffers(header: dict[str, Any]) -> None:
    """The model file lists only those of the first EP rank."""
    listed = list(header.get("buffer_names") or ())
    of_experts = {parsed.numbered(0) for parsed in map(expert_names.parse, listed) if parsed}
    parsed_names = ((name, expert_names.parse(name)) for name in header["module"])
    others = [name for name, parsed in parsed_names if parsed and parsed.numbered(0) in of_experts]
    header["buffer_names"] = list(dict.fromkeys(listed + others))
