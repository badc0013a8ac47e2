"""The private attributes of DeepSpeed that capture reads, each behind a name.

Positions are read off the tensors' memory where that is possible. The converter and the loader compute theirs, so
that a mistake in either cannot cancel out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from harness.deepspeed_names import SCALER_FIELDS
from harness.errors import HarnessError
from harness.optimizers.families.muon import FAMILY as MUONS
from harness.optimizers.family import StateKind
from harness.state.snapshot import Shard

_SCALER_SETTINGS = ("dynamic", "scale_factor", "scale_window", "min_loss_scale")
_SCALER_SYNONYMS = {"min_loss_scale": "min_scale"}  # ZeRO-0's name, and ZeRO's


class Slot(NamedTuple):
    """`size` elements of `parameter`, from `start`, lie in a master tensor from `offset`."""

    parameter: Any
    start: int
    offset: int
    size: int


class MasterTensor(NamedTuple):
    tensor: torch.Tensor
    group: int
    slots: list[Slot]
    whole_states: tuple[str, ...] = ()  # that hold all of each slot's parameter, and not only the slot
    is_flat: bool = True  # or it is one parameter, in its own shape


def inner_optimizer(engine: Any) -> Any:
    """The torch optimizer that really steps, inside whatever DeepSpeed wrapped around it."""
    wrapper = engine.optimizer
    return (
        wrapper.optimizer
        if type(wrapper).__module__.startswith("deepspeed.") and "optimizer" in vars(wrapper)
        else wrapper
    )


def steppers(engine: Any) -> list[Any]:
    """Every optimizer that holds state. ZeRO-3 adds a second one when it offloads only some sub-groups."""
    backup = getattr(engine.optimizer, "backup_optimizer", None)
    return [inner_optimizer(engine)] if backup is None else [inner_optimizer(engine), backup]


def state_holders(engine: Any) -> list[Any]:
    """With those that a user's optimizer wraps, as Lookahead does, and leaves its state to."""
    holders = steppers(engine)
    holders += [part for own in holders for part in vars(own).values() if isinstance(part, torch.optim.Optimizer)]
    return list({id(holder.state): holder for holder in reversed(holders)}.values())


def master_tensors(engine: Any) -> list[MasterTensor]:
    wrapper = engine.optimizer
    if getattr(wrapper, "swap_optimizer", False):
        raise HarnessError("optimizer state that is offloaded to NVMe cannot be captured")
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return list(_zero3_masters(wrapper))
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        masters = _flat_masters(
            wrapper.single_partition_of_fp32_groups,
            wrapper.parallel_partitioned_bit16_groups,
            wrapper.bit16_groups,
            wrapper,
        )
        # Not by indexing: older releases merge Adagrad's groups into one, which is for the checks to report.
        muon = [index for index, group in enumerate(inner_optimizer(engine).param_groups) if group.get("use_muon")]
        whole = () if wrapper.cpu_offload else tuple(n for n, kind in MUONS.states.items() if kind == StateKind.WHOLE)
        return [master._replace(whole_states=whole) if master.group in muon else master for master in masters]
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return _flat_masters(
            wrapper.fp32_groups_flat_partition, wrapper.bf16_partitioned_groups, wrapper.bf16_groups, wrapper
        )
    if hasattr(wrapper, "fp32_groups_flat"):
        return [
            MasterTensor(master, group, _slots_in(flat, parameters))
            for group, (master, flat, parameters) in enumerate(
                zip(wrapper.fp32_groups_flat, wrapper.fp16_groups_flat, wrapper.fp16_groups, strict=True)
            )
        ]
    stepped = [group["params"] for group in inner_optimizer(engine).param_groups]
    return [
        MasterTensor(master, group, [Slot(parameter, 0, 0, parameter.numel())], is_flat=False)
        for group, pair in enumerate(zip(stepped, getattr(wrapper, "fp16_groups", stepped), strict=True))
        for master, parameter in zip(*pair, strict=True)
        if parameter.requires_grad and parameter.numel()
    ]


def group_members(engine: Any) -> list[list[Any]]:
    """The model's parameters in each group, whether or not this rank holds any of their state."""
    wrapper, groups = engine.optimizer, inner_optimizer(engine).param_groups
    if hasattr(wrapper, "sub_group_to_group_id"):
        members: list[list[Any]] = [[] for _ in groups]
        for index, parameters in enumerate(wrapper.fp16_groups):
            members[wrapper.sub_group_to_group_id[index]] += parameters
        return members
    held = (getattr(wrapper, name, None) for name in ("bit16_groups", "bf16_groups", "fp16_groups"))
    return next(filter(None, held), [group["params"] for group in groups])


def gradient_and_scale(engine: Any, master: MasterTensor, keywords: dict[str, Any]) -> tuple[Any, float]:
    """Some wrappers leave unscaling and clipping to the kernel: ZeRO-3 to CPUAdam's, and ZeRO-0 to Lamb's."""
    if keywords.get("grads") is None:
        return master.tensor.grad, keywords.get("grad_scale") or 1.0
    members = inner_optimizer(engine).param_groups[master.group]["params"]
    gradients = dict(zip(members, keywords["grads"][master.group], strict=True))
    return gradients[master.tensor].float(), 1 / float(keywords.get("scale", 1.0))


