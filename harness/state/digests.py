"""Digests of tensors, which ranks can work out in parts, however the tensor is split among them.

A tensor is cut into blocks of one length, and its digest is the hash of their hashes. A rank hashes the blocks that it
holds whole, and passes on the elements at either end.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import xxhash

from harness.state.stretches import byte_view, chunks

_BLOCK = 4096  # elements
_FP32_BYTES = 4


@dataclass(frozen=True)
class Digest:
    """Equal for two tensors that hold the same numbers bit for bit, even if one is of a wider type."""

    shape: tuple[int, ...]
    content: str
    has_nan: bool


@dataclass(frozen=True)
class PartDigest:
    """Of a stretch of a flattened tensor."""

    head: bytes  # the elements before the first whole block, in fp32
    blocks: bytes  # the hashes of the whole blocks
    tail: bytes
    has_nan: bool
    dtype: torch.dtype


def always_fits_fp32(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int16, torch.int8, torch.uint8, torch.bool)


def digest_of_part(flat: torch.Tensor, start: int) -> PartDigest:
    """Of the elements from `start`, which fp32 must hold exactly."""
    first = min(-start % _BLOCK, len(flat))
    last = first + (len(flat) - first) // _BLOCK * _BLOCK
    hashes, has_nan, size = [], False, _BLOCK * _FP32_BYTES
    for (chunk,) in chunks(flat[first:last]):
        numbers = _in_fp32(chunk)
        content = byte_view(numbers).numpy().data
        hashes.append(
            b"".join([xxhash.xxh3_128_digest(content[at : at + size]) for at in range(0, len(content), size)])
        )
        has_nan = has_nan or _has_nan(numbers)
    head, tail = _in_fp32(flat[:first]), _in_fp32(flat[last:])
    has_nan = has_nan or _has_nan(head) or _has_nan(tail)
    return PartDigest(head.numpy().tobytes(), b"".join(hashes), tail.numpy().tobytes(), has_nan, flat.dtype)


def joined(parts: Iterable[PartDigest], shape: tuple[int, ...]) -> Digest:
    """`parts` lie end to end."""
    content, block, has_nan = xxhash.xxh3_128(), b"", False
    for part in parts:
        block += part.head
        if len(block) == _BLOCK * _FP32_BYTES:
            content.update(xxhash.xxh3_128_digest(block))
            block = b""
        content.update(part.blocks)
        block += part.tail
        has_nan = has_nan or part.has_nan
    content.update(block)
    return Digest(shape, content.hexdigest(), has_nan)


def digest_of_tensor(tensor: torch.Tensor) -> Digest:
    numbers = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    flat, shape = numbers.reshape(-1), tuple(tensor.shape)
    if always_fits_fp32(flat.dtype) or (flat.element_size() > 1 and all(_fits_fp32(own) for (own,) in chunks(flat))):
        return joined([digest_of_part(flat, 0)], shape)
    content = xxhash.xxh3_128()
    for (chunk,) in chunks(flat):
        content.update(byte_view(chunk if chunk.is_floating_point() else chunk.long()).numpy().data)
    return Digest(shape, content.hexdigest(), bool(flat.isnan().any()))


def _fits_fp32(values: torch.Tensor) -> bool:
    return torch.equal(values.float().to(values.dtype), values)


def _in_fp32(values: torch.Tensor) -> torch.Tensor:
    values = values.detach().cpu().contiguous()
    widened = values.float()
    if values.dtype == torch.float16 and _has_nan(widened):
        # The processor makes two NaNs of fp16 into one, and in a frozen tensor they may be different codes.
        bits = values.view(torch.int16).int()
        nans = (bits >> 15 << 31) | 0x7F800000 | ((bits & 0x3FF) << 13)  # the sign, the exponent, the payload
        return torch.where(widened.isnan(), nans, widened.view(torch.int32)).view(torch.float32)
    return widened


def _has_nan(values: torch.Tensor) -> bool:
    return bool(values.sum().isnan() and values.isnan().any())  # a sum is the quickest way to rule them out
