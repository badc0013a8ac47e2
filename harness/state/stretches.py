"""Works through a large tensor a stretch at a time, on all cores.

A stretch and what is worked out from it stay in a core's cache, where a whole tensor would need several copies of
itself in memory. Each thread takes stretches of its own, since torch's threads wait for each other at every operation.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

_CHUNK = 1 << 18  # elements
_THREADS_FOR_ONE_CHUNK = 4  # more threads take longer stretches, or they would queue for the interpreter's lock
_GPU_CHUNK = 1 << 22
WHOLE_TENSORS = 4  # the most threads that may each hold one
_threads = 1

Found = TypeVar("Found")


def usable_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


def use_all_cores() -> None:
    """For the rest of this process. Until then it uses one."""
    global _threads
    _threads = usable_cores()


@contextlib.contextmanager
def all_cores_in_each_operation() -> Iterator[None]:
    """For work that cannot be cut into stretches, such as a model's."""
    if _threads == 1:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def map_on_all_cores(work: Callable[[Any], Found], items: Collection[Any], most: int | None = None) -> list[Found]:
    threads = min(_threads, len(items), most or _threads)
    if threads <= 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def chunk_size(device: torch.device) -> int:
    return _CHUNK * max(1, min(_threads, 16) // _THREADS_FOR_ONE_CHUNK) if device.type == "cpu" else _GPU_CHUNK


def chunks(first: torch.Tensor, *others: Any, size: int = _CHUNK) -> list[tuple[Any, ...]]:
    """The same stretch of `first` and of each other tensor of its shape, in turn. Any other value is repeated."""
    if first.numel() <= size:
        return [(first, *others)]
    count = -(-first.numel() // size)
    columns = [
        value.reshape(-1).split(size) if _is_like(value, first) else count * [value] for value in (first, *others)
    ]
    return list(zip(*columns, strict=True))


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, and on the CPU. `contiguous` would not do: it leaves the stride of a tensor of at most one element."""
    flat = tensor.detach().cpu().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def map_chunks(
    work: Callable[..., Found], first: torch.Tensor, *others: Any, device: torch.device | None = None
) -> list[Found]:
    """What `work` makes of each of the `chunks`, which are first moved to `device`."""
    place = device or first.device

    def on_one(values: tuple[Any, ...]) -> Found:
        return work(*(value.to(place) if device and _is_like(value, values[0]) else value for value in values))

    return map_on_all_cores(on_one, chunks(first, *others, size=chunk_size(place)), None if place.type == "cpu" else 1)


def _is_like(value: Any, first: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == first.shape
