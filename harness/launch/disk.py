"""Tells a full disk from a fault of the code under test."""

from __future__ import annotations

import errno
import os
import tempfile
from pathlib import Path

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PROBE_BYTES = 1 << 20


def is_full(folder: Path) -> bool:
    """Tries a write, since the free space says nothing of a quota. torch reports a failed write without its cause."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error.errno in _OUT_OF_SPACE
    return False


def caused(error: BaseException | None) -> bool:
    """Whether `error` goes back to a full disk. Its writer may have cleaned up since, and so made room."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and error.errno in _OUT_OF_SPACE:
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
