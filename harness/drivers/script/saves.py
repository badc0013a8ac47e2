"""Tells a save from the other files that a script writes, such as its logs. Needs no torch."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

Listing = dict[str, tuple[int, int, int]]

_TENSOR_SUFFIXES = (".safetensors", ".distcp", ".npy")
# An archive, as `torch.save` and `numpy.savez` write; a pickle of protocol 2 to 5.
_TENSOR_BEGINNINGS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def listing(folder: Path) -> Listing:
    """Each file below `folder`, with what shows that it was written again."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # another rank may rename it meanwhile
                status = Path(parent, name).stat()
                files[os.path.relpath(Path(parent, name), folder)] = status.st_size, status.st_mtime_ns, status.st_ino
    return files


def saved_since(folder: Path, before: Listing) -> list[str]:
    """The files that were written since `before`, and that can hold tensors."""
    changed = [name for name, status in listing(folder).items() if before.get(name) != status]
    return sorted(name for name in changed if _can_hold_tensors(folder / name))


def _can_hold_tensors(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix in _TENSOR_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(4).startswith(_TENSOR_BEGINNINGS)
    except OSError:
        return False
