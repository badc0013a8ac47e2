"""`roundtrip validate`."""

from __future__ import annotations

from pathlib import Path

import click

from harness.cli import options
from harness.scenario.cases import load_cases


@click.command("validate")
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
def command(paths: tuple[Path, ...]) -> None:
    """Check scenario files without running them.

    This imports no torch, so your own classes and the globs on hf and custom models wait for `roundtrip run`.
    """
    cases = load_cases(paths)
    files = len({case.document.path for case in cases})
    click.echo(f"valid: {len(cases)} case{'s' * (len(cases) > 1)} in {files} file{'s' * (files > 1)}")
