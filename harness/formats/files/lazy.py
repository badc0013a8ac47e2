"""A whole tensor that is not read until it is needed, wherever its elements lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from harness.formats.files.stored import AnyTensor, flattened, joined


@dataclass(eq=False)
class Lazy:
    shape: tuple[int, ...]
    parts: Callable[[], list[AnyTensor]]  # flat, of one type and end to end. There is at least one
    known_dtype: torch.dtype | None = None
    streams: bool = True  # whether the parts stay in their files. If not, each call joins the tensor again

    @classmethod
    def of(cls, tensor: AnyTensor) -> Lazy:
        return cls(tuple(tensor.shape), lambda: [flattened(tensor)], tensor.dtype, tensor.is_contiguous())

    def __repr__(self) -> str:
        return f"a tensor of shape {list(self.shape)}"

    @property
    def dtype(self) -> torch.dtype:
        if self.known_dtype is None:
            self.known_dtype = self.parts()[0].dtype
        return self.known_dtype

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self) -> torch.Tensor:
        parts = self.parts()
        is_joined = not self.streams and len(parts) == 1 and isinstance(parts[0], torch.Tensor)
        whole: Any = parts[0] if is_joined else joined(parts)
        return whole.view(self.shape)


def value_of(value: Any) -> Any:
    return value.read() if isinstance(value, Lazy) else value


def run_of(parts: Sequence[AnyTensor], start: int, stop: int) -> Iterator[AnyTensor]:
    """The stretches that hold those elements of flat tensors that lie end to end."""
    for part in parts:
        if start < len(part) and stop > 0:
            yield part[max(start, 0) : stop]
        start, stop = start - len(part), stop - len(part)
