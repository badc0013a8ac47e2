"""Writes one tensor as a file that `torch.load` reads, straight from the mapped stretches that make it up.

`torch.save` would need them joined in memory first, and reports a full disk without its cause.
"""

from __future__ import annotations

import functools
import io
import math
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from zlib_ng.zlib_ng import crc32

_CHUNK = 1 << 20  # still in the cache when it is written, after its CRC has read it
_ALIGNMENT = 64  # of a tensor in its file, as torch has it
_STORAGE = object()

# The zip format. Sizes are always in their 64-bit form, so that small and huge tensors take the same path.
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_CRC_OFFSET, _ZIP64, _SEE_EXTRA, _EPOCH = 14, 45, 0xFFFFFFFF, 0x21


def write(path: Path, parts: Sequence[torch.Tensor], shape: tuple[int, ...], key: str | None) -> None:
    """`parts` are flat, of one type, and lie end to end. The file holds `{key: tensor}`, or the bare tensor."""
    records: dict[bytes, list[Any]] = {
        b"state/data.pkl": [_description(parts[0].dtype, shape, key)],
        b"state/byteorder": [sys.byteorder.encode()],
        b"state/version": [b"3\n"],
        b"state/data/0": [part.contiguous().view(torch.uint8).numpy().data for part in parts if len(part)],
    }
    with path.open("xb") as file:
        directory = b"".join(_write_record(file, name, contents) for name, contents in records.items())
        start, count = file.tell(), len(records)
        file.write(directory)
        file.write(struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(directory), start))
        file.write(struct.pack("<4sLQL", b"PK\6\7", 0, start + len(directory), 1))
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, count, count, len(directory), min(start, _SEE_EXTRA), 0))


def _write_record(file: BinaryIO, name: bytes, contents: list[Any]) -> bytes:
    """Returns the record's entry in the zip's directory."""
    start, size = file.tell(), sum(map(len, contents))
    sizes = struct.pack("<2H2Q", 1, 16, size, size)
    padding = -(start + _LOCAL.size + len(name) + len(sizes) + 4) % _ALIGNMENT
    extra = sizes + struct.pack("<2sH", b"FB", padding) + bytes(padding)
    is_small = size <= _CHUNK
    crc = functools.reduce(lambda crc, content: crc32(content, crc), contents, 0) if is_small else 0
    fields = (_ZIP64, 0, 0, 0, _EPOCH)
    file.write(_LOCAL.pack(b"PK\3\4", *fields, crc, _SEE_EXTRA, _SEE_EXTRA, len(name), len(extra)) + name + extra)
    if is_small:
        file.writelines(contents)
    else:
        crc = _write_in_chunks(file, contents)
        file.seek(start + _CRC_OFFSET)
        file.write(struct.pack("<L", crc))
        file.seek(0, io.SEEK_END)
    lengths = (_SEE_EXTRA, _SEE_EXTRA, len(name), len(sizes))
    return _CENTRAL.pack(b"PK\1\2", _ZIP64, *fields, crc, *lengths, 0, 0, 0, 0, start) + name + sizes


def _write_in_chunks(file: BinaryIO, contents: Iterable[memoryview]) -> int:
    crc = 0
    for content in contents:
        for offset in range(0, len(content), _CHUNK):
            chunk = content[offset : offset + _CHUNK]
            crc = crc32(chunk, crc)
            file.write(chunk)
    return crc


@functools.lru_cache(maxsize=1024)
def _description(dtype: torch.dtype, shape: tuple[int, ...], key: str | None) -> bytes:
    """The pickle of a contiguous tensor whose elements are in the record `data/0`."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    size = math.prod(shape) * dtype.itemsize

    class Described:
        def __reduce__(self) -> Any:
            return torch._utils._rebuild_tensor_v3, (_STORAGE, 0, shape, strides, False, OrderedDict(), dtype)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            return ("storage", torch.UntypedStorage, "0", "cpu", size) if value is _STORAGE else None

    content = io.BytesIO()
    Pickler(content, protocol=2).dump(Described() if key is None else {key: Described()})
    return content.getvalue()
