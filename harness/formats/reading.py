"""Opens a checkpoint of either kind."""

from __future__ import annotations

import os

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.files import integrity
from harness.formats.files.changes import Watch
from harness.formats.folders import Listing, locate
from harness.formats.universal.layout import GLOBAL_FILE
from harness.formats.universal.reader import open_universal
from harness.formats.zero.reader import open_native
from harness.state.stretches import usable_cores

# What a file raises that has the wrong thing under one of DeepSpeed's keys.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def open_checkpoint(path: str | os.PathLike[str], *, strict: bool = True, watch: Watch | None = None) -> Checkpoint:
    """Reads no tensor, and so checks no tensor's CRC."""
    return open_listed(locate(path), strict, watch)


def open_listed(listing: Listing, strict: bool, watch: Watch | None) -> Checkpoint:
    if watch:
        watch.add([*listing.files, listing.folder / GLOBAL_FILE])
    try:
        return open_universal(listing) if listing.is_universal else open_native(listing, strict)
    except (CheckpointError, *MALFORMED) as error:
        # A flipped byte can show as any kind of nonsense, and the CRC names its real cause.
        for file in listing.files:
            integrity.verify(file)
        if isinstance(error, CheckpointError):
            named = str(error).startswith(str(listing.folder))
            raise (error if named else CheckpointError(f"{listing.folder}: {error}")) from None
        raise CheckpointError(
            f"{listing.folder}: its files are not laid out as DeepSpeed's are ({type(error).__name__}: {error})"
        ) from error


def default_workers() -> int:
    return min(8, usable_cores())
