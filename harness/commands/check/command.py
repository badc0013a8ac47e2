"""The options and the output of `roundtrip check`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from harness.commands import options
from harness.commands.check import wording
from harness.commands.check.layouts import parse_layout
from harness.commands.check.models import parse_model
from harness.commands.check.optimizers import parse_optimizer
from harness.commands.check.plan import Choices, plan_check
from harness.commands.check.trial import Advice, try_plan
from harness.errors import InputError
from harness.report.files import write_json, write_text
from harness.report.terminal import Terminal
from harness.runner.session import Session
from harness.scenario.cases import to_yaml


def _parsed_by(parse: Callable[[str], Any]) -> Callable[..., Any]:
    def callback(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


@click.command("check")
@click.argument("config", type=options.PATH)
@click.option(
    "--to",
    "target",
    metavar="LAYOUT|none",
    callback=_parsed_by(lambda text: {} if text.lower() == "none" else parse_layout(text)),
    help="Where the run moves, as in zero=3,dp=3,tp=1,ep=1. By default, to more DP ranks.",
)
@click.option(
    "--from",
    "start",
    metavar="LAYOUT",
    callback=_parsed_by(parse_layout),
    help="Where it starts. By default, the config's stage on two DP ranks.",
)
@click.option(
    "--model",
    metavar="NAME|{...}",
    callback=_parsed_by(parse_model),
    help="transformer, mlp, llama, gpt2, moe, mixtral, qwen3_moe, or a scenario's model mapping. By default "
    "transformer, or for a config with expert_parallel its preset.",
)
@click.option(
    "--optimizer",
    metavar="A[+B]",
    callback=_parsed_by(parse_optimizer),
    help="In place of the config's. In muon+adamw, the first takes the matrices.",
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "bf16", "fp16"], case_sensitive=False),
    help='In place of the config\'s. "auto" is otherwise bf16.',
)
@click.option(
    "--frontend",
    type=click.Choice(["deepspeed", "accelerate", "trainer"], case_sensitive=False),
    help="What drives the engine.",
)
@click.option("--constant-rate", is_flag=True, help="If the config has no scheduler, run none in place of Trainer's.")
@click.option("--scenario", "scenario_file", help="Also write the scenario, to edit and keep.", **options.OUTPUT_FILE)
@click.option("--dry-run", is_flag=True, help="Print the scenario and its substitutions, and run nothing.")
@options.device
@options.json_file
def command(
    config: Path, scenario_file: Path | None, dry_run: bool, device: str, json_file: Path | None, **chosen: Any
) -> int:
    """Say whether a run with this DeepSpeed or Accelerate config survives a resume.

    A small model trains with the config, restarts, and moves to another layout: first on stock DeepSpeed, then with
    the fixes. The exit status is 1 if stock DeepSpeed loses something, and 3 if the check had to leave out a setting
    that decides what is saved or loaded.
    """
    plan = plan_check(config, Choices(**chosen))
    for output in filter(None, (scenario_file, json_file)):
        if output.exists() and any(map(output.samefile, (config, plan.case.document.path))):
            raise InputError(f"{output}: this would overwrite the config; name another file")
    if dry_run and json_file:
        raise click.UsageError("--dry-run has no result for --json")
    comments = "".join(f"# {line}".rstrip() + "\n" for line in wording.note_lines(plan.notes))
    if scenario_file:
        write_text(scenario_file, comments + to_yaml(plan.case.scenario))
    if dry_run:
        click.echo(comments + to_yaml(plan.case.scenario), nl=False)
        return 0
    with Session(device=device, keep_failed=False, find_cures=False) as session, Terminal() as terminal:
        terminal.say(f"{config}: {wording.route(plan.case.scenario)}\n", "bold")
        terminal.began([plan.case])
        advice = try_plan(plan, session, terminal, partial(_say_first_verdict, terminal))
    headline, *details = wording.verdict_lines(advice)
    terminal.lines(wording.note_lines(advice.notes))
    terminal.say(headline, _style(advice))
    terminal.lines(details)
    if json_file:
        write_json(json_file, advice.to_json())
    return advice.exit_status


def _say_first_verdict(terminal: Terminal, advice: Advice) -> None:
    terminal.say("A first verdict, with torch's Adam in place of DeepSpeed's:", "bold")
    terminal.lines(wording.verdict_lines(advice), indent=2)
    terminal.say("The verdict with DeepSpeed's Adam follows, once that has compiled. It alone sets the exit status.\n")


def _style(advice: Advice) -> str:
    if advice.stock.verdict != "passed":
        return "bold red"
    return "bold yellow" if advice.notes.undecided else "bold green"
