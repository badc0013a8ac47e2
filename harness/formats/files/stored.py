"""A tensor that is still in its file.

It is read, and not mapped: a map of a file that is cut short kills the process, and one that is larger than memory
may be refused.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy
import torch

from harness.errors import CheckpointError

CHUNK = 512 << 10  # bytes, which fit in the cache


class Stored:
    """Has as much of a tensor's interface as it takes to cut one up. `start` counts bytes into the file."""

    __slots__ = ("attributes", "dtype", "file", "is_subclass", "shape", "start", "strides")

    def __init__(
        self, file: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] = (1,)
    ) -> None:
        self.file, self.start, self.dtype, self.shape, self.strides = file, start, dtype, shape, strides
        self.attributes: Any = None  # of a subclass of Tensor
        self.is_subclass = False

    def __setstate__(self, state: Any) -> NoReturn:
        raise TypeError("a pickle may not point a tensor at another file")

    def __repr__(self) -> str:
        return f"a tensor of shape {list(self.shape)}"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, place: slice) -> Stored:
        """A run of a flat tensor."""
        (length,), (stride,) = self.shape, self.strides
        first, last, _ = place.indices(length)
        start = self.start + first * stride * self.dtype.itemsize
        return Stored(self.file, start, self.dtype, (max(0, last - first),), self.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def numel(self) -> int:
        return math.prod(self.shape)

    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        if not self.numel():
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def read(self) -> torch.Tensor:
        content = numpy.empty(self.extent(), numpy.uint8)
        read_into(self.file, self.start, content.data)
        return tensor_of(content, self.dtype).as_strided(self.shape, self.strides)

    def mapped(self) -> torch.Tensor:
        """For a rank that needs only its own part of a large tensor."""
        storage = torch.UntypedStorage.from_file(str(self.file), False, self.start + self.extent())
        return torch.empty(0, dtype=self.dtype).set_(storage[self.start :], 0, self.shape, self.strides)


AnyTensor: TypeAlias = torch.Tensor | Stored
Fetch: TypeAlias = Callable[[int, int], torch.Tensor]  # gives a flat tensor's elements from a start to a stop
Read: TypeAlias = Callable[[AnyTensor], torch.Tensor]


def read_into(file: Path, start: int, buffer: memoryview) -> None:
    try:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            while len(buffer):
                count = os.preadv(descriptor, [buffer], start)
                if not count:
                    raise CheckpointError(f"{file}: the file is truncated or damaged (a tensor ends early)")
                buffer, start = buffer[count:], start + count
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(file, error) from None


def unreadable(file: Path | str, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{file}: the file is missing")
    return CheckpointError(f"{file}: cannot be read: {error.strerror}")


def tensor_of(content: Any, dtype: torch.dtype) -> torch.Tensor:
    """Shares the memory of a writable buffer."""
    return torch.frombuffer(content, dtype=dtype) if len(content) else torch.empty(0, dtype=dtype)


def loaded(value: Any) -> Any:
    return value.read() if isinstance(value, Stored) else value


def fetcher_of(tensor: torch.Tensor) -> Fetch:
    flat = tensor.reshape(-1)
    return lambda start, stop: flat[start:stop]


def flattened(tensor: AnyTensor) -> AnyTensor:
    if isinstance(tensor, Stored) and tensor.is_contiguous():
        return Stored(tensor.file, tensor.start, tensor.dtype, (tensor.numel(),))
    return loaded(tensor).reshape(-1)


def place_of(tensor: AnyTensor) -> tuple[Any, ...]:
    """Is the same for two tensors of one file if they are tied."""
    if isinstance(tensor, Stored):
        return tensor.start, tensor.shape, tensor.strides
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def joined(parts: Sequence[AnyTensor]) -> torch.Tensor:
    """`parts` are flat and of one type."""
    size = sum(part.nbytes for part in parts)
    return tensor_of(next(chunks(parts, size), b""), parts[0].dtype)


def chunks(parts: Iterable[AnyTensor], size: int) -> Iterator[memoryview]:
    """The bytes of flat tensors, end to end, `size` at a time. Each chunk overwrites the one before."""
    buffer, filled = numpy.empty(size, numpy.uint8).data, 0
    for part in parts:
        in_file = isinstance(part, Stored) and part.strides == (1,)
        content = memoryview(b"") if in_file or not part.numel() else _bytes_of(loaded(part))
        done, total = 0, part.nbytes
        while done < total:
            count = min(total - done, size - filled)
            if in_file and isinstance(part, Stored):
                read_into(part.file, part.start + done, buffer[filled : filled + count])
            else:
                buffer[filled : filled + count] = content[done : done + count]
            done, filled = done + count, filled + count
            if filled == size:
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]


def _bytes_of(part: torch.Tensor) -> memoryview:
    packed = part if part.stride() == (1,) else part.clone(memory_format=torch.contiguous_format)
    return packed.detach().view(torch.uint8).numpy().data


def same_bytes(first: Sequence[AnyTensor], second: Sequence[AnyTensor], *, reject_nan: bool = False) -> bool:
    """Whether two runs of flat tensors hold the same bits, in constant memory."""
    dtype, size = first[0].dtype, sum(part.nbytes for part in first)
    if second[0].dtype != dtype or sum(part.nbytes for part in second) != size:
        return False
    step = min(size, CHUNK)
    for one, other in zip(chunks(first, step), chunks(second, step), strict=True):
        if not numpy.array_equal(one, other) or (reject_nan and _holds_nan(one, dtype)):
            return False
    return True


def _holds_nan(content: memoryview, dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return bool(numpy.isnan(numpy.frombuffer(content, numpy.float32)).any())
    return bool(tensor_of(content, dtype).isnan().any())
