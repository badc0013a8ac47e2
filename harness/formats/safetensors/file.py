"""A safetensors file is a length, a JSON header of that length, and the elements.

The library maps a file to read it, and needs every tensor in memory to write one.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from harness.errors import CheckpointError
from harness.formats.files import integrity
from harness.formats.files.lazy import Lazy
from harness.formats.files.stored import CHUNK, Stored, chunks, tensor_of

_HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "C64": torch.complex64,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, str] | None]:
    """Each tensor as a `Stored`, or as a dict if torch lacks its type. And the metadata."""
    with integrity.opened(path) as file:
        size = path.stat().st_size
        (length,) = _HEADER_LENGTH.unpack(file.read(_HEADER_LENGTH.size))
        header = json.loads(file.read(min(length, size)))
        try:
            metadata = header.pop("__metadata__", None)
            return _tensors(path, header, _HEADER_LENGTH.size + length, size), metadata
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its header lacks {error}") from None


def _tensors(path: Path, header: dict[str, Any], start: int, size: int) -> dict[str, Any]:
    tensors, covered = dict.fromkeys(header), 0
    for name, described in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (first, last), shape = described["data_offsets"], tuple(described["shape"])
        dtype = _TYPES.get(described["dtype"])
        if (
            first != covered
            or min(shape, default=0) < 0
            or (dtype and last - first != math.prod(shape) * dtype.itemsize)
        ):
            raise ValueError(f"{name} is misplaced")
        covered = last
        if dtype:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            tensors[name] = Stored(path, start + first, dtype, shape, strides)
        else:
            elements = Stored(path, start + first, torch.uint8, (last - first,))
            tensors[name] = {"dtype": described["dtype"], "shape": shape, "bytes": elements}
    if start + covered != size:
        raise ValueError("the file does not end with its last tensor")
    return tensors


class FileWriter:
    """`dtypes` has the tensors that are to be cast."""

    def __init__(self, tensors: dict[str, Lazy], metadata: dict[str, str], dtypes: dict[str, torch.dtype]) -> None:
        self.tensors, self.starts, end = tensors, {}, 0
        self.dtypes = {name: dtypes.get(name, tensor.dtype) for name, tensor in tensors.items()}
        header: dict[str, Any] = {"__metadata__": metadata, **dict.fromkeys(tensors)}
        for name in sorted(tensors, key=lambda name: -self.dtypes[name].itemsize):  # which keeps each aligned
            dtype = self.dtypes[name]
            if dtype not in _CODES:
                raise CheckpointError(f"{name} is of {dtype}, which safetensors cannot hold")
            self.starts[name], end = end, end + tensors[name].numel() * dtype.itemsize
            header[name] = {
                "dtype": _CODES[dtype],
                "shape": tensors[name].shape,
                "data_offsets": [self.starts[name], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        self.opening = _HEADER_LENGTH.pack(len(text)) + text
        self.crcs: dict[str, int] = {}

    def begin(self, path: Path) -> list[tuple[functools.partial[None], int]]:
        """Writes the header. Returns a job for each tensor, with its size."""
        path.write_bytes(self.opening)
        return [(functools.partial(self._write, path, name), tensor.nbytes) for name, tensor in self.tensors.items()]

    def crc(self) -> int:
        """Of the whole file, once it is written, which spares reading it again."""
        whole = crc32(self.opening)
        for name in self.starts:
            whole = crc32_combine(whole, self.crcs[name], self.tensors[name].numel() * self.dtypes[name].itemsize)
        return whole

    def _write(self, path: Path, name: str) -> None:
        crc = 0
        with path.open("r+b") as file:
            file.seek(len(self.opening) + self.starts[name])
            for chunk in self._bytes(name):
                file.write(chunk)
                crc = crc32(chunk, crc)
        self.crcs[name] = crc

    def _bytes(self, name: str) -> Iterator[memoryview]:
        tensor, dtype = self.tensors[name], self.dtypes[name]
        for chunk in chunks(tensor.parts(), min(CHUNK, tensor.nbytes)):
            if dtype == tensor.dtype:
                yield chunk
                continue
            exact = tensor_of(chunk, tensor.dtype)
            rounded = exact.to(dtype)
            is_narrower = torch.finfo(dtype).max < torch.finfo(tensor.dtype).max / 2
            if is_narrower and (rounded.isinf() & exact.isfinite()).any():
                raise CheckpointError(f"{name} has a value that is too large for {dtype}; choose another dtype")
            yield rounded.view(torch.uint8).numpy().data
