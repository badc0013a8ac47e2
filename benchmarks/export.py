"""Times `--to safetensors` against zero_to_fp32.py, and reading DCP against dcp_to_torch_save. Compares the outputs."""

from __future__ import annotations

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import convert_input
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from convert import Tool, disk_use, in_forks, watch
from deepspeed.utils import zero_to_fp32
from safetensors.torch import load_file
from speed_meter import print_header, print_machine, print_row
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import harness
from harness.formats.conversion import convert

_OURS = [sys.executable, "-m", "harness", "convert", "--no-flush"]
_WEIGHTS = "model.safetensors"


def save_with_fsdp2(rank: int, size: str, folder: Path) -> None:
    dist.init_process_group("gloo", init_method=f"file://{folder}/dcp-store", rank=rank, world_size=convert_input.RANKS)
    model = convert_input.build_model(*convert_input.SIZES[size])
    for module in (*model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (convert_input.RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(())).backward()
    optimizer.step()
    weights, states = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": states, "step": 1}, checkpoint_id=folder / "dcp")
    dist.barrier()


def exporters(work: Path, ours: Path, theirs: Path) -> list[Tool]:
    flags = [str(work), str(theirs), "--tag", "step", "--safe_serialization"]
    stock = partial(
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict, *flags[:2], safe_serialization=True, tag="step"
    )
    return [
        Tool(
            "`--to safetensors`",
            [*_OURS, str(work / "step"), str(ours), "--to", "safetensors"],
            partial(convert, work / "step", ours, to="safetensors", durable=False),
        ),
        Tool("`zero_to_fp32.py`", [sys.executable, str(work / "zero_to_fp32.py"), *flags], stock),
    ]


def check_export(ours: Path, theirs: Path) -> None:
    torch.testing.assert_close(load_file(ours / _WEIGHTS), load_file(theirs / _WEIGHTS), rtol=0, atol=0)


def readers(work: Path, ours: Path, theirs: Path) -> list[Tool]:
    """Each reads every tensor and writes it whole."""
    source, module = work / "dcp", "torch.distributed.checkpoint.format_utils"
    return [
        Tool(
            "`--to universal`",
            [*_OURS, str(source), str(ours / "universal")],
            partial(convert, source, ours / "universal", durable=False),
        ),
        Tool(
            "`dcp_to_torch_save`",
            [sys.executable, "-m", module, "dcp_to_torch", str(source), str(theirs / "all.pt")],
            partial(dcp_to_torch_save, source, theirs / "all.pt"),
        ),
    ]


def check_reading(ours: Path, theirs: Path) -> None:
    saved, converted = torch.load(theirs / "all.pt", mmap=True), harness.open_checkpoint(ours / "universal")
    due = {(name, "fp32"): weight for name, weight in saved["model"].items()}
    due |= {(name, key): value for name, own in saved["optim"]["state"].items() for key, value in own.items()}
    assert set(converted) == set(due)
    assert all(converted[key].equal(value) for key, value in due.items())


def measure(title: str, tools: list[Tool], outputs: list[Path], repeats: int, log: Path) -> None:
    def afresh(output: Path) -> None:
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()

    for tool, output in zip(tools, outputs, strict=True):
        afresh(output)
        watch(tool, output)
    for _ in range(repeats):
        for tool, output in zip(tools, outputs, strict=True):
            afresh(output)
            tool.whole.append(in_forks([partial(subprocess.run, tool.command, check=True)], log))
            afresh(output)
            tool.proper.append(in_forks([tool.conversion], log))
    ours, theirs = tools
    speed = f"{min(theirs.whole) / min(ours.whole):.1f}x, {min(theirs.proper) / min(ours.proper):.1f}x"
    for tool in tools:
        figures = (f"{min(tool.whole):.2f} s", f"{min(tool.proper):.2f} s", f"{tool.memory / 1e6:,.0f} MB")
        print_row([title if tool is ours else "", tool.name, *figures, speed if tool is ours else ""])


@click.command(help=__doc__)
@click.option("--size", type=click.Choice(list(convert_input.SIZES)), default="124M", show_default=True)
@click.option("--stages", default="2,3", show_default=True, help="Of the ZeRO checkpoints.")
@click.option("--repeats", type=click.IntRange(min=1), default=1, show_default=True, help="The best time is shown.")
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="On the disk to measure; needs 5 GB.")
def main(size: str, stages: str, repeats: int, folder: str | None) -> None:
    if not set(stages.split(",")) <= {"1", "2", "3"}:
        raise click.UsageError("the stages are 1, 2 and 3")
    gc.freeze()  # or each fork copies the pages of everything that has been imported
    print_machine()
    print_header("input", "tool", "whole command", "without imports", "private memory", "speed: whole, without imports")
    for stage in (*stages.split(","), None):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            work = Path(scratch).absolute()
            outputs, log = [work / "ours", work / "theirs"], work / "log"
            save = partial(convert_input.save, zero=int(stage)) if stage else save_with_fsdp2
            in_forks([partial(save, rank, size, folder=work) for rank in range(convert_input.RANKS)], log)
            os.sync()
            title = f"{size}, {f'ZeRO-{stage}' if stage else 'FSDP2'}, {disk_use(work) / 1e6:,.0f} MB"
            measure(title, (exporters if stage else readers)(work, *outputs), outputs, repeats, log)
            in_forks([partial(check_export if stage else check_reading, *outputs)], log)


if __name__ == "__main__":
    main()
