"""Small optimizers, one for each kind of state that is not a plain tensor of the weight's shape."""

from dataclasses import dataclass

import torch

_BLOCK = 32


class _EachWeight(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.sub_(self.direction(weight.grad, self.state[weight]), alpha=group["lr"])


class Preconditioned(_EachWeight):
    """As Shampoo does, it keeps a list with one matrix for each side of a weight, and decomposes them."""

    def direction(self, gradient, state):
        sides = gradient.shape if gradient.ndim == 2 else ()
        state.setdefault("sides", [torch.eye(side, dtype=gradient.dtype) * 1e-3 for side in sides])
        for index in range(len(sides)):
            matrix = state["sides"][index]
            matrix += gradient @ gradient.T
            values, vectors = torch.linalg.eigh(matrix)
            gradient = (vectors * values.pow(-0.25) @ vectors.T @ gradient).T
        return gradient


def _encoded(values):
    blocks = torch.nn.functional.pad(values.float().reshape(-1), (0, -values.numel() % _BLOCK)).view(-1, _BLOCK)
    scales = blocks.abs().amax(1).clamp(min=1e-12) / 127
    return (blocks / scales[:, None]).round().to(torch.int8).view(-1)[: values.numel()].view(values.shape), scales


def _decoded(codes, scales):
    return codes.float() * scales.repeat_interleave(_BLOCK)[: codes.numel()].view(codes.shape)


class Quantised(_EachWeight):
    """As bitsandbytes does, it keeps 8-bit codes of the weight's shape, and one scale for each block of them."""

    def direction(self, gradient, state):
        momentum = gradient + 0.9 * _decoded(state["codes"], state["scales"]) if state else gradient
        state["codes"], state["scales"] = _encoded(momentum)
        return momentum

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():  # torch has cast them to the weight's type
            if state:
                state["codes"] = state["codes"].to(torch.int8)


@dataclass
class Average:
    total: torch.Tensor
    count: int = 0


class Boxed(_EachWeight):
    """Its state is element-wise, and is held in an object."""

    def direction(self, gradient, state):
        average = state.setdefault("average", Average(torch.zeros_like(gradient)))
        average.total += gradient
        average.count += 1
        return average.total / average.count
