"""A report as a GitHub job summary.

Users' text stands only in code spans and code blocks: there GitHub makes no markup, link, mention or emoji of it.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable

from harness.report import causes, overview, text
from harness.results import Report, Result

# In bytes. Together they stay under 65,536, a comment's limit; a job summary's is 1 MiB.
_LIST_BUDGET = 6_000
_CAUSES_BUDGET = 12_000
_FAILURES_BUDGET = 24_000
_CASES_OF_A_CAUSE = 5
_LONGEST_SPAN = 200
_LONGEST_LINE = 400
_MOST_LINES = 30


def render(report: Report) -> str:
    failures, stack = overview.failures(report), overview.stack(report)
    skipped = [result for result in report.results if result.verdict == "skipped"]
    expected = [result for result in report.results if result.verdict == "xfailed"]
    notes = [f"- {_code(result.name)}: {_code(note)}" for result in report.results for note in text.notes(result)]
    on_stack = f" on {_code(stack)}" if stack else ""
    started = f", from {overview.start(report)}" if report.started else ""
    found = causes.causes_of(failures)
    fixes = [f"- {_code(fix)}: {text.counted(count, 'failure')}" for fix, count in causes.needed_fixes(failures)]
    if fixes and (rest := causes.without_cure(failures)):
        fixes.append(f"- no fix was found: {text.counted(rest, 'failure')}")
    blocks = [
        f"## {'✅' if report.passed else '❌'} {overview.outcome(report)}",
        f"{text.tally(report)}; {overview.elements(report):,} elements compared{on_stack}{started}",
        _section(causes.heading(failures, found), map(_cause, found), _CAUSES_BUDGET),
        _section("The fixes that they need", fixes, _LIST_BUDGET // 2),
        _section("The first failure of each cause", _first_failures(found), _FAILURES_BUDGET),
        _section("Notes", notes),
        _section("Skipped", map(_item, skipped)),
        _section("Known defects", map(_item, expected)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(title: str, items: Iterable[str], budget: int = _LIST_BUDGET) -> str:
    lines = _fitting(list(items), budget)
    return "\n".join([f"### {title}\n", *lines]) if lines else ""


def _cause(cause: causes.Cause) -> str:
    names = [_code(result.name) for result in cause.results[:_CASES_OF_A_CAUSE]]
    if more := len(cause.results[_CASES_OF_A_CAUSE:]):
        names.append(f"and {more:,} more")
    facts = [_code(cause.where)] if cause.where else []
    facts += [f"fix: {_code(' + '.join(fixes))}{share}" for fixes, share in cause.remedies[:_CASES_OF_A_CAUSE]]
    title = f"- **{text.counted(len(cause.results), 'case')}**: {_code(cause.title)}"
    return "\n  - ".join([title, *facts, ", ".join(names)])


def _first_failures(found: list[causes.Cause]) -> list[str]:
    return [_details(result) for result, told in causes.in_order(found) if told is None]


def _fitting(entries: list[str], budget: int) -> list[str]:
    for position, entry in enumerate(entries):
        budget -= len(entry.encode()) + 1
        if budget < 0:
            return [*entries[:position], f"\n{len(entries) - position:,} more are in the JSON and HTML reports."]
    return entries


def _item(result: Result) -> str:
    return f"- **{result.verdict}** {_code(result.name)}: {_code(text.headline(result))}"


def _details(result: Result) -> str:
    lines = "\n".join([f"{result.file}:{result.line}", *text.failure_lines(result)]).split("\n")
    if len(lines) > _MOST_LINES:  # the cause comes first, and the cure and the replay command last
        lines = [*lines[: _MOST_LINES - 8], "...", *lines[-7:]]
    body = "\n".join(text.one_line(line, _LONGEST_LINE) for line in lines)
    name = html.escape(text.one_line(result.name, _LONGEST_SPAN))
    return f"<details><summary><code>{name}</code></summary>\n\n{code_block(body)}\n\n</details>\n"


def code_block(body: str) -> str:
    fence = _fence(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _code(words: str) -> str:
    line = text.one_line(words, _LONGEST_SPAN).strip() or "-"
    fence = _fence(line, 1)
    gap = " " if "`" in line else ""
    return f"{fence}{gap}{line}{gap}{fence}"


def _fence(content: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", content))])
