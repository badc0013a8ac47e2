"""Makes a converted checkpoint appear whole or not at all."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from harness.errors import CheckpointError
from harness.formats.universal.layout import GLOBAL_FILE
from harness.formats.universal.ownership import Claim, Inventory, claim_in, overwritten, take_inventory

_POINTER = "latest_universal"
_LONGEST_NAME = 200  # bytes, of a name that a suffix still fits
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2  # of Linux's renameat2
_WORKING_ROLES = ("partial", "previous", "discarded")


class Ownership(NamedTuple):
    """How the files that a converter wrote in one format are told from everything else."""

    index_file: str  # the file that lists the others
    claim_in: Callable[[Path], Claim]
    take_inventory: Callable[[Path, Claim], Inventory]
    overwritten: Callable[[Path, list[str]], list[str]]
    has_pointer: bool  # whether `latest_universal` names the folder


UNIVERSAL = Ownership(GLOBAL_FILE.as_posix(), claim_in, take_inventory, overwritten, has_pointer=True)


def check_destination(source: Path, files: Iterable[Path], destination: Path) -> None:
    """`files` are the input's, which may be links into the output."""
    inside, outside = source.resolve(), _resolved(destination)
    if outside.is_relative_to(inside) or inside.is_relative_to(outside):
        relation = "is" if inside == outside else "is inside" if outside.is_relative_to(inside) else "holds"
        raise CheckpointError(f"{destination}: the output {relation} the input, {source}; put it beside the input")
    used = [outside, *(_hidden(outside, role) for role in _WORKING_ROLES)]
    for path in (inside, *(file.resolve() for file in files if file.is_symlink())):
        if folder := next((folder for folder in used if path.is_relative_to(folder)), None):
            raise CheckpointError(
                f"{destination}: writing it would replace {folder}, which holds the input; name another folder"
            )
    if destination.name in ("latest", _POINTER) or (destination.parent / _POINTER).is_dir():
        raise CheckpointError(f"{destination}: 'latest' and {_POINTER!r} must be left to the files that name a folder")
    if outside.exists() and not outside.is_dir():
        raise CheckpointError(f"{destination}: this is a file; name a new folder")


def _resolved(path: Path) -> Path:
    """What `Path.resolve` does with a loop of links depends on the Python release."""
    resolved = Path(os.path.realpath(path))
    with contextlib.suppress(FileNotFoundError):
        resolved.stat()
    return resolved


