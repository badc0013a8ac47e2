"""Opens a checkpoint of any kind."""

from __future__ import annotations

import os
from pathlib import Path

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.dcp.reader import is_dcp, open_dcp
from harness.formats.files import integrity
from harness.formats.files.changes import Watch
from harness.formats.files.stored import unreadable
from harness.formats.folders import Listing, holds_checkpoint, locate
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.safetensors.reader import is_safetensors, open_safetensors
from harness.formats.universal.layout import GLOBAL_FILE
from harness.formats.universal.reader import open_universal
from harness.formats.zero.reader import open_native
from harness.state.stretches import usable_cores

# What a file raises that has the wrong thing under one of DeepSpeed's keys.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def open_checkpoint(path: str | os.PathLike[str], *, strict: bool = True, watch: Watch | None = None) -> Checkpoint:
    """Reads no tensor, and so checks no tensor's CRC."""
    return open_keyed(Path(path), strict, watch or Watch()) or open_listed(locate(path), strict, watch)


def keyed_format(path: Path) -> str | None:
    """None for what is left to the readers of DeepSpeed's. Trainer saves safetensors beside any engine's state."""
    try:
        is_deepspeeds = holds_checkpoint(path) or (path / "latest").is_file()
        if is_dcp(path):
            if is_deepspeeds:
                raise CheckpointError(f"{path}: both DeepSpeed and torch have saved here; move one's files away")
            return "dcp"
        has_more = is_deepspeeds or (path / "latest_universal").is_file() or any(path.glob("global_step*/*.pt"))
        return "safetensors" if is_safetensors(path) and not has_more else None
    except OSError:
        return None  # `locate` says what is wrong with the path


def open_keyed(path: Path, strict: bool, watch: Watch) -> KeyedCheckpoint | None:
    kind = keyed_format(path)
    if kind is None:
        return None
    try:
        return open_dcp(path, strict, watch) if kind == "dcp" else open_safetensors(path, watch)
    except OSError as error:
        raise unreadable(error.filename or path, error) from None
    except CheckpointError as error:
        raise (error if str(error).startswith(str(path)) else CheckpointError(f"{path}: {error}")) from None
    except MALFORMED as error:
        raise CheckpointError(f"{path}: its items are not understood ({type(error).__name__}: {error})") from error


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
