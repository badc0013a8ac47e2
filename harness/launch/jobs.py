"""A function to run in fresh processes, one for each rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from harness.crashes import without_tensors
from harness.excerpts import last_lines
from harness.results import Crash

_LONGEST_TENSOR = 50_000  # characters, as torch prints one

Returned = TypeVar("Returned")


@dataclass
class Job(Generic[Returned]):
    name: str  # of its files in `folder`
    # Called with the rank and `arguments`. Code that only a worker can import is given as "module:function".
    function: Callable[..., Returned] | str
    arguments: dict[str, Any]
    folder: Path
    timeout: float
    ranks: int = 1
    preload: tuple[str, ...] = ()  # slow imports, for the fork server to do once
    uses_device: bool = True  # if not, it runs on this machine's CPU wherever the ranks train
    occupies_gpus: bool = True  # if not, it only asks what kind they are, and need not wait for them
    borrows: dict[str, str] | None = None  # the environment of a waiting rank, whose GPU it may use without a lease

    @property
    def file(self) -> Path:
        return self.folder / f"{self.name}.job"

    def rank_file(self, rank: int, suffix: str) -> Path:
        return self.folder / f"{self.name}-rank{rank}.{suffix}"


@dataclass
class Outcome(Generic[Returned]):
    value: Returned | None = None  # what rank 0 returned; None if the job crashed or was called off
    crash: Crash | None = None


def tail(path: Path, characters: int = 4000) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - characters - _LONGEST_TENSOR))
            return last_lines(without_tensors(file.read().decode(errors="replace")), characters)
    except OSError:
        return ""
