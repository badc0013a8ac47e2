"""`roundtrip run`."""

from __future__ import annotations

from pathlib import Path

import click

from harness.commands import options
from harness.launch.launcher import Launcher
from harness.report.files import write_report
from harness.report.terminal import Terminal
from harness.runner.session import Session
from harness.runner.sharding import SuitePart
from harness.runner.suite import gather_cases, run_cases
from harness.runner.torchrun import is_under_torchrun, take_part


@click.command("run")
@click.argument("paths", nargs=-1, type=options.PATH)
@options.fixes
@options.names
@click.option("--shard", type=SuitePart.parse, metavar="I/N", help="Run only part I of the cases, split into N parts.")
@options.jobs
@options.device
@click.option("--strict", is_flag=True, help="Fail a case that has too few GPUs or slots. Ranks then share no GPU.")
@options.json_file
@click.option("--html", "html_file", help="Also write the result as a web page.", **options.OUTPUT_FILE)
@click.option("--summary", "summary_file", help="Also append the result as Markdown.", **options.OUTPUT_FILE)
@click.option(
    "--work", type=options.PATH, metavar="FOLDER", help="Where checkpoints go. By default the temporary folder."
)
def command(
    paths: tuple[Path, ...],
    fixes: str | None,
    names: tuple[str, ...],
    shard: SuitePart | None,
    jobs: int,
    device: str,
    strict: bool,
    json_file: Path | None,
    html_file: Path | None,
    summary_file: Path | None,
    work: Path | None,
) -> int:
    """Run scenario files and folders, or the smoke set.

    Under torchrun, the ranks of each phase are spread over its nodes.
    """

    def run_suite(launcher: Launcher | None = None) -> int:
        cases = gather_cases(paths, fixes, names)
        if shard:
            cases = shard.pick(cases, lambda case: f"{case.name} {case.document.path}")
        with Session(work=work, device=device, strict=strict, launcher=launcher) as session, Terminal() as terminal:
            report = run_cases(cases, session, jobs, terminal)
        try:
            terminal.summary(report)
        finally:  # a closed pipe must not cost the files
            write_report(report, json_file, html_file, summary_file)
        return report.exit_status

    return take_part(device, work, run_suite) if is_under_torchrun() else run_suite()
