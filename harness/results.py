"""What a run found, as plain data. The JSON report is these records, field for field."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal

Blame = Literal["code under test", "harness", "input"]
Verdict = Literal["passed", "failed", "xfailed", "skipped", "error"]

MOST_DIFFERENCES = 200  # that one check keeps


@dataclass
class ElementMap:
    """A tensor drawn as a small grid: its last dimension across, the others down."""

    shape: list[int]
    differing: list[list[float]]  # the share of each cell's elements that differ
    ranks: list[list[int]]  # the lowest rank that holds each cell's first element, or -1


@dataclass
class Difference:
    """One state of one parameter that is not what it should be.

    State that belongs to no parameter has a `param` in angle brackets: `<group 0>`, `<scheduler>`, `<engine>`.
    """

    param: str
    state: str
    kind: Literal["values", "missing", "extra", "shape", "copies"] = "values"
    count: int = 1
    total: int = 1
    index: list[int] = field(default_factory=list)  # of the worst element
    expected: Any = None
    actual: Any = None
    bound: float | None = None  # None where the comparison is exact
    step: int | None = None
    ranks: list[int] = field(default_factory=list)  # that hold the worst element
    diagnosis: str | None = None
    map: ElementMap | None = None

    def __str__(self) -> str:
        return f"{self.param} {self.state}: {self._what()}"

    def _what(self) -> str:
        if self.kind == "missing":
            return "missing"
        if self.kind == "extra":
            return "present, but not expected"
        if self.kind == "shape":
            return f"shape {self.actual}, expected {self.expected}"
        values = self._values()
        parts = [f"its copies disagree: {values}" if self.kind == "copies" else values]
        if self.ranks:
            parts.append(f"held by rank{'s' if len(self.ranks) > 1 else ''} {', '.join(map(str, self.ranks))}")
        if self.diagnosis:
            parts.append(self.diagnosis)
        return "; ".join(parts)

    def _values(self) -> str:
        if self.actual is None and self.expected is None:
            return "the values differ, and the element is not known"
        values = f"{_shown(self.actual)}, expected {_shown(self.expected)}"
        if self.bound is not None:
            values += f" within {self.bound:.2g}"
        if self.index:
            return f"{self.count} of {self.total} elements differ; the worst, {self.index}, is {values}"
        return values


def is_narrowed(difference: Difference) -> bool:
    """Whether it shows only one part of a long value. Its diagnosis then gives the place."""
    return (difference.diagnosis or "").startswith("at [")


@dataclass
class Comparison:
    """The outcome of comparing two states. `passed` is false when nothing was compared."""

    elements: int = 0
    differences: list[Difference] = field(default_factory=list)
    worst: float = 0.0  # the largest error as a share of its bound, over the comparisons that have one
    not_compared: list[str] = field(default_factory=list)  # each thing that was left out, with the reason

    @property
    def passed(self) -> bool:
        return self.elements > 0 and not self.differences

    def add(self, other: Comparison) -> None:
        self.elements += other.elements
        self.differences += other.differences
        self.worst = max(self.worst, other.worst)
        self.not_compared += other.not_compared


@dataclass
class Check:
    """One check of one phase. `differences` are those of the first step that has any."""

    name: str
    phase: int
    passed: bool
    elements: int
    exact: bool
    differences: list[Difference] = field(default_factory=list)
    failed_steps: list[int] = field(default_factory=list)


@dataclass
class Step:
    """One optimizer step of the engine beside the reference's. Steps count from 1, across phases."""

    phase: int
    step: int
    loss: float
    skipped: bool
    lr: list[float]
    reference_lr: list[float]
    gradient_norm: float | None
    reference_gradient_norm: float
    error_to_bound: float


@dataclass
class Crash:
    """A process that raised, died or hung."""

    kind: Literal["exception", "killed", "timeout"]
    blame: Blame
    message: str
    stage: str = ""
    phase: int | None = None
    rank: int | None = None
    detail: str = ""  # the traceback, or for a hang every rank's stack
    log: str = ""  # the end of that rank's output
    place: str = ""  # the function, the file and the line that raised

    @property
    def cause(self) -> str:
        """The message, with the place at the end of its first line."""
        first, newline, rest = self.message.partition("\n")
        return f"{first} (in {self.place}){newline}{rest}" if self.place else self.message

    def __str__(self) -> str:
        parts = []
        if self.phase is not None:
            parts.append(f"phase {self.phase}")
        if self.rank is not None:
            parts.append(f"rank {self.rank}")
        if self.stage:
            parts.append(self.stage)
        return f"{', '.join(parts)}: {self.cause}" if parts else self.cause


@dataclass(frozen=True)
class Symptom:
    """One thing that went wrong, in the fields by which failures are told apart: a check's, or a crash's."""

    phase: int | None
    check: str = ""
    state: str = ""  # of the check's first difference
    is_tensor: bool = False
    error: str = ""  # the first line of the crash's message
    stage: str = ""
    place: str = ""


@dataclass
class Result:
    """The outcome of one case of one scenario."""

    name: str
    verdict: Verdict = "error"
    description: str = ""
    file: str = ""
    line: int = 1  # of the phase that failed, or of the scenario
    layouts: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    crash: Crash | None = None
    reason: str = ""  # why it was skipped, expected to fail, or failed with nothing differing
    cure: list[str] = field(default_factory=list)  # fixes that were off, and with which it passes
    exercised: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0
    log: str = ""  # the end of the output of the rank that holds the first difference
    kept: str | None = None  # the folder with a failed run's logs and checkpoints
    replay: str | None = None
    not_compared: list[str] = field(default_factory=list)  # state that no check could read, with the reason
    axes: list[dict[str, Any]] = field(default_factory=list)  # the fields of each phase's Layout
    command: list[str] = field(default_factory=list)  # of a script that `verify` ran
    cured: dict[str, str] = field(default_factory=dict)  # for each fix of `cure`, what goes wrong without it
    cured_symptoms: dict[str, list[Symptom]] = field(default_factory=dict)  # the same, as values

    @property
    def failed_checks(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def symptoms(self) -> list[Symptom]:
        """The first check that failed, from which later ones may follow, and then the crash."""
        found = []
        for check in self.failed_checks[:1]:
            first = check.differences[0] if check.differences else Difference("", "")
            found.append(Symptom(check.phase, check.name, first.state, is_tensor=first.total > 1))
        if crash := self.crash:
            error = crash.message.partition("\n")[0]
            found.append(Symptom(crash.phase, error=error, stage=crash.stage, place=crash.place))
        return found

    @property
    def has_hung(self) -> bool:
        return self.crash is not None and self.crash.kind == "timeout"


@dataclass
class Report:
    """The results of a run, in the order of its cases."""

    environment: dict[str, Any] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    interrupted: bool = False
    started: str | None = None  # in ISO 8601, in UTC

    @classmethod
    def starting_now(cls, *results: Result) -> Report:
        return cls(results=list(results), started=datetime.now(timezone.utc).isoformat(timespec="seconds"))

    @property
    def exit_status(self) -> int:
        verdicts = {result.verdict for result in self.results}
        if "failed" in verdicts:
            return 1
        return 3 if self.interrupted or "error" in verdicts or verdicts <= {"skipped"} else 0

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, **json_safe(asdict(self))}


def json_safe(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _shown(value: Any) -> str:
    # Nine digits tell any two float32 values apart.
    return f"{value:.9g}" if isinstance(value, float) else repr(value)
