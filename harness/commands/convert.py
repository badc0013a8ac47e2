"""`roundtrip convert`."""

from __future__ import annotations

import contextlib
import gc
import time
import warnings
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from harness.commands import options
from harness.formats.targets import DTYPES, FORMATS, target_of
from harness.report.text import printable


@click.command("convert")
@click.argument("paths", nargs=-1, type=options.PATH, metavar="SRC DST")
@click.option("--to", type=click.Choice(FORMATS), default="universal", help="The format of DST. By default universal.")
@click.option(
    "--keys",
    metavar="KEYS",
    help="For dcp: plain, app, accelerate (or trainer), accelerate-full (or trainer-full) or torchtitan, and after "
    "commas any of model=KEY, optimizer=KEY, scheduler=KEY, step=KEY and flattened. After trainer, same-groups "
    "is for a script that builds its own optimizer. By default as SRC suggests.",
)
@click.option("--dtype", metavar="|".join(DTYPES), help="For safetensors: the weights' type. By default as saved.")
@click.option("--with-optimizer", is_flag=True, help="For safetensors: also write optimizer.safetensors.")
@click.option("--max-shard-size", metavar="SIZE", help="For safetensors: the size of each file. By default 5GB.")
@click.option(
    "--for-deepspeed",
    metavar="RELEASE",
    help="For universal: the DeepSpeed that will load it without the fixes. By default the installed one.",
)
@click.option("--input_folder", type=options.PATH, help="SRC, as DeepSpeed's converter spells it.")
@click.option("--output_folder", type=options.PATH, help="DST, as DeepSpeed's converter spells it.")
@click.option("-j", "--workers", "--num_merge_workers", type=click.IntRange(min=1), help="Threads. By default up to 8.")
@click.option("--no-flush", is_flag=True, help="Do not wait for the disk. A power cut may then damage the output.")
@options.strict
# DeepSpeed's converter has these too. Nothing here extracts, uses DeepNVMe, keeps fragments or injects state.
@click.option("--num_extract_workers", type=int, hidden=True, expose_value=False)
@click.option("--aio_block_size", "--aio_queue_depth", type=int, hidden=True, expose_value=False)
@click.option("--aio_intra_op_parallelism", type=int, hidden=True, expose_value=False)
@click.option("--keep_temp_folder", "--inject_missing_state", is_flag=True, hidden=True, expose_value=False)
def command(
    paths: tuple[Path, ...],
    input_folder: Path | None,
    output_folder: Path | None,
    workers: int | None,
    no_flush: bool,
    strict: bool,
    **target: Any,
) -> None:
    """Convert a checkpoint to a universal one, to DCP or to safetensors.

    SRC is a checkpoint's folder, or the folder that holds `latest`. DST appears whole or not at all, and
    `latest_universal` beside a universal one then names it. Every flag of DeepSpeed's ds_to_universal is accepted.
    """
    given = [folder for folder in (input_folder, *paths, output_folder) if folder is not None]
    if len(given) != 2:
        raise click.UsageError("name two folders: the checkpoint, and where its conversion goes")
    target_of(**target)
    gc.disable()  # or the collector walks through torch again and again while it is imported, and once more at the exit
    from harness.formats.conversion import convert

    gc.freeze()
    gc.enable()
    started, console = time.monotonic(), Console(stderr=True)
    columns = (TextColumn("{task.description:<9}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, transient=True)
    with bars if console.is_terminal else contextlib.nullcontext():
        bar = bars.add_task("opening", total=None)
        logged = set()

        def show(stage: str, done: int, total: int) -> None:
            bars.update(bar, description=stage, completed=done, total=total)
            quarter = (stage, 4 * done // max(total, 1))
            if not console.is_terminal and quarter not in logged and time.monotonic() - started > 2:
                logged.add(quarter)
                click.echo(f"{stage} {done / max(total, 1):.0%}", err=True)

        with warnings.catch_warnings(record=True) as caught:
            output = convert(*given, workers=workers, strict=strict, durable=not no_flush, progress=show, **target)
    for warning in caught:
        click.echo(printable(f"warning: {warning.message}"), err=True)
    click.echo(printable(f"wrote {output} in {time.monotonic() - started:.1f}s"))
