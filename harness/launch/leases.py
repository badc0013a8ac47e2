"""Shares GPUs among threads, pytest workers and separate suites: first come, first served.

Each request is a numbered file, locked for as long as the request lives. The kernel drops the lock when its holder
dies, however it dies, so a file that can be locked is stale.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from harness.launch.devices import Gpu

_POLL = 0.1

Request = dict[str, list[str]]  # "wants": the GPUs that it waits for some of; "holds": those that it has


@contextlib.contextmanager
def lease(folder: Path, gpus: list[Gpu], count: int, on_wait: Callable[[], None]) -> Iterator[list[Gpu]]:
    """Waits for `count` of `gpus`, all at once. `on_wait` is called again and again meanwhile, and may raise."""
    if count > len(gpus):
        raise ValueError(f"{count} of {len(gpus)} GPUs would never be free")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with _turn(folder):
            number = max(_live_requests(folder), default=0) + 1
            own = held.enter_context((folder / f"{number}.request").open("w"))
            fcntl.flock(own, fcntl.LOCK_EX)
            _write(own, wants=gpus, holds=[])
        while not (granted := _take(folder, number, own, gpus, count)):
            on_wait()
            time.sleep(_POLL)
        yield granted


def _take(folder: Path, number: int, own: IO[str], gpus: list[Gpu], count: int) -> list[Gpu]:
    with _turn(folder):
        requests = _live_requests(folder)
        # What an earlier request waits for is not free, or small requests would starve a large one.
        taken = {gpu for request in requests.values() for gpu in request["holds"]}
        taken |= {gpu for other, request in requests.items() if other < number for gpu in request["wants"]}
        free = [gpu for gpu in gpus if gpu.identity not in taken]
        if len(free) < count:
            return []
        _write(own, wants=[], holds=free[:count])
        return free[:count]


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Requests are read, written and removed only under this lock."""
    with (folder / "turn").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _live_requests(folder: Path) -> dict[int, Request]:
    requests = {}
    for path in folder.glob("*.request"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                requests[int(path.stem)] = json.load(file)
            else:
                path.unlink()
    return requests


def _write(file: IO[str], **lists: list[Gpu]) -> None:
    file.seek(0)
    json.dump({key: [gpu.identity for gpu in gpus] for key, gpus in lists.items()}, file)
    file.truncate()
    file.flush()
