"""`roundtrip verify`."""

from __future__ import annotations

from pathlib import Path

import click

from harness.commands import options
from harness.commands.verify.request import GIVE_UP, STEPS, TIMEOUT, Request, words_of
from harness.commands.verify.verification import verify
from harness.report.files import write_report
from harness.report.terminal import Terminal
from harness.scenario.schema import requested_fixes

_STEP = click.IntRange(min=1)


@click.command("verify", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--resume", metavar="COMMAND", help="The command that resumes, in quotes. By default the same one.")
@click.option("--at", type=_STEP, default=1, metavar="STEP", help="Take the first save after this step or a later one.")
@click.option("--steps", type=_STEP, default=STEPS, metavar="N", help=f"How many steps to compare. By default {STEPS}.")
@click.option(
    "--fixes",
    is_flag=False,
    flag_value="all",
    default="none",
    metavar="[all|A,B]",
    help="Apply the fixes inside the script's processes.",
)
@click.option(
    "--give-up",
    type=_STEP,
    default=GIVE_UP,
    metavar="N",
    help=f"How many steps to wait for a save. By default {GIVE_UP}.",
)
@click.option(
    "--timeout",
    type=float,
    default=TIMEOUT,
    metavar="SECONDS",
    help=f"How long a run may go without a step. By default {TIMEOUT:g}.",
)
@options.json_file
@click.option("--html", "html_file", help="Also write the result as a web page.", **options.OUTPUT_FILE)
@click.option("--summary", "summary_file", help="Also append the result as Markdown.", **options.OUTPUT_FILE)
@click.option("--work", type=options.PATH, metavar="FOLDER", help="Where {out} goes. By default the temporary folder.")
def command(
    words: tuple[str, ...],
    resume: str | None,
    at: int,
    steps: int,
    fixes: str,
    give_up: int,
    timeout: float,
    json_file: Path | None,
    html_file: Path | None,
    summary_file: Path | None,
    work: Path | None,
) -> int:
    """Say whether a training script resumes correctly.

    COMMAND runs, unmodified, through its first save and a few more steps. It is then resumed from that save, and the
    two runs are compared. {out} becomes a scratch folder, and is required. In the resume command, {checkpoint} is what
    was saved and {step} the step. Whatever the script writes outside {out} is really written, two or three times.

    \b
    roundtrip verify -- torchrun --nproc-per-node 2 train.py --output_dir {out}
    """
    resume_words = None if resume is None else words_of(resume)
    request = Request(list(words), resume_words, at, steps, requested_fixes(fixes), give_up, timeout, work)
    with Terminal() as terminal:
        terminal.total = 1
        report = verify(request, lambda stage: terminal.advance(request.name, stage))
        terminal.show(report.results[0])
    try:
        terminal.summary(report)
    finally:  # a closed pipe must not cost the files
        write_report(report, json_file, html_file, summary_file)
    return report.exit_status
