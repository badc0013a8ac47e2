"""A check's advice in words. The verdict comes last, where a terminal leaves the eye."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from harness.checks import KINDS
from harness.commands.check.causes import cause_here
from harness.commands.check.draft import Notes
from harness.commands.check.trial import Advice
from harness.report.text import OUR_CONVERTER, printable
from harness.results import Check, Result
from harness.scenario.schema import Scenario


def route(scenario: Scenario) -> str:
    first, _, *moves = scenario.phases
    return f"trains at {first}, restarts there" + "".join(f", moves to {move}" for move in moves)


def note_lines(notes: Notes) -> list[str]:
    changes = [f"{s.key}: {_shown(s.given)} -> {_shown(s.used)} ({s.reason})" for s in notes.substitutions]
    lines = []
    for title, items in (("Substituted", changes), ("Not checked", notes.unchecked), ("Warnings", notes.warnings)):
        if items:
            lines += [f"{title}:", *(f"  {printable(' '.join(item.split()))}" for item in items), ""]
    return lines


def verdict_lines(advice: Advice) -> list[str]:
    """The first is the headline."""
    lines = _findings(advice)
    if undecided := advice.notes.undecided:
        named = printable(", ".join(undecided))
        left_out = f"{named}, which {'decides' if len(undecided) == 1 else 'decide'} what is saved or loaded"
        if advice.report.passed:
            lines.insert(0, f"No verdict on this config: the check left out {left_out}.")
        else:
            lines.append(f"The check left out {left_out}, so more may be wrong.")
    if advice.not_compared:
        lines += ["Not compared:", *(f"  {printable(' '.join(item.split()))}" for item in advice.not_compared)]
    return lines


def _findings(advice: Advice) -> list[str]:
    stock, fixed, scenario = advice.stock, advice.fixed, advice.plan.case.scenario
    deepspeed = f"Stock DeepSpeed {advice.environment['deepspeed']}"
    if scenario.frontend != "deepspeed":  # the defect may be the front end's
        deepspeed += f" under {scenario.frontend.capitalize()}"
    if stock.verdict == "passed":
        warned = " See the warnings." if advice.notes.warnings else ""
        limit = ', in all but what is under "Not checked"' if advice.notes.unchecked else ""
        run = "the state of the run that was left" if advice.notes.undecided else "this run's state"
        lines = [f"{deepspeed} keeps {run}{limit}.{warned}"]
        if fixed.verdict != "passed":
            lines += ["With the fixes on it does not pass, so leave them off:", *_symptoms(fixed, scenario)]
        return lines
    if stock.verdict != "failed":
        return ["No verdict: the harness could not judge this run.", *_symptoms(stock, scenario)]
    has_trained = stock.steps or not stock.crash
    lines = [f"{deepspeed} {'does not keep this run intact' if has_trained else 'cannot train with this config'}."]
    if not advice.cures:
        before, after = _symptoms(stock, scenario), _symptoms(fixed, scenario)
        outcome = {"passed": "It passes with all the fixes on.", "failed": "No fix cures it."}
        lines += [*before, outcome.get(fixed.verdict, "The fixes could not be judged.")]
        if after and after != before:
            lines += ["With all of them on:", *after]
        return lines
    for fix, result in advice.cures.items():
        lines += [*_symptoms(result, scenario)[:1], f"    cure: {fix}. {cause_here(fix, result, scenario)}".rstrip()]
    lines.append(f"It passes with harness.fixes.apply({json.dumps(list(advice.cures))}) before DeepSpeed starts.")
    if "universal" in advice.cures:
        lines.append(OUR_CONVERTER)
    return lines


def _symptoms(result: Result, scenario: Scenario) -> list[str]:
    """The first failed check, which the later ones follow from, and the crash."""
    found = [_symptom(check, scenario) for check in result.failed_checks[:1]]
    if crash := result.crash:
        message = replace(crash, message=" ".join(crash.message.split())[:300]).cause
        doing = f" ({crash.stage})" if crash.stage else ""
        place = "" if crash.phase is None else f"at {scenario.phases[crash.phase]}, "
        found.append(f"{place}it {'hangs' if crash.kind == 'timeout' else 'stops'}{doing}: {message}")
    if not found and result.reason:
        found.append(result.reason)
    return [f"  - {line}" for line in found]


def _symptom(check: Check, scenario: Scenario) -> str:
    example = "".join(f": {difference}" for difference in check.differences[:1])
    place = (
        f"in converting from {scenario.phases[check.phase]}"
        if check.name == "convert"
        else _place(scenario, check.phase)
    )
    return f"{place}, with no error, {KINDS[check.name].symptom}{example}"


def _place(scenario: Scenario, phase: int) -> str:
    return f"{('at', 'after the restart at', 'after the move to')[phase]} {scenario.phases[phase]}"


def _shown(value: Any) -> str:
    return "not set" if value is None else value if isinstance(value, str) else json.dumps(value)
