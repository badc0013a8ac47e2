"""Makes a converted checkpoint appear whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from harness.errors import CheckpointError

_POINTER = "latest_universal"
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2


def check_destination(source: Path, destination: Path) -> None:
    inside, outside = source.resolve(), destination.resolve()
    if outside.is_relative_to(inside) or inside.is_relative_to(outside):
        relation = "is" if inside == outside else "is inside" if outside.is_relative_to(inside) else "holds"
        raise CheckpointError(f"{destination}: the output {relation} the input, {source}; put it beside the input")
    if outside.exists() and not outside.is_dir():
        raise CheckpointError(f"{destination}: this is a file; name a new folder")
    entries = sorted(outside.iterdir()) if outside.exists() else []
    was_converted = (outside / "zero").is_dir() or (outside / "tmp").is_dir()
    for entry in entries:
        if not was_converted or not (entry.name in ("zero", "tmp") or entry.name.endswith("_model_states.pt")):
            raise CheckpointError(
                f"{destination}: it holds {entry.name}, which is no part of a universal checkpoint and would be lost; "
                "name a new folder"
            )


@contextlib.contextmanager
def staged(destination: Path, durable: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` when the block ends well."""
    target = destination.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging, previous, lock = (target.with_name(f".{target.name}.{role}") for role in ("partial", "previous", "lock"))
    pointer = Path(os.path.abspath(destination))  # noqa: PTH100  (a link is named by its own name)
    with _locked(lock, destination):
        if previous.exists() and not target.exists():
            previous.rename(target)  # an earlier conversion was killed between its two renames
        _repoint(target.parent, previous.name, target.name)
        for leftover in (staging, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            staging.mkdir()
            yield staging
            if not target.exists():
                staging.rename(target)
            elif not _exchange(staging, target):
                # Network file systems cannot exchange. The pointer follows the old output while it is out of the way.
                target.rename(previous)
                _repoint(target.parent, target.name, previous.name)
                staging.rename(target)
            if durable:
                flush(target.parent)
            _repoint(target.parent, previous.name, target.name)
            _write_pointer(pointer.parent, pointer.name, durable)
            shutil.rmtree(previous, ignore_errors=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise CheckpointError(f"{destination}: another conversion is writing this folder") from None
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_CURRENT_FOLDER, os.fsencode(first), _CURRENT_FOLDER, os.fsencode(second), _RENAME_EXCHANGE)
    return renameat2 is not None and renameat2(*arguments) == 0


def _repoint(folder: Path, old: str, new: str) -> None:
    if (folder / _POINTER).is_file() and (folder / _POINTER).read_bytes().strip() == os.fsencode(old):
        _write_pointer(folder, new, durable=False)


def _write_pointer(folder: Path, name: str, durable: bool) -> None:
    draft = folder / f".{_POINTER}.{name}"
    try:
        draft.write_bytes(os.fsencode(name))
        if durable:
            flush(draft)
        draft.replace(folder / _POINTER)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        flush(folder)
