"""What the benchmarks of whole runs share: a launcher that meters its jobs, and a Markdown table."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness import stages
from harness.launch.jobs import Job, Outcome
from harness.launch.launcher import Launcher


class MeteredLauncher(Launcher):
    def __init__(self) -> None:
        super().__init__("cpu")
        self.seconds: Counter[str] = Counter()  # on the clock, by job name
        self.cpu_seconds: Counter[tuple[str, str]] = Counter()  # of all ranks, by job name and by whose code ran

    def run(self, job: Job, *others: Any) -> Outcome:
        arguments = {"function": job.function, "arguments": job.arguments, "stem": job.file}
        started = time.monotonic()
        wrapped = replace(job, function="speed_meter:metered", arguments=arguments, preload=(*job.preload, __name__))
        outcome = super().run(wrapped, *others)
        self.seconds[job.name] += time.monotonic() - started
        for file in job.folder.glob(f"{job.name}.cpu*"):
            self.cpu_seconds.update({(job.name, blame): used for blame, used in json.loads(file.read_text()).items()})
        return outcome


def metered(rank: int, function: Callable[..., Any], arguments: dict[str, Any], stem: Path) -> Any:
    used: dict[str, float] = {}
    current, since = "harness", time.process_time()

    def switch(_: str, blame: str) -> None:
        nonlocal current, since
        now = time.process_time()
        used[current] = used.get(current, 0.0) + now - since
        current, since = blame, now

    stages.listeners.append(switch)
    value = function(rank, **arguments)
    switch("", "harness")
    stem.with_suffix(f".cpu{rank}").write_text(json.dumps(used))
    return value


def folder_bytes(folder: Path) -> int:
    """The run goes on meanwhile: a file may vanish, or move and be met a second time."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found = Path(parent, name).lstat()
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


def print_machine() -> None:
    stack = f"Python {platform.python_version()}, torch {version('torch')}, DeepSpeed {version('deepspeed')}"
    print(f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f} at the start; {stack}\n")


def print_header(*titles: str) -> None:
    print_row(titles)
    print_row(["---", *["---:"] * (len(titles) - 1)])


def print_row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
