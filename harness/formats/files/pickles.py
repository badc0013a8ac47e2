"""Reads and writes DeepSpeed's files without importing DeepSpeed and without running anything that they name."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from harness.errors import CheckpointError
from harness.formats.files import integrity, stand_ins
from harness.formats.files.stand_ins import Foreign, Plain, holds_foreign
from harness.formats.files.stored import Stored

__all__ = ["dumps", "holds_foreign", "load", "load_bare", "save"]

_LENGTH = 8  # bytes, before each storage of an unzipped file
_STORAGE_TYPES = {
    f"{name}Storage": dtype
    for name, dtype in {
        "Double": torch.float64,
        "Float": torch.float32,
        "Half": torch.float16,
        "BFloat16": torch.bfloat16,
        "Long": torch.int64,
        "Int": torch.int32,
        "Short": torch.int16,
        "Char": torch.int8,
        "Byte": torch.uint8,
        "Bool": torch.bool,
        "ComplexDouble": torch.complex128,
        "ComplexFloat": torch.complex64,
        "Untyped": torch.uint8,
        "QInt8": torch.int8,
        "QUInt8": torch.uint8,
        "QUInt4x2": torch.uint8,
        "QUInt2x4": torch.uint8,
        "QInt32": torch.int32,
    }.items()
}

_Locate = Callable[[str, torch.dtype, int], int]  # where a storage starts, by its key, type and number of elements


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, source: BinaryIO, path: Path, locate: _Locate, lazy: bool) -> None:
        super().__init__(source)
        self.path, self.locate, self.lazy = path, locate, lazy
        self.read: dict[Any, torch.Tensor] = {}  # so that tied tensors stay tied

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return functools.partial(self._tensor_of_its_storages_type)
        if module == "torch._utils" and name == "_rebuild_tensor_v3":
            return functools.partial(self._tensor)
        return stand_ins.find(module, name)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] == "module":  # an unzipped file keeps the source of a module's class
            return saved[1]
        _, dtype, key, _device, count = saved[:5]
        return Stored(self.path, self.locate(key, dtype, count), dtype, (count,))

    def _tensor_of_its_storages_type(self, storage: Stored, *rest: Any) -> Any:
        arguments: tuple[Any, ...] = (*rest[:5], storage.dtype, *rest[5:])
        return self._tensor(storage, *arguments)

    def _tensor(
        self, storage: Stored, offset: int, shape: Any, strides: Any, _: Any, __: Any, dtype: Any, flags: Any = None
    ) -> Any:
        tensor = Stored(self.path, storage.start + offset * dtype.itemsize, dtype, tuple(shape), tuple(strides))
        extent = tensor.extent()
        if min((offset, *shape, *strides)) < 0 or (extent and offset * dtype.itemsize + extent > storage.nbytes):
            raise ValueError("a tensor lies outside its storage")
        if flags:  # it is to be negated or conjugated when it is used
            return stand_ins.stand_in(Foreign, "torch", "Tensor")(tensor, flags)
        if self.lazy and shape:
            return tensor
        whole = tensor if self.lazy else Stored(self.path, storage.start, dtype, (storage.nbytes // dtype.itemsize,))
        if (whole.start, dtype) not in self.read:
            self.read[whole.start, dtype] = whole.read()
        return self.read[whole.start, dtype].as_strided(shape, strides, 0 if self.lazy else offset)


class _BareUnpickler(pickle._Unpickler):
    """The Python one, for a pickle without a CRC: one flipped bit can make the C one fill all memory."""

    def find_class(self, module: str, name: str) -> Any:
        return stand_ins.find(module, name)


class _NamingPickler(pickle._Pickler):
    """The Python pickler, because the C one insists on importing every class that it names."""

    def save_global(self, value: Any, name: str | None = None) -> None:
        if isinstance(value, type) and issubclass(value, Plain):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*value.source).encode())  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]


def load(path: Path, *, lazy: bool = False, verify: bool = False, span: tuple[int, int] | None = None) -> Any:
    """The file's content. With `lazy`, each tensor that has dimensions is a `Stored`. `verify` checks every CRC.

    `span` is the start and the length of an archive that is only a part of the file.
    """
    with integrity.opened(path) as file, _as_damage(path):
        if span is None and integrity.is_unzipped(file):
            return _load_unzipped(path, file, lazy)
        archive = integrity.Archive(path, cast(BinaryIO, integrity.Window(file, *span)) if span else file)
        if verify:
            archive.verify()
        return _load_archive(archive, lazy, span[0] if span else 0)


def load_bare(path: Path) -> Any:
    """What `pickle.dump` wrote."""
    with integrity.opened(path) as file, _as_damage(path):
        content = io.BytesIO(file.read())
        try:
            return _BareUnpickler(content).load()
        except (EOFError, MemoryError):
            raise ValueError("it ends early") from None


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise CheckpointError(f"{path}: the file is truncated or damaged ({cause})") from None


def _load_archive(archive: integrity.Archive, lazy: bool, offset: int) -> Any:
    path = archive.path
    if "constants.pkl" in archive.records:
        raise CheckpointError(f"{path}: this is a TorchScript archive, not a file of a checkpoint")
    if "byteorder" in archive.records and archive.read("byteorder") != sys.byteorder.encode():
        raise CheckpointError(f"{path}: it was saved on a machine of another byte order")

    def locate(key: str, dtype: torch.dtype, count: int) -> int:
        if archive.records[f"data/{key}"].file_size < count * dtype.itemsize:
            raise ValueError(f"data/{key} ends early")
        return offset + archive.start(f"data/{key}")

    # Its CRC is always checked: one flipped bit there can make the unpickler fill all memory.
    description = io.BytesIO(archive.read("data.pkl"))
    try:
        return _InertUnpickler(description, path, locate, lazy).load()
    except (pickle.UnpicklingError, TypeError, AttributeError, RecursionError) as error:
        if not archive.has_crcs:
            raise
        raise CheckpointError(
            f"{path}: it is intact, but holds an object that cannot be read without running its code ({error})"
        ) from None


def _load_unzipped(path: Path, file: BinaryIO, lazy: bool) -> Any:
    """Three small pickles, the content, and its storages' keys. Then each storage follows its length."""
    sizes: dict[str, int] = {}

    def note_size(key: str, dtype: torch.dtype, count: int) -> int:
        sizes[key] = count * dtype.itemsize
        return 0

    def next_pickle() -> Any:
        return _InertUnpickler(file, path, note_size, lazy=True).load()

    for _ in range(3):
        next_pickle()
    content_start = file.tell()
    next_pickle()
    keys, starts, end = next_pickle(), {}, file.tell()
    for key in keys:
        starts[key] = end + _LENGTH
        end = starts[key] + sizes[key]
    if end > os.fstat(file.fileno()).st_size:
        raise ValueError("a tensor ends early")
    file.seek(content_start)
    return _InertUnpickler(file, path, lambda key, *_: starts[key], lazy).load()


def save(content: Any, path: Path) -> None:
    path.write_bytes(dumps(content))


def dumps(content: Any) -> memoryview:
    """Like `torch.save`, but each `Plain` is written as the DeepSpeed class that it stands for."""
    naming = types.SimpleNamespace(__name__="naming", Pickler=_NamingPickler)
    whole = io.BytesIO()  # torch hides the cause of a write that fails
    torch.save(content, whole, pickle_module=naming)
    return whole.getbuffer()
