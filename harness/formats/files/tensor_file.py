"""Writes one tensor as a file that `torch.load` reads, straight from the stretches that make it up.

`torch.save` would need them joined in memory first, and reports a full disk without its cause.
benchmarks/convert_writer.py measures the two.
"""

from __future__ import annotations

import functools
import io
import math
import os
import pickle
import struct
import sys
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from harness.formats.files.stored import CHUNK, AnyTensor, chunks, tensor_of, unreadable

_ALIGNMENT = 64  # of a tensor in its file, as torch has it
_STORAGE = object()

# The zip format. Sizes are always in their 64-bit form, so that small and huge tensors take the same path.
_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_ZIP64, _SEE_EXTRA, _EPOCH = 45, 0xFFFFFFFF, 0x21
_ELEMENTS = b"state/data/0"

Notes = tuple[tuple[str, Any], ...]  # names and plain values, which go beside the tensor's key


def write(
    path: str | Path, parts: Sequence[AnyTensor], shape: tuple[int, ...], key: str | None, notes: Notes = ()
) -> None:
    """`parts` are flat, of one type, and lie end to end. The file holds `{key: tensor}`, or the bare tensor."""
    dtype = parts[0].dtype
    size = math.prod(shape) * dtype.itemsize
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        if size <= CHUNK:  # in one system call: at each of them, the threads queue for the interpreter's lock
            elements = next(chunks(parts, size), b"")
            before, after = _frame(dtype, shape, key, crc32(elements), notes)
            _write_all(descriptor, [before, elements, after])
            return
        crc = 0
        _write_all(descriptor, [_frame(dtype, shape, key, crc, notes)[0]])
        for chunk in chunks(parts, CHUNK):
            crc = crc32(chunk, crc)
            _write_all(descriptor, [chunk])
        before, after = _frame(dtype, shape, key, crc, notes)
        _write_all(descriptor, [after])
        os.lseek(descriptor, 0, os.SEEK_SET)  # the CRC comes before the elements too
        _write_all(descriptor, [before])
    finally:
        os.close(descriptor)


def read_small(path: Path, shape: tuple[int, ...]) -> torch.Tensor | None:
    """The fp32 state of this shape, or the count, if the file is byte for byte what `write` makes of it.

    Unpickling a small file takes several times as long.
    """
    try:
        with io.FileIO(path) as file:
            content = file.read(2 * CHUNK)
    except OSError as error:
        raise unreadable(path, error) from None
    for form in ((torch.float32, shape, "param"), (torch.float32, (), None)):
        if content.startswith(_opening(*form)[0]):
            start = len(_frame(*form, 0)[0])
            elements = bytearray(content[start : start + 4 * math.prod(form[1])])
            before, after = _frame(*form, crc32(elements))
            if content == before + elements + after:
                return tensor_of(elements, torch.float32).view(form[1])
    return None


def _write_all(descriptor: int, buffers: list[Any]) -> None:
    while buffers:
        written = os.writev(descriptor, buffers)
        while buffers and written >= len(buffers[0]):
            written -= len(buffers.pop(0))
        if written:
            buffers[0] = buffers[0][written:]


@functools.lru_cache(maxsize=1024)
def _frame(
    dtype: torch.dtype, shape: tuple[int, ...], key: str | None, crc: int, notes: Notes = ()
) -> tuple[bytes, bytes]:
    """What the file holds before its elements, and after them."""
    opening, directory = _opening(dtype, shape, key, notes)
    size = math.prod(shape) * dtype.itemsize
    header, entry = _record(_ELEMENTS, size, crc, len(opening))
    return opening + header, _ending(directory + entry, 4, len(opening) + len(header) + size)


@functools.lru_cache(maxsize=1024)
def _opening(dtype: torch.dtype, shape: tuple[int, ...], key: str | None, notes: Notes = ()) -> tuple[bytes, bytes]:
    """The three records before the elements, and their entries in the zip's directory."""
    records = {
        b"data.pkl": _description(dtype, shape, key, notes),
        b"byteorder": sys.byteorder.encode(),
        b"version": b"3\n",
    }
    opening = directory = b""
    for name, content in records.items():
        header, entry = _record(b"state/" + name, len(content), crc32(content), len(opening))
        opening, directory = opening + header + content, directory + entry
    return opening, directory


def _record(name: bytes, size: int, crc: int, start: int) -> tuple[bytes, bytes]:
    """The header of a record at `start`, and its entry in the directory."""
    sizes = struct.pack("<2H2Q", 1, 16, size, size)
    padding = -(start + _LOCAL.size + len(name) + len(sizes) + 4) % _ALIGNMENT
    extra = sizes + struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fields = (_ZIP64, 0, 0, 0, _EPOCH, crc, _SEE_EXTRA, _SEE_EXTRA, len(name))
    return (
        _LOCAL.pack(b"PK\3\4", *fields, len(extra)) + name + extra,
        _CENTRAL.pack(b"PK\1\2", _ZIP64, *fields, len(sizes), 0, 0, 0, 0, start) + name + sizes,
    )


def _ending(directory: bytes, records: int, start: int) -> bytes:
    counts = (0, 0, records, records, len(directory))
    return (
        directory
        + struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, *counts, start)
        + struct.pack("<4sLQL", b"PK\6\7", 0, start + len(directory), 1)
        + struct.pack("<4s4H2LH", b"PK\5\6", *counts, min(start, _SEE_EXTRA), 0)
    )


def _description(dtype: torch.dtype, shape: tuple[int, ...], key: str | None, notes: Notes) -> bytes:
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
    Pickler(content, protocol=2).dump(Described() if key is None else {key: Described(), **dict(notes)})
    return content.getvalue()
