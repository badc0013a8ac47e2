"""Time, peak memory and peak disk of one ZeRO-2 round trip with all four checks, by model size and by ranks."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import click
import psutil
from speed_meter import MeteredLauncher, folder_bytes, print_header, print_machine, print_row

from harness.runner.session import Session
from harness.runner.suite import gather_cases

LAYERS = 8
GB = 1e9
SAMPLE_SECONDS = 0.25


def memory(server: psutil.Process) -> int:
    """Of the server and its workers together, a page that they share counted once."""
    total = 0
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def measure(session: Session, launcher: MeteredLauncher, millions: float, ranks: int, limit: float) -> list[object]:
    width = round(math.sqrt(millions * 1e6 / LAYERS))
    scenario = {
        "model": {"type": "mlp", "sizes": [width] * (LAYERS + 1)},
        "optimizer": {"type": "adamw", "lr": 1e-3},
        "clip": 0.05,
        "batch": 16 if 16 % ranks == 0 else ranks,
        "timeout": 1800,
        "phases": [{"zero": 2, "dp": ranks, "steps": 1}] * 2,
    }
    (case,) = gather_cases([scenario])
    session.prepare([case])
    server = psutil.Process(launcher.connect().process.pid)
    while server.children():
        time.sleep(0.01)
    launcher.seconds.clear()
    idle = peak = memory(server)
    disk = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, case)
        try:
            while wait([running], SAMPLE_SECONDS).not_done:
                peak, disk = max(peak, memory(server)), max(disk, folder_bytes(session.work))
                if peak > limit * GB:
                    raise click.ClickException(f"{millions:g}M parameters on {ranks} ranks need over {limit:g} GB")
        except BaseException:
            session.close()
            raise
    result = running.result()
    if result.verdict != "passed":
        raise click.ClickException(f"it did not pass: {result.crash or result.failed_checks[0].differences[0]}")
    seconds = [result.seconds, *(launcher.seconds[job] for job in ("train", "convert", "check"))]
    return [
        *(f"{millions:g}M", ranks, *(f"{part:.1f}" for part in seconds), f"{result.seconds / millions:.2f}"),
        *(f"{(peak - idle) / GB:.2f}", f"{(peak - idle) / millions / 1e6:.0f}", f"{disk / GB:.2f}"),
    ]


@click.command(help=__doc__)
@click.option("--millions", type=float, multiple=True, default=(1, 10, 100), show_default=True, help="On two ranks.")
@click.option("--ranks", type=int, multiple=True, default=(4, 16), show_default=True, help="At the first size.")
@click.option("--memory-limit", type=float, default=18, show_default=True, help="Stop above so many GB.")
def main(millions: tuple[float, ...], ranks: tuple[int, ...], memory_limit: float) -> None:
    print_machine()
    print(f"One step in each phase. Memory is sampled every {SAMPLE_SECONDS} s, above the idle fork server's.\n")
    print_header(
        *("parameters", "ranks", "seconds", "training", "converting", "checking", "seconds per million"),
        *("peak memory, GB", "bytes per parameter", "peak disk, GB"),
    )
    first, *larger = millions
    rows = [(first, count) for count in (2, *ranks)] + [(size, 2) for size in larger]
    launcher = MeteredLauncher()
    with (
        tempfile.TemporaryDirectory() as work,
        Session(work=Path(work), find_cures=False, launcher=launcher) as session,
    ):
        for size, count in rows:
            print_row(measure(session, launcher, size, count, memory_limit))


if __name__ == "__main__":
    main()
