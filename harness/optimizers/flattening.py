"""Finds out by trial whether an optimizer class steps a flat partition as it steps the parameters in it."""

from __future__ import annotations

import copy
from typing import Any

import torch

from harness.optimizers.group_step import GroupStep
from harness.optimizers.unknown_step import group_of_one_rank
from harness.state.values import parts_of

_ROWS, _COLUMNS = 80, 64  # large enough that the 8-bit optimizers quantise it
_SMALL = (16, 16)
_STEPS = 3
_VISIBLE = 0.001  # of the distance that the weights travel


def what_flattening_changes(step: GroupStep) -> str | None:
    """The end of a sentence that begins with the engine handing out partitions."""
    name = step.type.rpartition(":")[2]
    generator = torch.Generator().manual_seed(0)

    def draw(*scales: float) -> list[torch.Tensor]:
        shapes = (_SMALL, (_ROWS, _COLUMNS))
        return [scale * torch.randn(shape, generator=generator) for scale, shape in zip(scales, shapes, strict=True)]

    # The weights are small, so that their rounding hides no step.
    weights, gradients = draw(0.1, 0.001), [draw(0.1, 1) for _ in range(_STEPS)]
    with group_of_one_rank():
        try:
            whole, states = _train(step, weights, gradients)
            flat, flat_states = _train(step, [_joined(weights)], [[_joined(own)] for own in gradients])
        except Exception:  # the trial then shows nothing
            return None
    if any(state.dtype in (torch.uint8, torch.int8) and state.ndim for state in flat_states):
        return f"{name} quantises blocks that run across parameters, and small parameters too"
    if (whole - flat).norm() <= _VISIBLE * (whole - _joined(weights)).norm():
        return None
    if any(state.shape == (_ROWS, _ROWS) for state in states):
        return f"{name} has no matrices to precondition"
    if any(state.squeeze().shape == (_ROWS,) for state in states):
        return f"{name} is no longer factored"
    if any(word in name.lower() for word in ("lamb", "lars")):
        return f"{name}'s trust ratio is a partition's"
    return f"{name} does not take the step that it takes on whole parameters"


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _train(
    step: GroupStep, start: list[torch.Tensor], gradients: list[list[torch.Tensor]]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The weights afterwards, and the tensors in the last one's state."""
    weights: list[Any] = [torch.nn.Parameter(weight.clone()) for weight in start]
    optimizer = step.build(list(weights))
    for own in copy.deepcopy(gradients):
        for weight, gradient in zip(weights, own, strict=True):
            weight.grad = gradient
        optimizer.step()
    parts = [part for _, part in parts_of("", optimizer.state[weights[-1]])]
    return _joined(weights), [part for part in parts if isinstance(part, torch.Tensor)]
