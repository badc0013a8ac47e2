"""`roundtrip run`."""

from __future__ import annotations

from pathlib import Path

import click

from harness.cli import options
from harness.report.files import write_json, write_text
from harness.report.terminal import Terminal
from harness.runner.session import Session
from harness.runner.suite import gather_cases, run_cases


@click.command("run")
@click.argument("paths", nargs=-1, type=options.PATH)
@options.fixes
@click.option("--case", "names", multiple=True, metavar="NAME", help="Run only the case of this name. May be repeated.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, help="How many cases to run at once.")
@options.json_file
@click.option("--html", "html_file", help="Also write the result as a web page.", **options.OUTPUT_FILE)
@click.option(
    "--work", type=options.PATH, metavar="FOLDER", help="Where checkpoints go. By default the temporary folder."
)
def command(
    paths: tuple[Path, ...],
    fixes: str | None,
    names: tuple[str, ...],
    jobs: int,
    json_file: Path | None,
    html_file: Path | None,
    work: Path | None,
) -> int:
    """Run scenario files and folders, or the smoke set."""
    cases = gather_cases(paths, fixes, names)
    with Session(work=work) as session, Terminal() as terminal:
        report = run_cases(cases, session, jobs, terminal)
    terminal.summary(report)
    if json_file:
        write_json(json_file, report.to_json())
    if html_file:
        from harness.report.html import render

        write_text(html_file, render(report))
    return report.exit_status
