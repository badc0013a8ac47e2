"""Gives DeepSpeed a mixture of experts as a user would, and watches where it sends the tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from harness.engines.deepspeed.placement import expert_layers
from harness.scenario.layout import Layout
from harness.stages import stage
from harness.state.names import ROUTES
from harness.state.pieces import Piece
from harness.state.snapshot import Region
from harness.workload.experts import SeparateExperts, as_routes, routed_layers


def put_in_moe_layers(model: nn.Module, ep: int, ep_rank: int) -> None:
    """With the weights of the plain layers, and with routes that depend on no layout: no token is dropped."""
    from deepspeed.moe.layer import MoE

    for name, plain in routed_layers(model).items():
        assert isinstance(plain, SeparateExperts)
        experts = plain.each_expert()
        layer = MoE(
            plain.gate.in_features,
            experts[0],
            plain.width,
            ep,
            plain.top_k,
            min_capacity=0,
            drop_tokens=False,
            use_rts=False,
            top2_2nd_expert_sampling=False,
        )
        layer.deepspeed_moe.gate.wg = plain.gate
        for index, own in enumerate(layer.deepspeed_moe.experts.deepspeed_experts):
            own.load_state_dict(experts[ep_rank * layer.num_local_experts + index].state_dict())
        model.set_submodule(name, layer)


def split_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    return split_params_into_different_moe_groups_for_optimizer(groups)


class RouteWatcher:
    """Reports each layer's routes in a step as one tensor: [DP rank, micro-batch, token, expert]."""

    def __init__(self, engine: Any, layout: Layout, rank: int, report: Callable[[Iterable[Piece]], None]) -> None:
        self.layout, self.rank, self.report = layout, rank, report
        self.passes = 0
        self._seen: set[str] = set()  # in this pass. A layer that is recomputed routes a second time
        engine.module.register_forward_pre_hook(self._begin_pass)
        for layer in expert_layers(engine.module):
            router = layer.module.router if layer.is_stacked else layer.module.deepspeed_moe.gate
            router.register_forward_hook(functools.partial(self._note, layer.name, layer.module.num_experts))

    def _begin_pass(self, *_: Any) -> None:
        self.passes, self._seen = self.passes + 1, set()

    def _note(self, layer: str, experts: int, router: nn.Module, inputs: Any, outputs: tuple[Any, ...]) -> None:
        if layer in self._seen:
            return
        self._seen.add(layer)
        with stage("capturing", "harness"):
            routes, layout = _routes_in(outputs, experts), self.layout
            position = layout.coordinates(self.rank).dp * layout.accumulate + (self.passes - 1) % layout.accumulate
            region = Region(self.rank, position * routes.numel(), routes.numel())
            shape = (layout.dp, layout.accumulate, *routes.shape)
            self.report([Piece((layer, ROUTES), routes.to("cpu", torch.uint8).reshape(-1), region, shape)])


def _routes_in(outputs: tuple[Any, ...], experts: int) -> torch.Tensor:
    if len(outputs) == 3:  # AutoEP's router
        return as_routes(outputs[1], experts)
    if len(outputs) == 4:  # the gate of older releases, with a mask over each expert's places
        return outputs[2].any(-1)
    return as_routes(outputs[3].T, experts)
