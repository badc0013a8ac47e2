"""All that a model file or a shard holds besides the training state."""

from __future__ import annotations

from typing import Any

from harness.deepspeed_names import COUNTERS
from harness.formats.contents import Checkpoint
from harness.formats.diffing import trees
from harness.formats.diffing.closeness import CLIENT
from harness.formats.diffing.notes import listed
from harness.formats.diffing.side import Side
from harness.formats.diffing.training_state import left_out_frozen
from harness.formats.files.stand_ins import holds_foreign
from harness.formats.files.stored import AnyTensor
from harness.formats.model_file import buffer_names
from harness.formats.stamps import STAMP, UNSCALED_MOMENTUM, WHOLE_STATE
from harness.formats.universal.layout import GROUP_MEMBERS, SUB_GROUP_MEMBERS
from harness.results import Comparison, Difference

_MODULE = "<module>"
# Records of where the elements lie. A key that is on no list here is the client's.
_MODEL_RECORDS = (
    *("buffer_names", "param_shapes", "frozen_param_shapes", "shared_params", "dp_world_size", "mp_world_size"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info", "ds_version", STAMP, UNSCALED_MOMENTUM),
)
_EXPERT_RECORDS = ("num_experts", "ds_autoep_layers", "autoep_layers")
_INFO, _REWRITTEN = "universal_checkpoint_info", ("expert_parameter_patterns", "ds_autoep_layers")
_COMPARED_ELSEWHERE = ("module", "optimizer", "frozen_param_fragments", "lr_scheduler", "ds_config", *COUNTERS)
_EMPTY_UNLESS_USED = ("data_sampler", "random_ltd", "sparse_tensor_module_names")
_MASTERS = ("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups", "fp32_groups_flat")
_INNER = (WHOLE_STATE, "optimizer_state_dict", "base_optimizer_state")
_SHARD_RECORDS = (
    *("zero_stage", "partition_count", "group_paddings", "param_alignment_paddings", "param_slice_mappings"),
    *("universal_checkpoint_info", "ds_zero_partition_groups", "ds_version", "base_optimizer_state_step", "numbering"),
    *("loss_scaler", "dynamic_loss_scale", "clip_grad", "cur_scale", "cur_iter", "last_overflow_iter", "scale_factor"),
    *("scale_window", "cur_hysteresis", "param_groups", GROUP_MEMBERS, SUB_GROUP_MEMBERS, STAMP),
    *(*_MASTERS, *_INNER),
)


def compare_own_state(expected: Side, actual: Side) -> Comparison:
    """The client's state and the modules' own, and where ranks differ in it, each rank's."""
    firsts = [_own_state(side, side.checkpoint.header) for side in (expected, actual)]
    comparison = Comparison(differences=trees.differences(CLIENT, *(first["client"] for first in firsts)))
    comparison.differences += trees.differences(_MODULE, *(first["extra"] for first in firsts))
    paired = [rank for rank in expected.models if rank in actual.models and _are_alike(expected, actual, rank)]
    reported = {found.path for found in trees.walk("", *firsts)}
    for rank in filter(any, paired):
        (file, first), (_, second) = expected.models[rank], actual.models[rank]
        walk = trees.walk(file.name, _own_state(expected, first), _own_state(actual, second))
        comparison.differences += [found.difference for found in walk if found.path not in reported]
    for side, first in zip((expected, actual), firsts, strict=True):
        own = {
            ".".join(found.path[1:3]): None
            for rank in sorted(side.models.keys() - set(paired))
            for found in trees.walk("", first, _own_state(side, side.models[rank][1]))
        }
        if own:
            comparison.not_compared.append(
                f"other ranks' own {listed(own)} in {side.given}: the other checkpoint has no such rank's model file"
            )
        if idle := side.checkpoint.idle_copies:
            comparison.not_compared.append(f"{listed(idle)} in {side.given}: it has never had a gradient")
    configs = (side.checkpoint.header["ds_config"] for side in (expected, actual))
    if settings := {".".join(found.path[:2]) or "path": None for found in trees.walk("", *configs)}:
        comparison.not_compared.append(f"the config's {listed(settings)}: not the same, but no load reads the config")
    return comparison


def _are_alike(first: Side, second: Side, rank: tuple[int, int]) -> bool:
    """Whether the rank has the same place in both runs."""
    return first.ranks == second.ranks or not any(rank) or (rank[1] == 0 and first.ranks[0] == second.ranks[0])


def client_state(model: dict[str, Any], has_experts: bool = False) -> dict[str, Any]:
    client = {key: value for key, value in model.items() if key not in (*_MODEL_RECORDS, *_COMPARED_ELSEWHERE)}
    if has_experts:
        client = {key: value for key, value in client.items() if key not in _EXPERT_RECORDS}
    return {key: value for key, value in client.items() if key not in _EMPTY_UNLESS_USED or value}


def _own_state(side: Side, model: dict[str, Any]) -> dict[str, dict[str, Any]]:
    client = client_state(model, bool(side.checkpoint.ep))
    extra, buffers, names = {}, {}, buffer_names(model)
    for name, value in model["module"].items():
        if not isinstance(value, AnyTensor) or name.endswith("_extra_state"):
            extra[name] = value
        elif name in names or (side.checkpoint.zero == 3 and name not in side.checkpoint.shapes and value.numel()):
            buffers[name] = value
    # The stages' schedulers have been found to agree, and their groups may be numbered in any way.
    scheduler = {} if side.checkpoint.pp else model.get("lr_scheduler") or {}
    return {"client": client, "extra": extra, "buffers": buffers, "scheduler": scheduler}


def compare_records(expected: Side, actual: Side) -> Comparison:
    """Two saves at one layout keep the same records of it, which loaders trust. Other layouts have other records."""
    comparison, one_layout = Comparison(), expected.layout == actual.layout
    left_out = {*left_out_frozen(expected, actual), *left_out_frozen(actual, expected)}
    for rank in sorted(expected.models.keys() & actual.models.keys()) if one_layout else ():
        (file, first), (_, second) = expected.models[rank], actual.models[rank]
        both = _model_records(first, left_out), _model_records(second, left_out)
        if expected.is_stock != actual.is_stock and expected.checkpoint.stacked:
            both = _without_rewritten(both[0]), _without_rewritten(both[1])
            comparison.not_compared.append(f"{listed(_REWRITTEN)} in {_INFO}: the stock converter rewrites them")
        comparison.differences += _record_differences(file.name, *both)
    firsts, seconds = _optimizer_records(expected), _optimizer_records(actual)
    paired = firsts.keys() & seconds.keys() if one_layout else set()
    for rank in sorted(paired):
        (name, first), (_, second) = firsts[rank], seconds[rank]
        if expected.is_stock != actual.is_stock:  # its converter keeps most of rank 0's shard, and the rest of no other
            kept = first.keys() & second.keys()
            first, second = (
                {k: v for k, v in r.items() if k in kept or k not in _SHARD_RECORDS} for r in (first, second)
            )
            native = second if expected.is_stock else first
            if "group_paddings" in native:  # it cuts the padding off
                native["group_paddings"] = [0] * len(native["group_paddings"])
            if expected.checkpoint.ep and isinstance(native.get("partition_count"), list):  # it puts the DP size in all
                native["partition_count"] = [expected.checkpoint.dp] * len(native["partition_count"])
        comparison.differences += _record_differences(name, first, second)
    for side, records in ((expected, firsts), (actual, seconds)):
        unpaired = (records[rank][1] for rank in sorted(records.keys() - paired))
        if unknown := {str(key): None for content in unpaired for key in content if key not in _SHARD_RECORDS}:
            comparison.not_compared.append(
                f"{listed(unknown)} in the optimizer's files of {side.given}: the other checkpoint has no such file"
            )
    if one_layout and expected.is_stock and actual.is_stock:
        comparison.differences += trees.differences("zero", expected.checkpoint.remarks, actual.checkpoint.remarks)
    else:
        for side in (side for side in (expected, actual) if side.is_stock and side.checkpoint.remarks):
            keys = (str(key) for remarks in side.checkpoint.remarks.values() for key in remarks)
            comparison.not_compared.append(f"{listed(keys)} in {side.given}: the stock converter's notes for TP")
    for side in (side for side in (expected, actual) if "fp32_flat_groups" in side.checkpoint.index):
        comparison.not_compared.append(f"the tensors in zero/optimizer_state.pt of {side.given}: no load reads them")
    return comparison


def _record_differences(name: str, first: dict[str, Any], second: dict[str, Any]) -> list[Difference]:
    one_sided = (first.keys() ^ second.keys()) & {STAMP, UNSCALED_MOMENTUM}  # one was saved with the fixes
    first, second = ({key: value for key, value in r.items() if key not in one_sided} for r in (first, second))
    return trees.differences(name, first, second)


def _model_records(model: dict[str, Any], left_out: set[str]) -> dict[str, Any]:
    records = {key: model[key] for key in (*_MODEL_RECORDS, *_EXPERT_RECORDS, *_EMPTY_UNLESS_USED) if key in model}
    shapes, fragments = (model.get(key) or {} for key in ("frozen_param_shapes", "frozen_param_fragments"))
    records["frozen_param_shapes"] = {name: shape for name, shape in shapes.items() if name not in left_out}
    records["frozen_param_fragments"] = {name: own.numel() for name, own in fragments.items() if name not in left_out}
    if model.get("param_shapes") is not None:  # so the optimizer is in the shards
        records["optimizer"] = model.get("optimizer")
    return records


def _without_rewritten(records: dict[str, Any]) -> dict[str, Any]:
    return records | {_INFO: {key: value for key, value in records.get(_INFO, {}).items() if key not in _REWRITTEN}}


def _optimizer_records(side: Side) -> dict[tuple[int, int], tuple[str, dict[str, Any]]]:
    checkpoint = side.checkpoint
    if checkpoint.zero == 0 and not checkpoint.shards:
        if checkpoint.is_flat or checkpoint.ep:  # a conversion, whose model files have one rank's part
            return {}
        return {rank: (file.name, _rest_of(model["optimizer"])) for rank, (file, model) in side.models.items()}
    if side.is_stock:
        index = checkpoint.index
        if checkpoint.pp and GROUP_MEMBERS in index:  # it is the first stage's, but for the later stages' groups
            index = index | {"param_groups": index["param_groups"][: len(checkpoint.header["param_shapes"])]}
        return {(0, 0): ("zero/optimizer_state.pt", _rest_of(index))}
    records_by_rank = {}
    for rank, (file, content) in checkpoint.shards.items():
        outer = {key: value for key, value in content.items() if key not in ("optimizer_state_dict", "ds_config")}
        outer.pop("ds_version", None)  # all files have been found to agree on it
        records_by_rank[rank] = (file.name, _rest_of(content["optimizer_state_dict"]) | outer)
    return records_by_rank


def unknown_keys(checkpoint: Checkpoint) -> list[str]:
    """What the optimizer of a native checkpoint has saved that is neither its state nor a record of DeepSpeed's."""
    saved = [shard["optimizer_state_dict"] for _, shard in checkpoint.shards.values()]
    saved = saved or [checkpoint.header["optimizer"]]
    return list({str(key): None for own in saved for key in _rest_of(own) if key not in _SHARD_RECORDS})


def _rest_of(saved: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict()`, less the weights, states and options that have been compared already."""
    inner_key = next((key for key in _INNER if isinstance(saved.get(key), dict)), None)
    inner = saved[inner_key] if inner_key else saved
    rest = {key: value for key, value in (saved | inner).items() if key not in (inner_key, "state", "param_groups")}
    rest.pop("overflow", None)  # of the last step. The next one finds its own
    if not saved.get("dynamic_loss_scale"):
        rest.pop("cur_iter", None)  # which a static scale counts and never reads
    rest |= {key: len(saved[key]) for key in _MASTERS if key in saved}
    groups = inner["param_groups"]
    rest["numbering"] = _numbering(groups)
    numbers = {number for group in groups for number in group["params"]}
    return rest | {f"state.{key}": state for key, state in inner.get("state", {}).items() if key not in numbers}


def _numbering(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With the options that are objects, on which ranks need not agree."""
    return [
        {key: value for key, value in group.items() if key in ("params", "param_names") or holds_foreign(value)}
        for group in groups
    ]
