"""Runs a check's scenario on stock DeepSpeed and with the fixes, and finds which fix cures what."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from harness.commands.check.draft import Notes
from harness.commands.check.plan import Plan
from harness.results import Report, Result
from harness.runner.cures import find_cure, relevant_fixes, runs_without_each, symptom
from harness.runner.session import Session
from harness.runner.suite import Listener
from harness.scenario.cases import scenario_data
from harness.scenario.schema import parse_fixes


@dataclass
class Advice:
    plan: Plan
    environment: dict[str, Any]
    stock: Result
    fixed: Result
    cures: dict[str, Result] = field(default_factory=dict)  # each needed fix, and the run that lacked only it

    @property
    def report(self) -> Report:
        return Report(self.environment, [self.stock, self.fixed])

    @property
    def exit_status(self) -> int:
        """A failure stands whatever was left out. A pass does not."""
        return self.report.exit_status or (3 if self.plan.notes.undecided else 0)

    @property
    def not_compared(self) -> list[str]:
        return list(dict.fromkeys(self.stock.not_compared + self.fixed.not_compared))

    @property
    def notes(self) -> Notes:
        """The plan's, with what the runs turned out not to reach."""
        notes, scenario = self.plan.notes, self.plan.case.scenario
        unchecked = [*notes.unchecked, *self.stock.warnings, *self.fixed.warnings]
        norms = [step.reference_gradient_norm for step in self.stock.steps]
        if scenario.clip and norms and min(norms) > 2 * scenario.clip:
            unchecked.append(
                f"the gradient's scale: clip {scenario.clip:g} is under half its norm, {min(norms):.2g}, and so hides "
                "an error in it. Write the scenario out and raise its clip"
            )
        if self.environment.get("device") == "cpu":
            unchecked.append("GPU kernels, streams and NCCL: this ran on the CPU")
        return replace(notes, unchecked=list(dict.fromkeys(unchecked)))

    def to_json(self) -> dict[str, Any]:
        summary = {"config": str(self.plan.config), "cure": list(self.cures), **asdict(self.notes)}
        return self.report.to_json() | summary | {"scenario": scenario_data(self.plan.case.scenario)}


def try_plan(
    plan: Plan, session: Session, listener: Listener, meanwhile: Callable[[Advice], None] | None = None
) -> Advice:
    """If an Adam must be compiled first, `meanwhile` is given the advice on the portable kernels while that goes on."""

    def on_stage(stage: str) -> None:
        listener.stage(None, stage)

    ops = session.inspect([plan.case], on_stage)
    with session.threads(1) as pool:
        compiling = pool.submit(session.compile, ops, on_stage)
        if meanwhile and ops and all("Adam" in op for op in ops):  # only Adam has a portable kernel to try
            meanwhile(_try(plan.on_portable_kernels(), session, listener))
            listener.stage(plan.case, "waiting for the compiler")
        compiling.result()
    return _try(plan, session, listener)


def _try(plan: Plan, session: Session, listener: Listener) -> Advice:
    """`session` need not look for cures: this does, and keeps the runs as evidence."""
    case, failures = plan.case, []
    stages: dict[str, str] = {}  # of the runs that are going on, by label

    def on_stage(label: str, stage: str) -> None:
        stages[label] = f"{label}, {stage}"
        listener.stage(case, "; ".join(stages.copy().values()))

    def run(label: str, fixes: list[str]) -> Result:
        variant = replace(case.with_fixes(parse_fixes(fixes)), name=f"{case.name}[{label}]")
        result = session.run(variant, lambda stage: on_stage(label, stage))
        stages.pop(label, None)
        result.replay = None  # the config is not a scenario file
        if result.verdict != "passed":
            failures.append(result)
        return result

    def passes_with(fixes: list[str]) -> bool:
        # With every fix that can matter, it has passed already.
        return set(fixes) >= set(relevant_fixes(case.scenario)) or run(",".join(fixes), fixes).verdict == "passed"

    with session.threads(2) as pool:  # side by side, since one run leaves a core idle while it converts and checks
        stock, fixed = pool.map(run, ("stock", "fixed"), ([], ["all"]))
    advice = Advice(plan, session.environment, stock, fixed)
    if stock.verdict == "failed" and fixed.verdict == "passed":
        stock.cure = find_cure(case.with_fixes([]).scenario, passes_with)
        advice.cures = runs_without_each(stock.cure, failures)
        stock.cured = {fix: symptom(result) for fix, result in advice.cures.items()}
    return advice
