"""All that an engine would save beside its weights and its optimizer's per-parameter state.

Whatever is not listed here as read elsewhere, or as free to differ, is captured under its own name.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from harness.deepspeed_names import CLIP, COUNTERS, SCALER_FIELDS
from harness.engines.deepspeed import internals
from harness.state import names
from harness.state.names import Key
from harness.state.snapshot import group_options
from harness.state.values import Unreadable, plain

_OUR_PREFIX = "optim_roundtrip"  # what the fixes add repeats the state or says where it lies
_INNER_OPTIMIZER = ("base_optimizer_state", "optimizer_state_dict")
_READ_FROM_THE_LIVE_OBJECTS = {
    *_INNER_OPTIMIZER,
    *SCALER_FIELDS,
    *COUNTERS,
    *("base_optimizer_state_step", "loss_scaler", "scale_factor", "scale_window"),
    *("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat", "fp32_groups"),
    *("module", "optimizer", "frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd"),
}
# A resumed engine works these out from its own layout and config.
_LAYOUT = {
    *("zero_stage", "partition_count", "group_paddings", "param_alignment_paddings", "param_slice_mappings"),
    *("ds_zero_partition_groups", "universal_checkpoint_info", "checkpoint_parallel_dimensions"),
    *("buffer_names", "param_shapes", "frozen_param_shapes", "shared_params", "sparse_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "num_experts", "ds_autoep_layers"),
}
_WORKED_OUT_AT_EACH_STEP = {"overflow"}
EXPERT_MARKS = ("moe", "name")


def other_keys(saved: dict[Any, Any]) -> list[Any]:
    """The keys of a saved file, or of a DeepSpeed wrapper's `state_dict()`, that are on none of the lists."""
    known = _READ_FROM_THE_LIVE_OBJECTS | _LAYOUT | _WORKED_OUT_AT_EACH_STEP
    return [key for key in saved if key not in known and not str(key).startswith(_OUR_PREFIX)]


def engine_values(engine: Any, own_parts: set[int]) -> dict[Key, Any]:
    values = {(names.ENGINE, name): plain(getattr(engine, name)) for name in COUNTERS}
    if engine.training_dataloader is not None and engine.curriculum_learning_enabled():
        values[names.ENGINE, "data_sampler"] = plain(engine.training_dataloader.data_sampler.state_dict())
    if engine.random_ltd_enabled():
        values[names.ENGINE, "random_ltd"] = plain(engine.random_ltd_scheduler.state_dict())
    values |= {(names.LOSS_SCALER, name): plain(value) for name, value in internals.loss_scaler(engine).items()}
    for index, group in enumerate(_groups(engine)):
        values |= group_options(index, group)
    return values | {(names.OPTIMIZER, name): plain(value, own_parts) for name, value in _optimizer_values(engine)}


def _groups(engine: Any) -> Iterator[dict[str, Any]]:
    """The marks of a group of experts are the layout's, unless its name is not that of their process group."""
    groups = internals.inner_optimizer(engine).param_groups
    for index, group in enumerate(groups):
        if group.get("moe"):
            due = {getattr(member, "group_name", None) for member in internals.group_members(engine)[index]}
            if due == {group.get("name")}:
                group = {option: value for option, value in group.items() if option not in EXPERT_MARKS}
        yield group


def _optimizer_values(engine: Any) -> Iterator[tuple[str, Any]]:
    yield CLIP, getattr(engine.optimizer, "clip_grad", engine.gradient_clipping())
    holders = internals.state_holders(engine)
    for stepper in holders:
        yield from ((f"state[{key!r}]", own) for key, own in stepper.state.items() if not torch.is_tensor(key))
    try:
        saved = _state_dict(engine)
    except Exception as error:  # a run that never saves need not be able to
        yield "state_dict()", Unreadable(f"<a call that raises {type(error).__name__}>")
        return
    if engine.optimizer is not internals.inner_optimizer(engine):
        yield from ((str(key), saved[key]) for key in other_keys(saved))
        saved = next((saved[key] for key in _INNER_OPTIMIZER if isinstance(saved.get(key), dict)), {})
    # This part is the user's optimizer's, and DeepSpeed's names mean nothing in it.
    yield from ((str(key), value) for key, value in saved.items() if key not in ("state", "param_groups"))
    held = _state_names(state for holder in holders for state in holder.state.values())
    if unheld := _state_names(saved.get("state", {}).values()) - held:
        yield "state", Unreadable(f"<{', '.join(sorted(unheld))}, which it saves and keeps outside its `state`>")


def _state_names(states: Iterable[Any]) -> set[str]:
    return {str(name) for state in states if isinstance(state, dict) for name in state}


def _state_dict(engine: Any) -> dict[Any, Any]:
    # ZeRO-3 fills its groups for the call and then empties them, which would hide a defect of how it had left them.
    groups = internals.inner_optimizer(engine).param_groups
    members = [(group["params"], list(group["params"])) for group in groups]
    try:
        return engine.optimizer.state_dict()
    finally:
        for group, (own, content) in zip(groups, members, strict=True):
            own[:] = content
            group["params"] = own
