"""Makes a converted checkpoint appear whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from harness.errors import CheckpointError

_POINTER = "latest_universal"
_LONGEST_NAME = 200  # bytes, of a name that a suffix still fits
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2
_STATE = re.compile(r"zero/[^/]+/[^/]+\.pt")
_FRAGMENT = re.compile(r"tmp/[^/]+/\d+/[^/]+\.\d+")  # what DeepSpeed's converter works in
_OF_THE_WHOLE = re.compile(r"zero/optimizer_state\.pt|[^/]*mp_rank_\d+_model_states\.pt")


def check_destination(source: Path, destination: Path) -> None:
    inside, outside = source.resolve(), destination.resolve()
    if outside.is_relative_to(inside) or inside.is_relative_to(outside):
        relation = "is" if inside == outside else "is inside" if outside.is_relative_to(inside) else "holds"
        raise CheckpointError(f"{destination}: the output {relation} the input, {source}; put it beside the input")
    if destination.name in ("latest", _POINTER) or (destination.parent / _POINTER).is_dir():
        raise CheckpointError(f"{destination}: 'latest' and {_POINTER!r} must be left to the files that name a folder")
    if outside.exists() and not outside.is_dir():
        raise CheckpointError(f"{destination}: this is a file; name a new folder")
    if stranger := next(_strangers(outside), None):
        raise CheckpointError(
            f"{destination}: it holds {stranger}, which is no part of a universal checkpoint and would be lost; "
            "name a new folder"
        )


def _strangers(folder: Path) -> Iterator[str]:
    """The files that no conversion has put there, ours or DeepSpeed's, finished or not."""
    files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    parameters = {file.removesuffix("/fp32.pt") for file in files if file.endswith("/fp32.pt")}
    for file in files:
        owner = file.rpartition("/")[0]
        is_state = _STATE.fullmatch(file) and owner in parameters
        if not (is_state or _FRAGMENT.fullmatch(file) or (parameters and _OF_THE_WHOLE.fullmatch(file))):
            yield file


@contextlib.contextmanager
def staged(destination: Path, durable: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` when the block ends well."""
    target = destination.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging, previous, discarded, lock = (
        _hidden(target, role) for role in ("partial", "previous", "discarded", "lock")
    )
    named = Path(os.path.abspath(destination))  # noqa: PTH100  (a link is named by its own name)
    with _locked(lock, destination):
        try:
            _remove(staging, discarded)
            if previous.exists() and not target.exists():  # an earlier conversion was killed between its two renames
                _mirror(previous, staging, target)
            _repoint(target.parent, previous.name, target.name)
            _discard(previous, discarded)
            staging.mkdir()
            yield staging
            with _pointing(named.parent, named.name, durable):
                if not target.exists():
                    staging.rename(target)
                elif not _exchange(staging, target):
                    # Network file systems cannot exchange. Meanwhile the pointer names a second copy of the old output.
                    _mirror(target, discarded, previous)
                    _repoint(target.parent, target.name, previous.name)
                    target.rename(discarded)
                    staging.rename(target)
                    _repoint(target.parent, previous.name, target.name)
                if durable:
                    flush(target.parent)
            _discard(previous, discarded)
        finally:
            _remove(staging, discarded)


def link_or_copy(source: str | Path, name: str | Path) -> None:
    try:
        os.link(source, name)
    except OSError:
        shutil.copyfile(source, name)


def _hidden(path: Path, role: str) -> Path:
    name = os.fsencode(path.name)
    return path.with_name(f".{path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()}.{role}")


def _mirror(folder: Path, draft: Path, name: Path) -> None:
    shutil.copytree(folder, draft, copy_function=link_or_copy)
    draft.rename(name)


def _discard(folder: Path, under: Path) -> None:
    """Under another name, so that a kill leaves no part of the folder under its own."""
    if folder.exists():
        _remove(under)
        folder.rename(under)
        _remove(under)


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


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
        with _pointing(folder, new, durable=False, purpose="meanwhile"):
            pass


@contextlib.contextmanager
def _pointing(folder: Path, name: str, durable: bool, purpose: str = "next") -> Iterator[None]:
    """Moves the pointer when the block ends well. It is written before, so that a full disk stops neither or both."""
    draft = _hidden(folder / name, purpose)
    try:
        draft.write_bytes(os.fsencode(name))
        if durable:
            flush(draft)
        yield
        draft.replace(folder / _POINTER)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        flush(folder)
