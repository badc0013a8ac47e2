"""`roundtrip diff`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from harness.commands import options
from harness.report.files import write_json
from harness.report.text import printable

_SHOWN = 30
_LONGEST_LIST = 200


@click.command("diff")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--within", type=float, metavar="REL", help="Allow each tensor this relative error, such as 1e-5.")
@options.strict
@options.json_file
def command(a: Path, b: Path, within: float | None, strict: bool, json_file: Path | None) -> int:
    """Compare two checkpoints, bit for bit or within a relative error.

    Each may be DeepSpeed's own, universal, DCP or safetensors, of any layout. A is taken as what is expected, so
    "missing" means missing from B. Trainer's and Accelerate's files beside them are compared too. What is not compared
    is listed under the verdict.

    A tensor's relative error is the norm of B - A over the norm of A. Counters, settings, missing states and NaNs are
    never within it.
    """
    from harness.formats.comparison import diff

    comparison = diff(a, b, strict=strict, within=within)
    differences, largest = comparison.differences, comparison.largest
    for difference in differences[:_SHOWN]:
        error = None if within is None else getattr(difference, "relative_error", None)
        click.echo(printable(str(difference) if error is None else f"{difference}; relative error {error:.3g}"))
    if len(differences) > _SHOWN:
        click.echo(f"... and {len(differences) - _SHOWN} more; --json lists them all")
    if not comparison.passed:
        verdict = f"{len(differences)} state{'s differ' if len(differences) > 1 else ' differs'}"
    else:
        verdict = f"within {within:g}" if largest else "equal"
    click.echo(f"{verdict}; {comparison.elements:,} elements compared")
    if within is not None:
        worst = f"{largest.relative_error:.3g}, in {largest.param} {largest.state}" if largest else "0"
        click.echo(printable(f"largest relative error: {worst}"))
    for line in comparison.not_compared:
        click.echo(printable(f"not compared: {_shortened(line)}"))
    if json_file:
        found: dict[str, Any] = {"differences": list(map(asdict, differences)), "not_compared": comparison.not_compared}
        if within is not None:
            fields = (
                {name: getattr(largest, name) for name in ("param", "state", "relative_error")} if largest else None
            )
            found |= {"within": within, "largest": fields}
        write_json(json_file, {"version": 1, "passed": comparison.passed, "elements": comparison.elements, **found})
    return 0 if comparison.passed else 1


def _shortened(line: str) -> str:
    what, _, why = line.rpartition(": ")
    return line if len(what) <= _LONGEST_LIST else f"{what[:_LONGEST_LIST]}... (--json lists them all): {why}"
