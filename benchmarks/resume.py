"""Times a resume at another layout: straight from the shards, and by DeepSpeed's converter and loader. Linux only.

python benchmarks/resume.py [--size 124M] [--moves 2:2:3,3:3:3] [--repeats 2] [--folder DIR]
"""

from __future__ import annotations

import gc
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import click
from convert import convert_input, deepspeed, disk_use, flush_all, in_forks, tools  # first: it sets the environment

import harness.fixes

_HEADINGS = (
    *("move", "stock: conversion, with imports", "stock: load", "direct load", "speed over stock, with imports"),
    *("extra disk: stock, direct", "share of the state that a rank reads", "a rank's peak memory: stock, direct"),
)


def own_count(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def load(rank: int, ranks: int, store: Path, size: str, zero: int, folder: Path, is_direct: bool) -> None:
    """One rank's part. It writes what it measured beside `store`."""
    from torch.distributed import barrier

    if is_direct:
        harness.fixes.apply()
    engine = convert_input.build(rank, ranks, store, size, zero, load_universal=not is_direct)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    barrier()
    started, read = time.perf_counter(), own_count("io", "rchar")
    engine.load_checkpoint(str(folder), tag="step" if is_direct else "universal")
    barrier()
    measured = {
        "seconds": time.perf_counter() - started,
        "read": own_count("io", "rchar") - read,
        "memory": 1024 * own_count("status", "VmHWM"),
        "state": convert_input.digest(engine),
    }
    Path(f"{store}.{rank}").write_text(json.dumps(measured))
    barrier()


def measure(size: str, source: int, target: int, ranks: int, repeats: int, work: Path) -> list[str]:
    log, outputs = work / "log", work / "outputs"
    in_forks([partial(convert_input.save, rank, size, source, work) for rank in range(convert_input.RANKS)], log)
    flush_all(work / "step")
    stock = tools(work / "step", outputs / "universal")[1]

    def loaded(folder: Path, is_direct: bool) -> list[dict]:
        store = work / uuid.uuid4().hex
        in_forks([partial(load, rank, ranks, store, size, target, folder, is_direct) for rank in range(ranks)], log)
        return [json.loads(Path(f"{store}.{rank}").read_text()) for rank in range(ranks)]

    conversions, commands, stock_loads, direct_loads, extra_disk = [], [], [], [], 0
    for _ in range(repeats):
        outputs.mkdir()
        commands.append(in_forks([partial(subprocess.run, stock.command, check=True)], log))
        shutil.rmtree(outputs / "universal")
        conversions.append(in_forks([stock.conversion], log))
        flush_all(outputs)
        stock_disk = disk_use(outputs)
        by_stock = loaded(outputs, False)
        shutil.rmtree(outputs)
        before = disk_use(work)
        directly = loaded(work, True)
        extra_disk = max(extra_disk, disk_use(work) - before)
        if [own["state"] for own in by_stock] != [own["state"] for own in directly]:
            raise click.ClickException("the two loads gave different states")
        stock_loads.append(by_stock[0]["seconds"])
        direct_loads.append(directly[0]["seconds"])
    conversion, command, stock_load, direct_load = map(min, (conversions, commands, stock_loads, direct_loads))
    state = sum(file.stat().st_size for file in (work / "step").glob("*_optim_states.pt"))
    return [
        f"{size}, ZeRO-{source} DP{convert_input.RANKS} to ZeRO-{target} DP{ranks}",
        f"{conversion:.2f} s, {command:.2f} s",
        *(f"{seconds:.2f} s" for seconds in (stock_load, direct_load)),
        ", ".join(f"{(seconds + stock_load) / direct_load:.1f}x" for seconds in (conversion, command)),
        f"{stock_disk / 1e6:,.0f} MB, {extra_disk / 1e6:,.0f} MB",
        f"{max(own['read'] for own in directly) / state:.2f}",
        ", ".join(f"{max(own['memory'] for own in side) / 1e6:,.0f} MB" for side in (by_stock, directly)),
    ]


@click.command(help=__doc__.partition("\n")[0])
@click.option("--size", type=click.Choice(list(convert_input.SIZES)), default="124M", show_default=True)
@click.option(
    "--moves",
    default="2:2:3,3:3:3",
    show_default=True,
    help="Each is the stage that saves on two ranks, the stage that loads, and its ranks. Stock cannot cross stage 3.",
)
@click.option("--repeats", type=click.IntRange(min=1), default=2, show_default=True, help="The best time is shown.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="On the disk to measure; needs 6 GB.")
def main(size: str, moves: str, repeats: int, folder: str | None) -> None:
    if not re.fullmatch(r"([123]:[123]:[1-9]\d*,)+", f"{moves},"):
        raise click.UsageError("a move is STAGE:STAGE:RANKS, such as 2:2:3")
    gc.freeze()  # or each fork copies the pages of everything that has been imported
    cores = len(os.sched_getaffinity(0))
    click.echo(f"DeepSpeed {deepspeed.__version__}, {cores} cores, best of {repeats}\n")
    click.echo(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    for move in moves.split(","):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            row = measure(size, *map(int, move.split(":")), repeats, Path(work).absolute())
        click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
