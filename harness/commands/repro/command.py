"""The options and the output of `roundtrip repro`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from harness.commands import options
from harness.commands.repro import report
from harness.commands.repro.search import reproduce, write_files
from harness.errors import HarnessError, InputError
from harness.report.text import one_line, printable
from harness.runner.session import Session
from harness.runner.suite import gather_cases
from harness.scenario.cases import Case

_CASES_NAMED = 10


@click.command("repro")
@click.argument("scenario", type=options.PATH)
@click.option("--out", required=True, type=options.PATH, metavar="FOLDER", help="A new or empty folder to write into.")
@click.option("--case", "name", metavar="NAME", help="Which case of the scenario's matrix.")
def command(scenario: Path, out: Path, name: str | None) -> None:
    """Write a script that shows a scenario's failure, for an upstream issue.

    The scenario runs on stock code, on the CPU. The script needs only the engine, and starts its own ranks. It exits
    with 1 while the defect is there, with 0 once it is mended, and with 2 if anything else goes wrong. It is written
    only once it has been seen to exit with 1, and with 0 under the fix that cures the scenario, if there is one.
    """
    case = _one_case(scenario, name)
    _require_room(out)
    with Session(keep_failed=False) as session:
        found = reproduce(case, session, lambda stage: click.echo(one_line(stage), err=True))
    files = found.files | {report.REPORT: report.render(found, session.environment)}
    try:
        write_files(files, out)
    except OSError as error:
        raise HarnessError(f"{out}: the script cannot be written: {error}") from None
    click.echo("\n".join(["", *report.lines(found, session.environment), ""]))
    click.echo(printable("\n".join([*(f"wrote {out / file}" for file in files), report.proof(found)])))


def _one_case(path: Path, name: str | None) -> Case:
    """Cases that differ only in their fixes are one here."""
    cases = gather_cases([path], "none", [name] if name else [])
    distinct = {repr((case.folder, case.scenario)): case for case in reversed(cases)}
    if len(distinct) > 1:
        names = [one_line(case.name) for case in cases if case in distinct.values()]
        listed = "".join(f"\n  {own}" for own in names[:_CASES_NAMED])
        more = f"\n  and {len(names) - _CASES_NAMED} more" if len(names) > _CASES_NAMED else ""
        raise InputError(f"{path}: there are {len(names)} cases here; choose one with --case:{listed}{more}")
    return cases[0]


def _require_room(folder: Path) -> None:
    """Before anything runs."""
    try:
        nearest = next(own for own in (folder, *folder.absolute().parents) if os.path.lexists(own))
        if not nearest.is_dir():
            raise InputError(f"{nearest}: this is not a folder")
        if nearest == folder and any(folder.iterdir()):
            raise InputError(f"{folder}: this folder is not empty, and repro overwrites nothing")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest}: this folder cannot be written to")
