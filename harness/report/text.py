"""A result in words. The terminal, pytest and the fuzzer all show these lines."""

from __future__ import annotations

import re
from collections import Counter

from harness.results import Check, Crash, Report, Result

OUR_CONVERTER = "Convert with `roundtrip convert` in place of ds_to_universal."  # the other half of the fix universal
_DIFFERENCES_SHOWN = 4
_TRACEBACK_LINES = 12
_BLAME_IN_A_SCRIPT = {
    "restore": "the state before the first resumed step is not the state that the uninterrupted run went on with",
    "continue": "a resumed step, or the save after it, is not the uninterrupted run's",
}


def blame(check: Check, result: Result) -> str:
    from harness.checks import KINDS  # it imports pydantic, which convert and diff would wait for

    return _BLAME_IN_A_SCRIPT[check.name] if result.command else KINDS[check.name].blame


class Quoted(str):
    """A line of a traceback or a log, which wrapping would spoil."""


def headline(result: Result) -> str:
    """One line on why the result is not a pass, or an empty one."""
    return "; ".join(happenings(result))


def happenings(result: Result) -> list[str]:
    """The parts of the headline. The checks that failed are one, and a crash is another."""
    if result.verdict in ("xfailed", "skipped") or result.reason:
        return [result.reason]
    parts = []
    if checks := list(dict.fromkeys(check.name for check in result.failed_checks)):
        parts.append(f"{joined(checks)} failed")
    if result.crash:
        crash = crash_line(result.crash).partition("\n")[0]
        parts.append(f"it also {crash}" if parts and result.crash.blame == "code under test" else crash)
    return parts


def crash_line(crash: Crash) -> str:
    what = "hung" if crash.kind == "timeout" else "crashed"
    if crash.blame != "code under test":
        what = "the harness could not go on"
    return f"{what}: {crash}" if str(crash) == crash.cause else f"{what} in {crash}"


def notes(result: Result) -> list[str]:
    """All that is said beside the verdict."""
    return result.warnings + [f"not compared: {item}" for item in result.not_compared]


def failure_lines(result: Result) -> list[str]:
    """Everything about a failure, the earliest cause first. Indented lines belong to the line above."""
    lines = [result.reason] if result.reason else []
    for position, check in enumerate(result.failed_checks):
        lines += check_lines(check, result, _DIFFERENCES_SHOWN if position == 0 else 1)
    if crash := result.crash:
        lines.append(crash_line(crash))
        detail = without_colours(crash.detail or crash.log).splitlines()
        # A hang needs every rank's stack, and a fault of the harness its whole traceback.
        is_whole = crash.kind != "exception" or crash.blame == "harness"
        lines += [Quoted(f"  {line}") for line in (detail if is_whole else _last_frames(detail))]
    return lines + _what_to_do(result)


def brief_lines(result: Result, told: Result) -> list[str]:
    """For a failure whose causes have been told in full: one of them with `told`."""
    lines = [f"the same cause as {one_line(told.name)}"]
    if result.reason and result.reason != told.reason:
        lines.append(result.reason)
    for check in result.failed_checks[:1]:
        lines += check_lines(check, result, 1)
    if result.crash and (not told.crash or result.crash.cause != told.crash.cause):
        lines.append(crash_line(result.crash).partition("\n")[0])
    return lines + _what_to_do(result)


def _what_to_do(result: Result) -> list[str]:
    lines = []
    if result.cure:
        lines.append(f"cure: it passes with the {plural(len(result.cure), 'fix', 'fixes')} {', '.join(result.cure)}")
    if len(result.cured) > 1:  # a single fix cures all that stands above
        lines += [f"  - without {fix}, {symptom}" for fix, symptom in result.cured.items()]
    if "universal" in result.cure:
        lines.append(f"  {OUR_CONVERTER}")
    if result.kept:
        lines.append(f"logs and checkpoints: {result.kept}")
    if result.replay:
        lines.append(f"replay: {result.replay}")
    return lines


def _last_frames(traceback: list[str]) -> list[str]:
    """Its end, taken back to where a frame begins if that is near."""
    start = max(0, len(traceback) - _TRACEBACK_LINES)
    near = range(start, max(0, start - 3), -1)
    return traceback[next((at for at in near if traceback[at].lstrip().startswith('File "')), start) :]


def check_lines(check: Check, result: Result, shown: int) -> list[str]:
    run = "the resumed run" if result.command else f"phase {check.phase}"
    place = f"{check.name} failed in {run} ({result.layouts[check.phase]})"
    if not check.differences:
        return [f"{place}: nothing was compared"]
    if check.failed_steps:
        place += f" at step {check.failed_steps[0]}"
    if later := len(check.failed_steps[1:]):
        place += f" and {later} later {plural(later, 'step')}"
    lines = [place]
    if shown > 1:
        lines.append(f"  {blame(check, result)}")
    lines += [f"  - {difference}" for difference in check.differences[:shown]]
    if more := len(check.differences[shown:]):
        lines.append(f"  - and {more} more {plural(more, 'state')}")
    return lines


def tally(report: Report) -> str:
    counts = Counter(result.verdict for result in report.results)
    parts = [
        f"{counts[verdict]} {verdict}"
        for verdict in ("failed", "error", "passed", "xfailed", "skipped")
        if counts[verdict]
    ]
    if report.interrupted:
        parts.append("interrupted")
    return ", ".join(parts) or "nothing ran"


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else " " if c == "\t" else repr(c)[1:-1] for c in text)


def one_line(text: str, longest: int | None = None) -> str:
    """For a name or a headline, which must not pass for a second line of the report."""
    line = printable(text).replace("\n", "\\n")
    if longest is None or len(line) <= longest:
        return line
    words = line[: longest - 3].rpartition(" ")[0]
    return f"{words} ..." if len(words) > longest // 2 else f"{line[: longest - 3]}..."


def without_colours(log: str) -> str:
    """A process's output as a screen would have left it: no colour codes, and the last state of a progress bar."""
    lines = re.sub(r"\x1b\[[0-9;]*[mK]", "", log).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines).rstrip()


def plural(count: int, one: str, several: str | None = None) -> str:
    if count == 1:
        return one
    return several or f"{one}s"


def joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"
