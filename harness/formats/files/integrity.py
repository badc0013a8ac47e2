"""The zip archive that `torch.save` writes, and its CRCs, which `torch.load` never reads."""

from __future__ import annotations

import contextlib
import copy
import io
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch
from zlib_ng.zlib_ng import crc32

from harness.errors import CheckpointError
from harness.formats.files.stored import CHUNK, unreadable

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
_ZIP = b"PK\3\4"
# How a file begins that was saved with `checkpoint_serialization: false`, after the pickle's protocol and frame.
_UNZIPPED = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


class Window:
    """A stretch of a file, as if it were the whole. DCP puts archives end to end."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self.file, self.start, self.length = file, start, length
        file.seek(start)

    def tell(self) -> int:
        return self.file.tell() - self.start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.tell(), self.length)[whence]
        if position < 0:
            raise zipfile.BadZipFile("an item is too short")
        return self.file.seek(self.start + position) - self.start

    def read(self, count: int = -1) -> bytes:
        left = max(0, self.length - self.tell())
        return self.file.read(left if count < 0 else min(count, left))


class Archive:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.records = {record.filename.partition("/")[2]: record for record in zipfile.ZipFile(file).infolist()}
        # There are none after torch.serialization.set_crc32_options(False).
        self.has_crcs = any(record.CRC for record in self.records.values())

    def start(self, name: str) -> int:
        record = self.records[name]
        if record.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{self.path}: the file was recompressed; load it with torch and save it again")
        self.file.seek(record.header_offset)
        if not (header := self.file.read(_LOCAL_HEADER.size)).startswith(_ZIP):
            raise zipfile.BadZipFile(f"{record.filename} has no header")
        return self.file.seek(sum(_LOCAL_HEADER.unpack(header)), io.SEEK_CUR)

    def read(self, name: str) -> bytes:
        return b"".join(self._checked_chunks(name))

    def through(self, file: BinaryIO) -> Archive:
        """For the same file, opened again."""
        twin = copy.copy(self)
        twin.file = file
        return twin

    def verify(self, names: Iterable[str] | None = None) -> None:
        for name in (names or self.records) if self.has_crcs else ():
            for _ in self._checked_chunks(name):
                pass

    def check_crc(self, name: str, crc: int) -> None:
        record = self.records[name]
        if self.has_crcs and crc != record.CRC:
            raise CheckpointError(f"{self.path}: the file is damaged: {record.filename} fails its CRC")

    def _checked_chunks(self, name: str) -> Iterator[bytes]:
        record = self.records[name]
        self.start(name)
        left, crc = record.file_size, 0
        while left:
            if not (chunk := self.file.read(min(left, CHUNK))):
                raise zipfile.BadZipFile(f"{record.filename} ends early")
            left, crc = left - len(chunk), crc32(chunk, crc)
            yield chunk
        self.check_crc(name, crc)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError) as error:
        raise CheckpointError(f"{path}: the file is truncated or damaged ({error})") from None
    except OSError as error:
        raise unreadable(path, error) from None


def is_unzipped(file: BinaryIO) -> bool:
    """That older format has no CRCs."""
    opening = file.read(32)
    file.seek(0)
    return opening.startswith(b"\x80") and _UNZIPPED in opening


def verify(path: Path) -> None:
    with opened(path) as file:
        if not is_unzipped(file):
            Archive(path, file).verify()
            file.seek(0)
            try:
                torch._C.PyTorchFileReader(file)  # stricter about the zip's directory, and it is what a loader uses
            except RuntimeError as error:
                raise zipfile.BadZipFile(str(error).partition("\n")[0].partition(". ")[0]) from None


def crc_of(path: Path) -> int:
    crc = 0
    with opened(path) as file:
        while chunk := file.read(CHUNK):
            crc = crc32(chunk, crc)
    return crc


def saved_name(path: Path) -> str | None:
    """The name that `torch.save` gave the file and keeps inside, or "archive.pt". None if torch did not write it."""
    with opened(path) as file:
        if is_unzipped(file):
            return "archive.pt"
        header = file.read(_LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_ZIP):
            return None
        return f"{file.read(_LOCAL_HEADER.unpack(header)[0]).decode(errors='replace').partition('/')[0]}.pt"