def _flat_masters(masters: list[Any], partitions: list[Any], groups: list[Any], wrapper: Any) -> list[MasterTensor]:
    ranks = map(torch.distributed.get_rank, wrapper.real_dp_process_group)
    return [
        MasterTensor(master, group, _slots_in(by_rank[rank], parameters))
        for group, (master, by_rank, parameters, rank) in enumerate(
            zip(masters, partitions, groups, ranks, strict=True)
        )
    ]


def _slots_in(window: torch.Tensor, parameters: list[Any]) -> list[Slot]:
    """The working weights are views of one buffer, and `window` is the stretch of it that a master tensor mirrors."""
    slots = []
    for parameter in parameters:
        position = (parameter.data_ptr() - window.data_ptr()) // window.element_size()
        first, last = max(position, 0), min(position + parameter.numel(), window.numel())
        if first < last:
            slots.append(Slot(parameter, first - position, first, last - first))
    return sorted(slots, key=lambda slot: slot.offset)


def _zero3_masters(wrapper: Any) -> Iterator[MasterTensor]:
    for index, parameters in enumerate(wrapper.fp16_groups):
        slots = []
        for parameter in parameters:
            start, count = _zero3_part(parameter)
            if count:
                offset = wrapper.grad_position[wrapper.get_param_id(parameter)][1]
                slots.append(Slot(parameter, start, offset, count))
        yield MasterTensor(wrapper.fp32_partitioned_groups_flat[index], wrapper.sub_group_to_group_id[index], slots)


def _zero3_part(parameter: Any) -> tuple[int, int]:
    if parameter.ds_numel == 0:
        return 0, 0
    length = parameter.ds_tensor.ds_numel
    start = torch.distributed.get_rank(parameter.ds_process_group) * length
    return start, max(0, min(length, parameter.ds_numel - start))


def working_weights(parameter: Any) -> list[tuple[int, torch.Tensor]]:
    """Each flat stretch of the parameter that this rank has, with its start. ZeRO-3 may have a gathered copy too."""
    if not hasattr(parameter, "ds_tensor"):
        return [(0, parameter.detach().reshape(-1))]
    start, count = _zero3_part(parameter)
    own = [(start, parameter.ds_tensor.detach()[:count])] if count else []
    if parameter.ds_status.name == "AVAILABLE":
        own.append((0, parameter.detach().reshape(-1)))
    return own


def whole_shape_and_shard(name: str, parameter: Any, tp_rank: int, tp: int) -> tuple[tuple[int, ...], Shard | None]:
    local = tuple(getattr(parameter, "ds_shape", parameter.shape))
    if not getattr(parameter, "tensor_model_parallel", False):
        return local, None
    split = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {})
    if split.get("replicated"):
        return local, None
    # Fused layers hold several blocks, each split on its own.
    sizes = split.get("partition_sizes") or _even_split(split, local, tp)
    blocks = split.get("sub_param_shard_widths") or ([sizes] if sizes else None)
    if not blocks or len(split["logical_shape"]) != len(local):
        raise HarnessError(f"how AutoTP split {name} cannot be read from this DeepSpeed release")
    runs, start = [], 0
    for widths in blocks:
        runs.append((start + sum(widths[:tp_rank]), widths[tp_rank]))
        start += sum(widths)
    return tuple(split["logical_shape"]), Shard(split["partition_dim"], tuple(runs))


def _even_split(split: dict[str, Any], local: tuple[int, ...], tp: int) -> list[int] | None:
    """Older releases record no widths. Equal ones can be inferred, unless the layer is fused."""
    dimension, whole = split.get("partition_dim"), split.get("logical_shape")
    if dimension is None or not whole or split.get("sub_param_shape") or split.get("sub_param_sizes"):
        return None
    return [local[dimension]] * tp if len(whole) == len(local) and whole[dimension] == tp * local[dimension] else None


def tp_rank_and_size(engine: Any) -> tuple[int, int]:
    size = engine.mp_world_size // (engine.num_stages if engine.pipeline_parallelism else 1)
    if size > 1 and (engine.autotp_size() <= 1 or engine.pipeline_parallelism):
        raise HarnessError("only AutoTP's tensor parallelism can be captured, and this engine has an mpu of its own")
    return engine.mpu.get_tensor_model_parallel_rank() if size > 1 else 0, size


def loss_scaler(engine: Any) -> dict[str, Any]:
    wrapper = engine.optimizer
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)
    is_dynamic = getattr(wrapper, "dynamic_loss_scale", False) or getattr(scaler, "dynamic_loss_scale", False)
    if not is_dynamic:  # a static scaler reads nothing else
        return {"cur_scale": getattr(scaler, "cur_scale", 1.0), "dynamic": getattr(scaler, "dynamic", False)}
    fields = {"dynamic": True} | vars(scaler)
    if scaler is wrapper:  # older releases have no object for it at ZeRO-0
        fields = {name: fields[name] for name in (*SCALER_FIELDS, *_SCALER_SETTINGS) if name in fields}
    return {_SCALER_SYNONYMS.get(name, name): value for name, value in fields.items()}
