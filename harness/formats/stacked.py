"""AutoEP keeps a layer's experts in one tensor, and saves each expert's matrix in a file of its own."""

from __future__ import annotations

import math

import torch

from harness.formats.files.stored import AnyTensor, Stored, flattened


class Stacked(Stored):
    """Stored tensors of one shape, along a new first dimension."""

    __slots__ = ("layers",)

    def __init__(self, layers: list[Stored]) -> None:
        first, shape = layers[0], (len(layers), *layers[0].shape)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        super().__init__(first.file, first.start, first.dtype, shape, strides)
        self.layers = layers

    def is_contiguous(self) -> bool:
        return False

    def read(self) -> torch.Tensor:
        return torch.stack([layer.read() for layer in self.layers])


def unstacked(tensor: AnyTensor) -> list[AnyTensor]:
    return [*tensor.layers] if isinstance(tensor, Stacked) else [tensor]


def flat_runs(tensor: AnyTensor) -> list[tuple[int, AnyTensor]]:
    """Its elements, as runs that each lie in one file, with where each starts."""
    return [(index * part.numel(), flattened(part)) for index, part in enumerate(unstacked(tensor))]
