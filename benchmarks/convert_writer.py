"""Measures the converter's own tensor files beside `torch.save` and `torch.load`, as a Markdown table. Linux only.

python benchmarks/convert_writer.py [--repeats 3] [--folder DIR]
"""

from __future__ import annotations

import gc
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click
import convert as converters  # first, since it sets DeepSpeed's environment
import convert_input
import psutil
import torch

import harness
from harness.formats.conversion import convert
from harness.formats.files import tensor_file
from harness.formats.files.stored import AnyTensor, joined
from harness.formats.reading import default_workers, open_checkpoint

_LARGE_TENSORS, _SMALL_TENSORS = "40M-wide", "10M-deep"
_HEADINGS = ("checkpoint", "task", "by", "wall", "CPU", "added memory", "over ours: wall, CPU, memory")


class Cost(NamedTuple):
    wall: float
    cpu: float
    memory: int  # the peak above what the process began with


def write_with_torch(
    path: str, parts: Sequence[AnyTensor], shape: tuple[int, ...], key: str | None, notes: tensor_file.Notes = ()
) -> None:
    tensor = joined(parts).view(shape)
    torch.save(tensor if key is None else {key: tensor, **dict(notes)}, path)


def read_with_torch(path: Path, shape: tuple[int, ...]) -> torch.Tensor:
    """It does less than ours, since it checks no CRC."""
    content = torch.load(path, weights_only=True)
    return content["param"] if isinstance(content, dict) else content


def read_all(folder: Path) -> None:
    checkpoint = open_checkpoint(folder)
    for key in checkpoint.entries:
        checkpoint.read(key)


def cost_here(task: Callable[[], object], name: str, function: Callable[..., object]) -> Cost:
    """With `function` in the place of `tensor_file`'s of that name."""
    with mock.patch.object(tensor_file, name, function):
        memory, wall, cpu = psutil.Process().memory_info().rss, time.perf_counter(), time.process_time()
        task()
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Cost(time.perf_counter() - wall, time.process_time() - cpu, peak - memory)


def compare(task: Callable[[], object], name: str, ways: dict, repeats: int, clean: Callable[[], object]) -> list[list]:
    """The ways take turns, each in a fresh process. The first is ours."""
    costs: dict[str, list[Cost]] = {way: [] for way in ways}
    for _ in range(repeats):
        for way, function in ways.items():
            clean()
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                costs[way].append(pool.submit(cost_here, task, name, function).result())
    best = {way: Cost(*map(min, zip(*runs, strict=True))) for way, runs in costs.items()}
    rows = []
    for way, cost in best.items():
        ratios = ", ".join(f"{own / ours:.1f}x" for own, ours in zip(cost, best["ours"], strict=True))
        rows.append([way, f"{cost.wall:.2f} s", f"{cost.cpu:.2f} s", f"{cost.memory / 1e6:,.0f} MB", ratios])
    return rows


def measure(size: str, repeats: int, work: Path) -> None:
    source, output, log = work / "step", work / "universal", work / "log"
    converters.in_forks([partial(convert_input.save, rank, size, 2, work) for rank in range(convert_input.RANKS)], log)
    converters.flush_all(source)
    conversion = partial(convert, source, output, durable=False)
    remove_output = partial(shutil.rmtree, output, ignore_errors=True)

    def check() -> None:
        assert harness.diff(source, output).passed, "the output is not what the input holds"

    writers = {"ours": tensor_file.write, "`torch.save`": write_with_torch}
    rows = [["convert", *row] for row in compare(conversion, "write", writers, repeats, remove_output)]
    converters.in_forks([check], log)
    if size == _SMALL_TENSORS:
        remove_output()
        converters.in_forks([conversion], log)
        readers = {"ours": tensor_file.read_small, "`torch.load`": read_with_torch}
        reading = partial(read_all, output)
        rows += [["read all", *row] for row in compare(reading, "read_small", readers, repeats, lambda: None)]
    files = sum(1 for _ in output.rglob("*.pt"))
    for row in rows:
        click.echo(f"| {size}, {converters.disk_use(output) / 1e6:,.0f} MB in {files:,} files | {' | '.join(row)} |")


@click.command(help=__doc__.partition("\n")[0])
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True, help="The best of each is shown.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="On the disk to measure; needs 2 GB.")
def main(repeats: int, folder: str | None) -> None:
    gc.freeze()  # or each fork copies the pages of everything that has been imported
    click.echo(f"torch {torch.__version__}, {default_workers()} threads, best of {repeats}\n")
    click.echo(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    for size in (_LARGE_TENSORS, _SMALL_TENSORS):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            measure(size, repeats, Path(work).absolute())


if __name__ == "__main__":
    main()
