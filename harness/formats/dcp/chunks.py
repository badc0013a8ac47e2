"""A tensor in a DCP folder is a set of boxes, each saved by `torch.save` somewhere in a rank's file."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.errors import CheckpointError
from harness.formats.files import pickles
from harness.formats.files.lazy import Lazy
from harness.formats.files.stored import AnyTensor, flattened, loaded


class Place(NamedTuple):
    file: Path
    start: int
    length: int

    def load(self, what: str) -> Any:
        try:
            return pickles.load(self.file, lazy=True, verify=True, span=(self.start, self.length))
        except CheckpointError as error:
            raise CheckpointError(f"{error}, in {what}") from None


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: Place

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))


def why_not_whole(shape: tuple[int, ...], chunks: list[Chunk]) -> str | None:
    """Each element must be in exactly one chunk. `chunks` are sorted, and none is empty."""
    open_rows: list[Chunk] = []
    for chunk in chunks:
        is_inside = len(chunk.offsets) == len(chunk.sizes) == len(shape) and all(
            0 <= side.start < side.stop <= size for side, size in zip(chunk.box, shape, strict=True)
        )
        if not is_inside:
            return f"its chunk of {list(chunk.sizes)} at {list(chunk.offsets)} lies outside its shape, {list(shape)}"
        open_rows = [other for other in open_rows if not shape or other.box[0].stop > chunk.offsets[0]]
        if other := next((other for other in open_rows if _overlap(chunk, other)), None):
            return f"its chunks at {list(other.offsets)} and {list(chunk.offsets)} overlap"
        open_rows.append(chunk)
    held = sum(math.prod(chunk.sizes) for chunk in chunks)
    return None if held == math.prod(shape) else f"its chunks hold {held} of its {math.prod(shape)} elements"


def _overlap(first: Chunk, second: Chunk) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first.box, second.box, strict=True))


def tensor_of_chunks(key: str, shape: tuple[int, ...], dtype: torch.dtype, chunks: list[Chunk]) -> Lazy:
    """Each chunk's CRC is checked when it is read."""
    are_rows = bool(chunks) and all(chunk.sizes[1:] == shape[1:] for chunk in chunks)
    if are_rows:
        return Lazy(shape, lambda: [flattened(_elements(key, dtype, chunk)) for chunk in chunks], dtype)
    return Lazy(shape, functools.partial(_assembled, key, shape, dtype, chunks), dtype, streams=False)


def _assembled(key: str, shape: tuple[int, ...], dtype: torch.dtype, chunks: list[Chunk]) -> list[AnyTensor]:
    whole = torch.empty(shape, dtype=dtype, device="cpu")
    for chunk in chunks:
        whole[chunk.box] = loaded(_elements(key, dtype, chunk))
    return [whole.view(-1)]


def _elements(key: str, dtype: torch.dtype, chunk: Chunk) -> AnyTensor:
    what = f"the chunk of {key} at {list(chunk.offsets)}"
    found = chunk.place.load(what)
    if not isinstance(found, AnyTensor):
        raise CheckpointError(f"{chunk.place.file}: {what} is no plain tensor, and cannot be read without its own code")
    if tuple(found.shape) != chunk.sizes or found.dtype != dtype:
        raise CheckpointError(
            f"{chunk.place.file}: {what} is {found.dtype} {list(found.shape)}, and .metadata says "
            f"{dtype} {list(chunk.sizes)}; the two are damaged or from different saves"
        )
    return found
