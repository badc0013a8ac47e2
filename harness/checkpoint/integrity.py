"""Checks the CRCs that `torch.save` writes and `torch.load` never reads."""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib
from pathlib import Path

from harness.errors import CheckpointError

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
_CHUNK = 64 << 20


def verify(path: Path) -> None:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            if not any(record.CRC for record in records):
                return  # saved with torch.serialization.set_crc32_options(False)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as content:
                for record in records:
                    if record.compress_type != zipfile.ZIP_STORED:
                        raise CheckpointError(f"{path}: the file was recompressed, so its tensors cannot be mapped")
                    if _crc(content, record) != record.CRC:
                        raise CheckpointError(f"{path}: the file is damaged: {record.filename} fails its CRC")
    except FileNotFoundError:
        raise CheckpointError(f"{path}: the file is missing") from None
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError) as error:
        raise CheckpointError(f"{path}: the file is truncated or damaged ({error})") from None
    except OSError as error:
        raise CheckpointError(f"{path}: cannot be read: {error.strerror}") from None


def _crc(content: memoryview, record: zipfile.ZipInfo) -> int:
    start = record.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(content, record.header_offset))
    end, crc = start + record.file_size, 0
    for offset in range(start, end, _CHUNK):
        crc = zlib.crc32(content[offset : min(offset + _CHUNK, end)], crc)
    return crc
