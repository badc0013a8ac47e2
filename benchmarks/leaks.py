"""What the parent and the fork server hold as one run goes through many minimal round trips.

Exits with 1 if descriptors, threads, processes or files pile up. The parent keeps each result for the report, so its
memory grows by that much.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import click
import psutil
from speed_meter import folder_bytes, print_header, print_machine, print_row

from harness.results import Result
from harness.runner.session import Session
from harness.runner.suite import Listener, gather_cases, run_cases
from harness.scenario.cases import Case

SCENARIO = {
    "model": {"type": "mlp", "sizes": [4, 3]},
    "optimizer": {"type": "adamw", "lr": 1e-3},
    "phases": [{"zero": 2, "dp": 2, "steps": 1}] * 2,
}
SAMPLES = 5
SETTLE_SECONDS = 10


class Sampler(Listener):
    def __init__(self, session: Session, temporary: Path, count: int) -> None:
        self.session, self.temporary, self.done = session, temporary, 0
        self.moments = {1, *(round(count * part / SAMPLES) for part in range(1, SAMPLES + 1))}
        self.held: list[tuple[int, ...]] = []
        self.started = time.monotonic()

    def finished(self, case: Case, result: Result) -> None:
        self.done += 1
        if self.done not in self.moments:
            return
        parent, server = psutil.Process(), psutil.Process(self.session.launcher.connect().process.pid)
        deadline = time.monotonic() + SETTLE_SECONDS
        while server.children() and time.monotonic() < deadline:  # the last worker has only just been killed
            time.sleep(0.01)
        processes, files = len(parent.children(recursive=True)), len(list(self.temporary.rglob("*")))
        self.held.append((parent.num_fds(), server.num_fds(), threading.active_count(), processes, files))
        megabytes = [f"{process.memory_info().rss / 1e6:.1f}" for process in (parent, server)]
        seconds = f"{time.monotonic() - self.started:.0f}"
        print_row([self.done, seconds, *megabytes, *self.held[-1], folder_bytes(self.temporary)])


@click.command(help=__doc__)
@click.option("--scenarios", "count", type=click.IntRange(min=2), default=500, show_default=True)
def main(count: int) -> None:
    print_machine()
    print_header(
        *("scenarios", "seconds", "parent, MB", "server, MB", "parent's descriptors", "server's descriptors"),
        *("parent's threads", "processes", "files and folders", "bytes on disk"),
    )
    cases = gather_cases([SCENARIO | {"seed": seed} for seed in range(count)])
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["TMPDIR"] = temporary  # so that what torch and DeepSpeed leave there is counted too
        with Session(work=Path(temporary)) as session:
            sampler = Sampler(session, Path(temporary), count)
            report = run_cases(cases, session, listener=sampler)
    if not report.passed:
        sys.exit("some scenario did not pass")
    if any(last > first for first, last in zip(sampler.held[0], sampler.held[-1], strict=True)):
        sys.exit("something piles up")


if __name__ == "__main__":
    main()
