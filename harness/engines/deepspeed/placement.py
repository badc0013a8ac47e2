"""Which part of the whole model a rank holds: its stage, its experts, and the global name of each parameter."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch

from harness.engines.deepspeed import internals
from harness.errors import HarnessError
from harness.scenario.layout import Layout
from harness.state.snapshot import Shard

_LOCAL_EXPERTS = "deepspeed_moe.experts.deepspeed_experts."


class ExpertLayer(NamedTuple):
    name: str
    module: Any
    is_stacked: bool  # AutoEP's, in which one tensor holds a matrix of each expert
    group: Any  # of the ranks among which the experts are divided

    @property
    def first(self) -> int:
        """The global index of this rank's first expert."""
        return torch.distributed.get_rank(self.group) * self.module.num_local_experts


def expert_layers(model: torch.nn.Module) -> list[ExpertLayer]:
    """Of a model that an engine has been given. A release without AutoEP has none of its layers."""
    separate = getattr(sys.modules.get("deepspeed.moe.layer"), "MoE", ())
    layers = []
    for name, module in model.named_modules():
        own: Any = module
        if isinstance(module, separate):
            layers.append(ExpertLayer(name, own, False, own.deepspeed_moe.ep_group))
        elif getattr(module, "_is_autoep_layer", False):
            layers.append(ExpertLayer(name, own, True, own.ep_group))
    return layers


class GlobalNames:
    """`MoE` numbers the experts of each rank from zero."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._firsts = {
            f"{layer.name}.{_LOCAL_EXPERTS}".lstrip("."): layer.first
            for layer in expert_layers(model)
            if not layer.is_stacked
        }
        self.of_parameters = {parameter: self.of(name) for name, parameter in model.named_parameters()}

    def of(self, local: str) -> str:
        """`local` is a name in the model, or has one in it."""
        for prefix, first in self._firsts.items():
            before, found, after = local.partition(prefix)
            if found and (not before or before.endswith(" ")):
                rest = after.lstrip("0123456789")
                return f"{before}{prefix}{first + int(after.removesuffix(rest))}{rest}"
        return local


def part_of_model(engine: Any) -> tuple[int, ...]:
    """The same on the ranks that hold the same layers and the same experts. Empty if the model has no parts."""
    stage = [engine.stage_id] if engine.pipeline_parallelism else []
    return (*stage, *(layer.first for layer in expert_layers(engine.module)))


def placements(engine: Any, names: dict[Any, str]) -> dict[Any, tuple[tuple[int, ...], Shard | None]]:
    """Each parameter's whole shape, and the part of it that this rank has."""
    tp = internals.tp_rank_and_size(engine)
    layers = expert_layers(engine.module)
    if layers and tp[1] > 1:
        raise HarnessError("experts together with tensor parallelism cannot be captured")
    if type(engine.module).__name__ == "DualPipeVModule":
        raise HarnessError("a DualPipeV pipeline cannot be captured")
    found = {parameter: internals.whole_shape_and_shard(name, parameter, *tp) for parameter, name in names.items()}
    for layer in layers:
        if layer.is_stacked and layer.module.num_local_experts < layer.module.num_experts:
            shard = Shard(0, ((layer.first, layer.module.num_local_experts),), of_experts=True)
            for parameter in layer.module.experts.parameters():
                found[parameter] = (layer.module.num_experts, *found[parameter][0][1:]), shard
    return found


def layout_of(engine: Any) -> Layout:
    """As the engine's process groups have it. The accumulation is left out."""
    sp = getattr(engine, "sequence_parallel_size", 1)
    expert_groups = [layer.group for layer in expert_layers(engine.module)]
    return Layout(
        int(engine.zero_optimization_stage()),
        dp=torch.distributed.get_world_size(engine.seq_data_parallel_group) // sp,
        tp=internals.tp_rank_and_size(engine)[1],
        ep=max(map(torch.distributed.get_world_size, expert_groups), default=1),
        pp=engine.num_stages if engine.pipeline_parallelism else 1,
        sp=sp,
    )


def all_modules(engine: Any) -> list[torch.nn.Module]:
    """With the layers of a pipeline's other stages, if they were given to it already built. Those are never used."""
    layers = [layer for layer in getattr(engine.module, "_layer_specs", ()) if isinstance(layer, torch.nn.Module)]
    return [module for root in (engine.module, *layers) for module in root.modules()]
