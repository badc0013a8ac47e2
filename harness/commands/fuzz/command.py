"""The options and the output of `roundtrip fuzz`."""

from __future__ import annotations

import math
import secrets
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from harness.commands import options
from harness.report import text
from harness.report.files import check_writable, write_json
from harness.report.terminal import Terminal
from harness.runner.session import Session, replay_command
from harness.scenario.schema import requested_fixes

if TYPE_CHECKING:
    from harness.commands.fuzz.campaign import CampaignOutcome, Finding

_DEFAULT_EXAMPLES = 100
_SECONDS_BETWEEN_COUNTS = 15


@click.command("fuzz")
@click.option(
    "--examples", type=click.IntRange(min=1), help=f"How many scenarios to run. By default {_DEFAULT_EXAMPLES}."
)
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), help="How long to run, in place of --examples.")
@click.option("--seed", type=click.IntRange(min=0), help="Repeats an earlier run's scenarios. By default a new one.")
@click.option("--fixes", default="all", metavar="all|none|A,B", help="The fixes to apply. By default all.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice(["zero", "experts", "pipelines", "engines"], case_sensitive=False),
    help="Draw only such scenarios; it may be given several times. By default all, and half are zero.",
)
@click.option("--max-ranks", type=click.IntRange(min=1), default=4, help="The most ranks in a phase. By default 4.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, help="How many scenarios to run at once.")
@click.option("--out", type=options.PATH, default="shrunk", metavar="FOLDER", help="Where shrunk scenarios go.")
@options.device
@options.json_file
def command(
    examples: int | None,
    minutes: float | None,
    seed: int | None,
    fixes: str,
    kinds: tuple[str, ...],
    max_ranks: int,
    jobs: int,
    out: Path,
    device: str,
    json_file: Path | None,
) -> int:
    """Run random group layouts, and shrink what fails."""
    from harness.commands.fuzz.campaign import Campaign

    if minutes and not math.isfinite(minutes):
        raise click.BadParameter(f"{minutes} is no length of time", param_hint="'--minutes'")
    if examples and minutes:
        raise click.UsageError("give --examples or --minutes, not both")
    chosen = requested_fixes(fixes)
    check_writable(out / "finding")
    seed = secrets.randbelow(10**9) if seed is None else seed
    with Session(keep_failed=False, find_cures=False, device=device) as session:
        progress = _Progress(Terminal(), session.launcher.device)
        progress.terminal.say(f"fuzzing with --seed {seed}")
        shared_gpus = session.launcher.shared_gpus(max_ranks)
        if shared_gpus:
            progress.terminal.say(f"note: ranks share GPUs in a phase of more than {shared_gpus}", "yellow")
        campaign = Campaign(session, seed, chosen, out, max_ranks, progress.example, progress.finding, kinds)
        outcome = campaign.run(None if minutes else examples or _DEFAULT_EXAMPLES, minutes and minutes * 60, jobs)
    progress.summary(outcome)
    if json_file:
        counts = {"verdicts": dict(outcome.verdicts), "features": dict(outcome.features), "shared_gpus": shared_gpus}
        write_json(json_file, {"version": 1, "environment": session.environment, **asdict(outcome), **counts})
    return outcome.exit_status


class _Progress:
    def __init__(self, terminal: Terminal, device: str) -> None:
        self.terminal, self.device = terminal, device
        self.started = self.last_count = time.monotonic()

    def example(self, outcome: CampaignOutcome) -> None:
        if time.monotonic() - self.last_count > _SECONDS_BETWEEN_COUNTS:
            self.last_count = time.monotonic()
            self.terminal.say(self._counts(outcome), "dim")

    def finding(self, finding: Finding) -> None:
        finding.result.replay = shlex.join([*replay_command(self.device), finding.file])
        doubt = "" if finding.repeatable else " (it did not fail a second time)"
        self.terminal.say(finding.signature + doubt, "bold red")
        lines = text.failure_lines(finding.result)
        self.terminal.lines(lines, indent=2)

    def summary(self, outcome: CampaignOutcome) -> None:
        say = self.terminal.say
        say("\nreached: " + ", ".join(f"{name} ({count})" for name, count in outcome.features.items() if count))
        if missed := [name for name, count in outcome.features.items() if not count]:
            say(f"not reached: {', '.join(missed)}", "yellow")
        for finding in outcome.findings + outcome.errors:
            cure = f"; cured by {', '.join(finding.result.cure)}" if finding.result.cure else ""
            say(f"{finding.occurrences:>4} x {finding.signature}{cure}")
        say(f"the closest pass used {outcome.closest_pass:.0%} of its bound")
        ending = "; interrupted" if outcome.interrupted else ""
        say(
            f"{self._counts(outcome)}; {len(outcome.findings)} distinct failures, {len(outcome.errors)} errors of the "
            f"harness; --seed {outcome.seed}{ending}",
            "bold red" if outcome.exit_status else "bold green",
        )

    def _counts(self, outcome: CampaignOutcome) -> str:
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in outcome.verdicts.items() if count)
        seconds = time.monotonic() - self.started
        return f"{outcome.verdicts.total()} scenarios in {seconds:.0f}s: {verdicts or 'nothing ran'}"
