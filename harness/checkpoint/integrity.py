"""Checks the CRCs that `torch.save` writes and `torch.load` never reads."""

from __future__ import annotations

import io
import struct
import zipfile
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from harness.errors import CheckpointError

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
_CHUNK = 512 << 10  # fits in the cache


def verify(path: Path, *, only: str = "") -> None:
    """Checks each record whose name ends in `only`."""
    try:
        with io.FileIO(path) as file, zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            if not any(record.CRC for record in records):
                return  # saved with torch.serialization.set_crc32_options(False)
            records = [record for record in records if record.filename.endswith(only)]
            buffer = memoryview(bytearray(min(_CHUNK, max((record.file_size for record in records), default=0))))
            for record in records:
                if record.compress_type != zipfile.ZIP_STORED:
                    raise CheckpointError(f"{path}: the file was recompressed, so its tensors cannot be mapped")
                if _crc(file, record, buffer) != record.CRC:
                    raise CheckpointError(f"{path}: the file is damaged: {record.filename} fails its CRC")
    except FileNotFoundError:
        raise CheckpointError(f"{path}: the file is missing") from None
    except (zipfile.BadZipFile, struct.error, ValueError, OverflowError, NotImplementedError) as error:
        raise CheckpointError(f"{path}: the file is truncated or damaged ({error})") from None
    except OSError as error:
        raise CheckpointError(f"{path}: cannot be read: {error.strerror}") from None


def saved_name(path: Path) -> str:
    """The name that `torch.save` gave the file, which it keeps inside. Given an open file, it says "archive"."""
    with path.open("rb") as file:
        length, _ = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return f"{file.read(length).decode(errors='replace').partition('/')[0]}.pt"


def _crc(file: io.FileIO, record: zipfile.ZipInfo, buffer: memoryview) -> int:
    file.seek(record.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    left, crc = record.file_size, 0
    while left:
        if not (count := file.readinto(buffer[:left])):
            raise zipfile.BadZipFile(f"{record.filename} ends early")
        left, crc = left - count, crc32(buffer[:count], crc)
    return crc