@contextlib.contextmanager
def staged(
    destination: Path, durable: bool, planned: Claim | None = None, kind: Ownership = UNIVERSAL
) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` when the block ends well. `planned` will be put in it."""
    target, planned = _resolved(destination), planned or Claim()
    target.parent.mkdir(parents=True, exist_ok=True)
    staging, previous, discarded = working = [_hidden(target, role) for role in _WORKING_ROLES]
    named = Path(os.path.abspath(destination))  # noqa: PTH100  (a link is named by its own name)
    with _locked(_hidden(target, "lock"), destination):
        claim = planned | _check_replaceable(kind, target, planned, destination)
        for folder in working:
            claim |= kind.claim_in(folder)
        for folder in working:
            _check_left_over(kind, folder, claim, destination)
        try:
            _remove(kind, claim, staging, discarded)
            if previous.exists() and not target.exists():  # an earlier conversion was killed between its two renames
                _mirror(kind, previous, staging, target, claim)
            _repoint(target.parent, previous.name, target.name)
            _discard(kind, previous, discarded, claim)
            staging.mkdir()
            yield staging
            claim |= _check_replaceable(kind, target, planned, destination)  # again: converting may have taken an hour
            with _pointing(named.parent, named.name, durable) if kind.has_pointer else contextlib.nullcontext():
                if not target.exists():
                    staging.rename(target)
                elif not _exchange(staging, target):
                    # Network file systems cannot exchange. Meanwhile the pointer names a second copy of the old output.
                    _mirror(kind, target, discarded, previous, claim)
                    _repoint(target.parent, target.name, previous.name)
                    target.rename(discarded)
                    staging.rename(target)
                    _repoint(target.parent, previous.name, target.name)
                if durable:
                    flush(target.parent)
            _discard(kind, previous, discarded, claim)
        finally:
            _remove(kind, claim, staging, discarded)
        for folder in filter(Path.exists, working):
            message = (
                f"{folder}: it is kept, because it holds something that no converter wrote or that cannot be removed"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _check_replaceable(kind: Ownership, target: Path, planned: Claim, destination: Path) -> Claim:
    """A stock conversion that has not finished lists nothing, and is known by the names of the input's parameters."""
    if not target.exists():
        return Claim()
    own = kind.claim_in(target)
    inventory = kind.take_inventory(target, own if own.files else Claim(parameters=planned.parameters))
    if strangers := inventory.strangers or kind.overwritten(target, inventory.files):
        raise CheckpointError(
            f"{destination}: it holds {min(strangers)}, which no converter is known to have written and which would "
            "be lost; move that away, or name a new folder"
        )
    return own


def _check_left_over(kind: Ownership, folder: Path, claim: Claim, destination: Path) -> None:
    if not os.path.lexists(folder):
        return
    if folder.is_symlink() or not folder.is_dir():
        raise _in_the_way(folder, destination)
    if strangers := kind.take_inventory(folder, claim).strangers:
        raise _in_the_way(folder / min(strangers), destination)


def _check_own_file(path: Path, content: bytes, destination: Path) -> None:
    """One of ours holds `content`, or the start of it after a kill."""
    if path.is_symlink() or (path.exists() and not (path.is_file() and _is_start_of(path, content))):
        raise _in_the_way(path, destination)


def _is_start_of(path: Path, content: bytes) -> bool:
    return path.stat().st_size <= len(content) and content.startswith(path.read_bytes())


def _in_the_way(path: Path, destination: Path) -> CheckpointError:
    return CheckpointError(
        f"{destination}: {path} is where the conversion works, and no converter is known to have written it; "
        "move that away, or name a new folder"
    )


def link_or_copy(source: str | Path, name: str | Path) -> None:
    try:
        os.link(source, name)
    except OSError:
        shutil.copyfile(source, name)


def _hidden(path: Path, role: str) -> Path:
    name = os.fsencode(path.name)
    return path.with_name(f".{path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()}.{role}")


def _mirror(kind: Ownership, folder: Path, draft: Path, name: Path, claim: Claim) -> None:
    inventory = kind.take_inventory(folder, claim)
    for inner in ("", *inventory.folders):
        (draft / inner).mkdir()
    for file in _index_first(kind.index_file, inventory.files):
        link_or_copy(folder / file, draft / file)
    draft.rename(name)


def _discard(kind: Ownership, folder: Path, under: Path, claim: Claim) -> None:
    """Under another name, so that a kill leaves no part of the folder under its own."""
    if folder.exists():
        _remove(kind, claim, under)
        if under.exists():  # it holds what is not ours
            _remove(kind, claim, folder)
        else:
            folder.rename(under)
            _remove(kind, claim, under)


def _remove(kind: Ownership, claim: Claim, *folders: Path) -> None:
    """Removes what is claimed, by name. Anything else stays, with the folders around it."""
    for folder in folders:
        with contextlib.suppress(OSError):
            inventory = kind.take_inventory(folder, claim)
            for file in reversed(_index_first(kind.index_file, inventory.files)):
                os.unlink(f"{folder}/{file}")  # noqa: PTH108  (a Path takes longer to build than a file to remove)
            for inner in (*reversed(inventory.folders), ""):
                with contextlib.suppress(OSError):
                    os.rmdir(f"{folder}/{inner}")  # noqa: PTH106


def _index_first(index: str, files: list[str]) -> list[str]:
    """Then the model files. With those, what a kill leaves of a folder still proves whose the rest is."""
    return sorted(files, key=lambda file: (file != index, "/" in file, "rank_00_" not in file, file))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path, destination: Path) -> Iterator[None]:
    _check_own_file(path, b"", destination)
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
    _check_own_file(draft, os.fsencode(name), folder / name)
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
