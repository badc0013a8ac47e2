"""`roundtrip inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from harness.commands import options
from harness.report.files import write_json
from harness.report.text import printable

_PARAMETERS_SHOWN = 6


@click.command("inspect")
@click.argument("folder", type=options.PATH)
@click.option("--all", "everything", is_flag=True, help="List every parameter.")
@options.strict
@options.json_file
def command(folder: Path, everything: bool, strict: bool, json_file: Path | None) -> None:
    """Show a checkpoint's layout, groups and states.

    FOLDER is a DeepSpeed, universal, DCP or safetensors checkpoint.
    """
    from harness.formats.summary import summarise

    summary = summarise(folder, strict=strict)
    click.echo(printable("\n".join(_lines(summary, None if everything else _PARAMETERS_SHOWN))))
    if json_file:
        write_json(json_file, {"version": 1, **summary})


def _lines(summary: dict[str, Any], shown: int | None) -> Iterator[str]:
    yield summary["folder"]
    yield f"{summary['kind']} checkpoint, {_origin(summary)}; {decimal(summary['bytes'])}"
    for section in ("counters", "scheduler", "loss_scaler"):
        if summary[section]:
            yield f"{section.replace('_', ' ')}: {_pairs(summary[section])}"
    for index, group in enumerate(summary["groups"]):
        states = dict.fromkeys(state for parameter in group["parameters"] for state in parameter["states"])
        yield f"\ngroup {index}: {len(group['parameters'])} parameters, {group['elements']:,} elements"
        yield f"  options: {_pairs(group['options'])}"
        yield f"  states: {', '.join(states)}"
        yield from _parameters(group["parameters"], shown)
    if summary.get("weights"):
        yield "\nweights:"
        yield from _parameters(summary["weights"], shown)
    if summary["frozen"]:
        yield "\nfrozen:" if summary["zero"] is not None else "\nnot trained (frozen, a buffer or a tied weight):"
        yield from _parameters(summary["frozen"], shown)
    if summary["buffers"]:
        yield "\nbuffers:"
        yield from _parameters([{"name": name, "shape": ""} for name in summary["buffers"]], shown)
    if summary["other_states"]:
        yield "\nstates that are no one parameter's:"
        owners = [{"name": owner["name"], "shape": ", ".join(owner["states"])} for owner in summary["other_states"]]
        yield from _parameters(owners, shown)
    if summary.get("other_items"):
        yield "\nother items:"
        yield from _parameters([{"name": name, "shape": ""} for name in summary["other_items"]], shown)
    if summary["immovable"]:
        yield f"\nit cannot change layout: {summary['immovable']}"
    elif summary["whole_states"]:
        yield f"\nit can go on only at ZeRO-0 without TP, because of {', '.join(summary['whole_states'])}"


def _origin(summary: dict[str, Any]) -> str:
    if "converted_from" in summary:
        return f"converted from {summary['converted_from']}"
    if "keys" in summary:
        return f"in {summary['precision']}" + (f", with the keys {summary['keys']}" if summary["keys"] else "")
    parts = "".join(f" {axis.upper()}{summary[axis]}" for axis in ("ep", "pp") if summary[axis])
    return (
        f"saved at ZeRO-{summary['zero']} DP{summary['dp']} TP{summary['tp']}{parts} in {summary['precision']} by "
        f"DeepSpeed {summary['deepspeed']}"
    )


def _parameters(parameters: list[dict[str, Any]], shown: int | None) -> Iterator[str]:
    yield from (f"  - {parameter['name']} {parameter['shape']}".rstrip() for parameter in parameters[:shown])
    if shown and len(parameters) > shown:
        yield f"  - and {len(parameters) - shown} more; --all lists them"


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
