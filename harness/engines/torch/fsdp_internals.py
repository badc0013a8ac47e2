"""Reads FSDP2's own records of a model. It gathers and frees nothing, as `state_dict()` would."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from torch import nn

from harness.state import names
from harness.state.modules import module_values
from harness.state.names import Key
from harness.state.values import plain


class Degrees(NamedTuple):
    dp: int
    replicas: int


def degrees(model: nn.Module) -> Degrees | None:
    """None if FSDP2 has no part of the model."""
    found = [
        Degrees(group.mesh_info.mesh.size(), getattr(group.mesh_info, "replicate_mesh_size", 1))
        for group in _parameter_groups(model)
    ]
    return max(found, default=None)


def named_shards(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters as an optimizer holds them. After a forward pass, a module may show gathered ones instead."""
    shards = {
        getattr(own._module_info.module, own._module_info.param_name): own.sharded_param
        for group in _parameter_groups(model)
        for own in group.fsdp_params
    }
    return {name: shards.get(parameter, parameter) for name, parameter in model.named_parameters()}


def extra_states(model: nn.Module) -> dict[Key, Any]:
    if not _parameter_groups(model):
        return module_values(model)
    return {
        (names.extra_state_name(name), names.BUFFER): plain(module.get_extra_state())
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _parameter_groups(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)  # a script may never import it
    groups: list[Any] = []
    for module in model.modules():
        if kind is not None and isinstance(module, kind):
            state = module._get_fsdp_state()
            groups += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]
