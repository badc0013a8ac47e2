"""`roundtrip fixes`."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import asdict
from pathlib import Path

import click

from harness.commands import options
from harness.errors import HarnessError
from harness.report.files import write_json
from harness.report.terminal import Terminal


@click.command("fixes")
@options.json_file
def command(json_file: Path | None) -> None:
    """List the fixes, and the state of each here."""
    from harness.fixes import registry

    try:
        with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs as it is imported
            statuses = registry.apply(warn=False)
    except ImportError as error:
        raise HarnessError(f"torch and DeepSpeed cannot be imported: {error}") from None
    terminal, listed = Terminal(), []
    for status in statuses:
        fix = registry.record(status.name)
        state = "applies" if status.state == "applied" else status.state
        terminal.say(f"{fix.name}: {state}{'; ' + status.detail if status.detail else ''}", "bold")
        facts = [fix.wrong, f"Tested with {fix.package_name} {fix.tested}.", f"Can go when {fix.remove_when}", fix.link]
        terminal.lines([fact for fact in facts if fact] + [""], indent=2)
        listed.append(asdict(status) | {"wrong": fix.wrong, "tested": fix.tested, "link": fix.link})
    if json_file:
        write_json(json_file, {"version": 1, "fixes": listed})
