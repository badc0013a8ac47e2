"""What a whole run comes to. The terminal, the page and the job summary all say it in these words."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timezone

from harness.report.text import counted
from harness.results import Report, Result

VERDICTS = ("failed", "error", "skipped", "xfailed", "passed")  # the most pressing first


def outcome(report: Report) -> str:
    """One sentence, which claims success only where the exit status is 0."""
    counts, cases = Counter(result.verdict for result in report.results), counted(len(report.results), "case")
    if report.interrupted:
        failed = f", of which {counts['failed']:,} failed" if counts["failed"] else ""
        return f"Interrupted after {cases}{failed}"
    if counts["failed"]:
        return f"{counts['failed']:,} of {cases} failed"
    if counts["error"]:
        return f"The harness could not finish {counts['error']:,} of {cases}"
    if not report.passed:
        return "Nothing ran"
    if counts["passed"] == len(report.results):
        return f"All {cases} passed" if counts["passed"] > 1 else f"{cases} passed"
    return f"No unexpected failure in {counted(len(report.results) - counts['skipped'], 'case')}"


def failures(report: Report) -> list[Result]:
    return [result for result in report.results if result.verdict in ("failed", "error")]


def elements(report: Report) -> int:
    return sum(check.elements for result in report.results for check in result.checks)


def stack(report: Report) -> str:
    """The engines that ran, as in "DeepSpeed 0.20.3 and torch 2.13.0 (cpu)". Empty if they are not known."""
    versions = report.environment
    engines = {phase.get("engine", "deepspeed") for result in report.results for phase in result.axes}
    parts = []
    if versions.get("deepspeed") and ("deepspeed" in engines or not engines):
        parts.append(f"DeepSpeed {versions['deepspeed']}")
    if versions.get("torch") and (engines - {"deepspeed"} or not parts):
        parts.append(f"torch {versions['torch']}")
    named = " and ".join(parts)
    return f"{named} ({versions['device']})" if named and versions.get("device") else named


def start(report: Report) -> str:
    """Such as "2026-12-25 23:04 UTC". Empty for a report that was stored without it."""
    if not report.started:
        return ""
    return f"{datetime.fromisoformat(report.started).astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"
