"""Mixtures of experts in plain PyTorch, with every expert, and under the names that an engine gives them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from harness.scenario import models as specs
from harness.workload.models import FeedForward, squared_error, widened

Expert = Callable[[torch.Tensor], torch.Tensor]


class RoutedLayer(nn.Module):
    """Sends each token to its `top_k` experts, or along the routes that it is given.

    The choice is a kink: between two scores that are nearly equal, rounding decides it.
    """

    def __init__(self, width: int, top_k: int, normalises: bool) -> None:
        super().__init__()
        self.width, self.top_k, self.normalises = width, top_k, normalises
        self.routes: torch.Tensor | None = None  # [token, expert]: whether the token goes there
        self.scores: torch.Tensor | None = None  # [token, expert], in the last call

    def score(self, tokens: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def each_expert(self) -> Iterable[Expert]:
        raise NotImplementedError

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        tokens = stream.reshape(-1, stream.shape[-1])
        scores = widened(self.score(tokens))
        self.scores = scores.detach()
        routes = as_routes(scores.topk(self.top_k).indices, self.width) if self.routes is None else self.routes
        shares = scores.softmax(-1) * routes
        if self.normalises:
            shares = shares / shares.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        output = torch.zeros_like(tokens, dtype=shares.dtype)
        for index, expert in enumerate(self.each_expert()):  # one without a token too, whose gradient is then zero
            rows = routes[:, index].nonzero().flatten()
            output = output.index_add(0, rows, expert(tokens[rows]) * shares[rows, index, None])
        return output.to(stream.dtype).view_as(stream)


def as_routes(chosen: torch.Tensor, experts: int) -> torch.Tensor:
    """`chosen` has a row of experts' indices for each token."""
    return (chosen.unsqueeze(-1) == torch.arange(experts, device=chosen.device)).any(1)


def routed_layers(model: nn.Module) -> dict[str, RoutedLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, RoutedLayer)}


class MoeModel(nn.Module):
    def __init__(self, spec: specs.Moe) -> None:
        super().__init__()
        self.first = nn.Linear(specs.MOE_INPUTS, spec.hidden)
        self.layers = nn.ModuleList(
            nn.ModuleDict({"norm": nn.LayerNorm(spec.hidden), "moe": SeparateExperts(spec)}) for _ in range(spec.layers)
        )
        self.last = nn.Linear(spec.hidden, specs.MOE_OUTPUTS)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        stream = self.first(inputs)
        for layer in self.layers:
            mixed = layer.get_submodule("moe")(layer.get_submodule("norm")(stream))
            stream = stream + (mixed[0] if isinstance(mixed, tuple) else mixed)  # DeepSpeed's adds its statistics
        return squared_error(self.last(stream), targets)


class SeparateExperts(RoutedLayer):
    """What DeepSpeed's `MoE` computes when it drops no token and draws nothing."""

    def __init__(self, spec: specs.Moe) -> None:
        super().__init__(spec.experts, spec.routes, normalises=spec.routes > 1)
        experts = nn.ModuleList(FeedForward(spec.hidden) for _ in range(spec.experts))
        gate = nn.ModuleDict({"wg": nn.Linear(spec.hidden, spec.experts, bias=False)})
        self.deepspeed_moe = nn.ModuleDict({"gate": gate, "experts": nn.ModuleDict({"deepspeed_experts": experts})})

    @property
    def gate(self) -> Any:
        return self.get_submodule("deepspeed_moe.gate.wg")

    def score(self, tokens: torch.Tensor) -> torch.Tensor:
        return functional.linear(widened(tokens), widened(self.gate.weight))

    def each_expert(self) -> list[Any]:
        return list(self.get_submodule("deepspeed_moe.experts.deepspeed_experts").children())


class StackedExperts(RoutedLayer):
    """Transformers' block of a Mixtral or a Qwen3-MoE, with its gate and up projections apart, as AutoEP has them."""

    def __init__(self, block: Any) -> None:
        width, hidden = block.gate.weight.shape
        super().__init__(width, block.gate.top_k, normalises=getattr(block.gate, "norm_topk_prob", True))
        self.router = nn.ModuleDict({"gate": nn.Linear(hidden, width, bias=False, device="meta")})
        self.router["gate"].weight = block.gate.weight
        gate, up = (nn.Parameter(half.clone()) for half in block.experts.gate_up_proj.detach().chunk(2, dim=1))
        self.experts = nn.ParameterDict([("w1", gate), ("w2", block.experts.down_proj), ("w3", up)])

    def score(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.router["gate"](tokens)

    def each_expert(self) -> list[Expert]:
        stacks = (self.experts[name].unbind() for name in ("w1", "w2", "w3"))
        return [functools.partial(_gated, *matrices) for matrices in zip(*stacks, strict=True)]

    def as_in_transformers(self, block: Any) -> Any:
        """Fills a block of the kind that this was made from."""
        gate, down, up = (self.experts[name] for name in ("w1", "w2", "w3"))
        block.gate.weight, block.experts.down_proj = self.router["gate"].weight, down
        block.experts.gate_up_proj = nn.Parameter(torch.cat([gate.detach(), up.detach()], dim=1), gate.requires_grad)
        return block


def _gated(gate: torch.Tensor, down: torch.Tensor, up: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return functional.linear(functional.silu(functional.linear(tokens, gate)) * functional.linear(tokens, up), down)
