"""The memory of a 135M Llama's training script under `roundtrip verify`, beside the same script alone.

Memory is the peak of the summed proportional set sizes of all processes, `roundtrip`'s own included.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil
from scaling import GB, SAMPLE_SECONDS, memory
from speed_meter import folder_bytes, print_header, print_machine, print_row

SCRIPT = Path(__file__).with_name("verify_script.py")


def measure(command: list[str], folder: Path) -> tuple[int, int, float]:
    started, peak, disk = time.monotonic(), 0, 0
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        peak, disk = max(peak, memory(process)), max(disk, folder_bytes(folder))
        time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise click.ClickException(process.stdout.read())
    return peak, disk, time.monotonic() - started


@click.command(help=__doc__)
@click.option("--steps", "counts", multiple=True, type=int, default=[3], help="Steps to compare. May be repeated.")
def main(counts: tuple[int, ...]) -> None:
    print_machine()
    print_header("run", "steps after the save", "memory, GB", "against alone", "disk, GB", "seconds")
    alone = 0
    for name, steps in [("alone", min(counts)), *(("verify", count) for count in counts)]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(SCRIPT), folder if name == "alone" else "{out}", str(steps)]
            if name == "verify":
                command = [
                    sys.executable,
                    "-m",
                    "harness",
                    "verify",
                    f"--steps={steps}",
                    "--work",
                    folder,
                    "--",
                    *command,
                ]
            peak, disk, seconds = measure(command, Path(folder))
        alone = alone or peak
        print_row([name, steps, f"{peak / GB:.2f}", f"{peak / alone:.2f}", f"{disk / GB:.1f}", f"{seconds:.0f}"])


if __name__ == "__main__":
    main()
