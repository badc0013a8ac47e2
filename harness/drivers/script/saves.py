"""Tells a save from the other files that a script writes, such as its logs. Needs no torch."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

Listing = dict[str, tuple[int, int, int]]

_TENSOR_SUFFIXES = (".safetensors", ".distcp", ".npy")
# An archive, as `torch.save` and `numpy.savez` write; a pickle of protocol 2 to 5.
_TENSOR_BEGINNINGS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class Lookout:
    """One rank's watch for a save between two updates. The ranks tell each other of one through files in `notices`."""

    def __init__(self, out: Path, notices: Path) -> None:
        self.out, self.notices = out, notices
        self._updates = 0
        self._files: Listing | None = None  # as they were after the last update

    def begin_after_an_update(self) -> None:
        self._updates += 1
        self._files = listing(self.out)

    def saved_files(self) -> list[str]:
        return [] if self._files is None else saved_since(self.out, self._files)

    def look(self) -> None:
        if self.saved_files():
            self._notice.touch()

    @property
    def has_any_rank_seen_one(self) -> bool:
        return self._notice.exists()

    @property
    def _notice(self) -> Path:
        return self.notices / f"save-{self._updates}"


def listing(folder: Path) -> Listing:
    """Each plain file below `folder`, with what shows that it was written again."""
    files = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # another rank may rename it meanwhile
                status = Path(parent, name).lstat()
                if stat.S_ISREG(status.st_mode):
                    marks = status.st_size, status.st_mtime_ns, status.st_ino
                    files[os.path.relpath(Path(parent, name), folder)] = marks
    return files


def saved_since(folder: Path, before: Listing) -> list[str]:
    """The files that were written since `before`, and that can hold tensors."""
    return [name for name in _written_since(folder, before) if _can_hold_tensors(folder / name)]


def saved_with_json(folder: Path, before: Listing) -> list[str]:
    """Those, and the JSON files that were written beside them."""
    saved = saved_since(folder, before)
    places = {Path(name).parent for name in saved}
    written = _written_since(folder, before)
    return saved + [name for name in written if name.endswith(".json") and Path(name).parent in places]


def _written_since(folder: Path, before: Listing) -> list[str]:
    return sorted(name for name, status in listing(folder).items() if before.get(name) != status)


def _can_hold_tensors(path: Path) -> bool:
    if path.suffix in _TENSOR_SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(4).startswith(_TENSOR_BEGINNINGS)
    except OSError:
        return False
