"""Sorts failures by their causes.

A crash is known by its exception and the line that raised it. A difference is known by the check that met it first,
the state, the engine, and the fix that cures it. A case that needs several fixes has a cause for each.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from harness.report.text import counted
from harness.results import Result, Symptom
from harness.state import names

_NUMBER = re.compile(r"\d+(\.\d+)?(e[-+]?\d+)?")
_WORKING_FOLDER = re.compile(r"/[^\s'\"]*/roundtrip-[\w-]+/(?=phase\d)")  # of one case, where a cause has many
_ABOUT_CHECKPOINTS = ("convert", "restore")


@dataclass
class Cause:
    symptom: Symptom | None  # None where a reason says all that is known
    results: list[Result] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    cures: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def add(self, result: Result, symptom: Symptom | None, fixes: tuple[str, ...]) -> None:
        if self.results and self.results[-1] is result:
            return
        self.results.append(result)
        if symptom and symptom.state and symptom.state not in self.states:
            self.states.append(symptom.state)
        if symptom and symptom.error:
            self.errors[_WORKING_FOLDER.sub("", symptom.error)] += 1
        if fixes:
            self.cures[fixes] += 1

    @property
    def verdict(self) -> str:
        return "failed" if any(result.verdict == "failed" for result in self.results) else "error"

    @property
    def title(self) -> str:
        if self.symptom is None:
            return self.results[0].reason.partition("\n")[0] or "no reason was given"
        if self.errors:
            return self.errors.most_common(1)[0][0]
        if not self.states:
            return f"{self.symptom.check} compared nothing"
        return f"{self.symptom.check} fails on {', '.join(self.states)}"

    @property
    def where(self) -> str:
        """Of a crash. The step is left out, since it need not be the same in every case."""
        if self.symptom is None:
            return ""
        stage = "training" if re.fullmatch(r"step \d+", self.symptom.stage) else self.symptom.stage
        return ", ".join(filter(None, [stage, self.symptom.place and f"in {self.symptom.place}"]))

    @property
    def remedies(self) -> list[tuple[tuple[str, ...], str]]:
        """Each fix, or set of fixes, and how many of the cases it is for if not for all."""
        return [
            (fixes, "" if count == len(self.results) else f" for {count:,} of them")
            for fixes, count in self.cures.most_common()
        ]


def causes_of(failures: list[Result]) -> list[Cause]:
    """The one with the most cases first."""
    causes: dict[tuple[object, ...], Cause] = {}
    for result in failures:
        for symptom, fixes in _symptoms(result):
            causes.setdefault(_identity(result, symptom, fixes), Cause(symptom)).add(result, symptom, fixes)
    return sorted(causes.values(), key=lambda cause: -len(cause.results))


def in_order(causes: list[Cause]) -> list[tuple[Result, Result | None]]:
    """Every failure once, by cause, and with it an earlier one of that cause. None for the first case of any cause."""
    firsts = {id(cause.results[0]) for cause in causes}
    ordered: dict[int, tuple[Result, Result | None]] = {}
    for cause in causes:
        for result in cause.results:
            ordered.setdefault(id(result), (result, None if id(result) in firsts else cause.results[0]))
    return list(ordered.values())


def heading(failures: list[Result], causes: list[Cause]) -> str:
    return f"{counted(len(failures), 'failure')}, {counted(len(causes), 'distinct cause')}"


def needed_fixes(failures: list[Result]) -> list[tuple[str, int]]:
    """Each fix, and how many failures do not pass without it. The most needed comes first."""
    counts = Counter(fix for result in failures for fix in result.cure)
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def without_cure(failures: list[Result]) -> int:
    return sum(not result.cure for result in failures)


def _symptoms(result: Result) -> Iterator[tuple[Symptom | None, tuple[str, ...]]]:
    """Each with the fixes that cure it."""
    own, cure = result.symptoms, tuple(result.cure)
    if not own or (result.command and result.reason):  # `verify` has worked out the cause
        yield None, cure
    elif len(cure) > 1 and all(result.cured_symptoms.get(fix) for fix in cure):
        yield from ((result.cured_symptoms[fix][0], (fix,)) for fix in cure)
    elif len(cure) == 1 or (own[0].check in _ABOUT_CHECKPOINTS and _is_under_test(result)):
        yield own[0], cure  # a crash after a damaged checkpoint may be its consequence
    else:
        yield from ((symptom, cure) for symptom in own)


def _is_under_test(result: Result) -> bool:
    return result.crash is None or result.crash.blame == "code under test"


def _identity(result: Result, symptom: Symptom | None, fixes: tuple[str, ...]) -> tuple[object, ...]:
    if symptom is None:
        return "reason", _NUMBER.sub("0", result.reason)
    if symptom.place:
        return "exception", symptom.error.partition(":")[0], symptom.place
    if symptom.error:
        return "death", _NUMBER.sub("0", symptom.error), _NUMBER.sub("0", symptom.stage)
    # One fault damages exp_avg under Adam and momentum_buffer under SGD.
    is_optimizers = symptom.is_tensor and symptom.state not in (*names.OWN_STATES, names.GRADIENT)
    engine = result.axes[symptom.phase or 0].get("engine") if result.axes else None
    return "check", symptom.check, None if is_optimizers else symptom.state, engine, fixes
