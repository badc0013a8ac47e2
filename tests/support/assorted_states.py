"""Optimizers whose state is of every kind but a plain tensor of the weight's shape. Each part bears on the step."""

from dataclasses import dataclass

import torch


@dataclass
class Box:
    total: torch.Tensor
    count: int = 0


class Scaled(torch.Tensor):
    """A subclass of its weight's shape, which keeps a part of its meaning in an attribute."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def new_empty(self, *arguments, **keywords):  # which deepcopy asks for
        return super().new_empty(*arguments, **keywords).as_subclass(Scaled)


class _EachWeight(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_(self.direction(weight.grad, self.state[weight]), alpha=group["lr"])


class Narrow(_EachWeight):
    """Element-wise, in types of its own."""

    def direction(self, gradient, state):
        state.setdefault("votes", torch.zeros_like(gradient, dtype=torch.int8)).add_(gradient.sign().to(torch.int8))
        state.setdefault("average", torch.zeros_like(gradient, dtype=torch.bfloat16)).add_(gradient)
        return state["average"] + state["votes"] / 8


class Assorted(Narrow):
    def direction(self, gradient, state):
        if not state:
            state["scaled"] = torch.zeros_like(gradient).as_subclass(Scaled)
            state["scaled"].scale = 1.0
            state["box"], state["mode"] = Box(torch.zeros_like(gradient)), "plain"
            state["nested"] = {"sums": [torch.zeros(3, dtype=torch.float64)], "seen": torch.zeros(2, dtype=torch.int64)}
        assert state["mode"] == "plain"
        state["scaled"].add_(gradient).scale *= 0.5
        state["box"].total += gradient
        state["box"].count += 1
        state["nested"]["sums"][0] += gradient.double().abs().mean()
        state["nested"]["seen"] += 1
        factor = float(state["nested"]["sums"][0][0] / state["nested"]["seen"][0]) * state["scaled"].scale
        return super().direction(gradient, state) + state["box"].total / state["box"].count + factor * state["scaled"]


class Square(_EachWeight):
    """On a square matrix, its preconditioner has the weight's shape."""

    def direction(self, gradient, state):
        if gradient.ndim < 2:
            return gradient
        return state.setdefault("left", torch.eye(len(gradient))).add_(gradient @ gradient.T).inverse() @ gradient
