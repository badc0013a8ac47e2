"""Times `roundtrip convert` beside DeepSpeed's converter and `cp -r`, and prints a Markdown table. Linux only.

python benchmarks/convert.py [--sizes 12M,124M,64-experts] [--stages 2,3] [--repeats 2] [--folder DIR]
"""

from __future__ import annotations

import os

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")

import contextlib
import gc
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import psutil

with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to standard output, which is for the table
    import convert_input
    import deepspeed
    from deepspeed.checkpoint import ds_to_universal

import harness
from harness.formats.conversion import convert
from harness.formats.universal.destination import flush

_SIZES = (*convert_input.SIZES, convert_input.EXPERTS)
_HEADINGS = (
    *("checkpoint", "tool", "whole command", "conversion", "flush", "private memory", "output", "peak disk"),
    *("speed over stock: whole, conversion", "time over `cp -r`"),
)


@dataclass
class Tool:
    name: str
    command: list[str]
    conversion: Callable[[], object]  # the same work, in a process that has done its imports
    whole: list[float] = field(default_factory=list)
    proper: list[float] = field(default_factory=list)
    flush: float = 0
    memory: int = 0
    output: int = 0
    disk: int = 0


def tools(source: Path, output: Path) -> list[Tool]:
    """Each with its default number of workers, and none waiting for the disk."""
    flags = ["--input_folder", str(source), "--output_folder", str(output), "--inject_missing_state"]
    copy = ["cp", "-r", "--reflink=never", str(source), str(output)]

    def stock() -> None:
        sys.argv[1:] = flags
        ds_to_universal.main(ds_to_universal.parse_arguments())

    ours = partial(convert, source, output, durable=False)
    return [
        Tool("`roundtrip convert`", [sys.executable, "-m", "harness", "convert", "--no-flush", *flags], ours),
        Tool("stock", [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *flags], stock),
        Tool("`cp -r`", copy, partial(subprocess.run, copy, check=True)),
    ]


def in_forks(jobs: list[Callable[[], object]], log: Path) -> float:
    """Runs the jobs side by side, and returns the seconds that the slowest took."""
    children = []
    for job in jobs:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                for stream in (1, 2):
                    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
                started = time.perf_counter()
                job()
                os.write(writing, str(time.perf_counter() - started).encode())
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(writing)
        children.append((child, reading))
    seconds = []
    for child, reading in children:
        os.waitpid(child, 0)
        seconds.append(os.read(reading, 100))
        os.close(reading)
    if not all(seconds):
        raise click.ClickException(log.read_text()[-3000:])
    return max(map(float, seconds))


def disk_use(folder: Path) -> int:
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(parent, name).stat()
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


def private_memory(process: psutil.Process) -> int:
    """Of a process and its workers. Mapped files do not count: the kernel takes those pages back at will."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(OSError):
                found = re.search(r"Pss_Anon:\s*(\d+)", Path(f"/proc/{member.pid}/smaps_rollup").read_text())
                total += 1024 * int(found[1]) if found else 0
    return total


def watch(tool: Tool, outputs: Path) -> None:
    """Memory and disk come from a run of their own, because sampling them slows it."""
    process = psutil.Popen(tool.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        tool.memory, tool.disk = max(tool.memory, private_memory(process)), max(tool.disk, disk_use(outputs))
        time.sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"this failed: {' '.join(tool.command)}")
    tool.output = disk_use(outputs)
    tool.disk = max(tool.disk, tool.output)


def flush_all(folder: Path) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(flush, folder.rglob("*")))
    return time.perf_counter() - started


def measure(size: str, zero: int, repeats: int, work: Path) -> list[list[str]]:
    source, outputs, log = work / "step", work / "outputs", work / "log"
    in_forks([partial(convert_input.save, rank, size, zero, work) for rank in range(convert_input.RANKS)], log)
    flush_all(source)
    ours, stock, copy = compared = tools(source, outputs / "universal")

    def afresh() -> None:
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()

    def check() -> None:
        assert harness.diff(source, outputs / "universal").passed, "the output is not what the input holds"

    for tool in compared:
        afresh()
        watch(tool, outputs)
        in_forks([check], log)
    for repeat in range(repeats):
        for tool in compared:
            afresh()
            tool.whole.append(in_forks([partial(subprocess.run, tool.command, check=True)], log))
            afresh()
            tool.proper.append(in_forks([tool.conversion], log))
            if repeat + 1 == repeats:
                tool.flush = flush_all(outputs)
    copy.whole = copy.proper = copy.whole + copy.proper
    speed = f"{min(stock.whole) / min(ours.whole):.1f}x, {min(stock.proper) / min(ours.proper):.1f}x"
    return [
        [
            f"{size}, ZeRO-{zero}, {disk_use(source) / 1e6:,.0f} MB" if tool is ours else "",
            tool.name,
            *(f"{seconds:.2f} s" for seconds in (min(tool.whole), min(tool.proper), tool.flush)),
            *(f"{count / 1e6:,.0f} MB" for count in (tool.memory, tool.output, tool.disk)),
            speed if tool is ours else "",
            f"{min(tool.proper) / min(copy.proper):.1f}x",
        ]
        for tool in compared
    ]


@click.command(help=__doc__.partition("\n")[0])
@click.option("--sizes", default="12M,124M", show_default=True, help=f"Of {', '.join(_SIZES)}.")
@click.option("--stages", default="2,3", show_default=True)
@click.option("--repeats", type=click.IntRange(min=1), default=2, show_default=True, help="The best time is shown.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="On the disk to measure; needs 6 GB.")
def main(sizes: str, stages: str, repeats: int, folder: str | None) -> None:
    if not set(sizes.split(",")) <= set(_SIZES) or not set(stages.split(",")) <= {"1", "2", "3"}:
        raise click.UsageError(f"the sizes are {', '.join(_SIZES)}, and the stages 1, 2 and 3")
    gc.freeze()  # or each fork copies the pages of everything that has been imported
    click.echo(f"DeepSpeed {deepspeed.__version__}, {len(os.sched_getaffinity(0))} cores, best of {repeats}\n")
    click.echo(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    for size in sizes.split(","):
        for stage in stages.split(","):
            with tempfile.TemporaryDirectory(dir=folder) as work:
                for row in measure(size, int(stage), repeats, Path(work).absolute()):
                    click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
