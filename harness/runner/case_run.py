"""Runs one case: its phases, the conversions between them, and the checks."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from harness import workers
from harness.checks.findings import Findings
from harness.drivers.trained import TrainedPhase
from harness.fixes.by_engine import applied_fixes
from harness.launch.jobs import Job, tail
from harness.launch.launcher import Launcher
from harness.results import Result
from harness.runner import verdicts
from harness.runner.cures import relevant_fixes
from harness.scenario.capacity import Limits
from harness.scenario.cases import Case
from harness.scenario.models import HuggingFace, has_adapters
from harness.scenario.paths import PhasePaths, spent_folder
from harness.scenario.schema import Scenario
from harness.workers.orders import CheckOrder

_CHECKING_TIME = 4  # times the phases' own: one process repeats every rank's work, in fp64 and several times

Returned = TypeVar("Returned")


def slow_imports(scenario: Scenario) -> tuple[str, ...]:
    """For the fork server to make ahead. A worker imports the same by name when it needs them."""
    modules = [] if scenario.frontend == "deepspeed" else [f"harness.drivers.{scenario.frontend}"]
    if any(phase.tp > 1 and phase.is_deepspeeds for phase in scenario.phases):
        modules += ["transformers.cache_utils", "transformers.generation.configuration_utils"]  # AutoTP looks for them
    if scenario.scheduler and scenario.scheduler.type.startswith(("transformers:", "transformers.")):
        modules.append("transformers.optimization")
    if has_adapters(scenario.model):
        modules.append("peft")
    if isinstance(scenario.model, HuggingFace):
        family = scenario.model.config.get("model_type") if isinstance(scenario.model.config, dict) else None
        modules += ["transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
        if isinstance(family, str) and family.isidentifier():
            modules.append(f"transformers.models.{family}.modeling_{family}")
    return tuple(modules)


def blank_result(case: Case) -> Result:
    scenario = case.scenario
    return Result(
        case.name,
        "error",
        scenario.description,
        str(case.document.path),
        case.line(()),
        [str(phase) for phase in scenario.phases],
        applied_fixes(scenario),
        axes=[asdict(phase.layout) for phase in scenario.phases],
    )


class CaseRun:
    def __init__(
        self, case: Case, launcher: Launcher, work: Path, on_stage: Callable[[str], None], limits: Limits
    ) -> None:
        self.case, self.scenario, self.launcher, self.work = case, case.scenario, launcher, work
        self.on_stage, self.limits = on_stage, limits
        self.result = blank_result(case)
        self.findings = Findings()
        self.phases: list[TrainedPhase] = []
        self.converted: list[int] = []
        self.notes: list[str] = []
        self._can_check = True
        self._remover = ThreadPoolExecutor(1)
        self._removal: Future[None] | None = None

    def run(self, versions: dict[str, str]) -> Result:
        result, scenario = self.result, self.scenario
        with self._remover:
            self._train()
        if self._can_check and not self.launcher.is_closed:
            self.on_stage("checking")
            self._check(is_last=True, gpu=None, on_stage=self.on_stage)
        findings = self.findings
        result.checks, result.steps = findings.checks, findings.steps
        result.exercised = findings.exercised(scenario)
        result.exercised["engines"] = [{"engine": phase.engine, "optimizer": phase.optimizer} for phase in self.phases]
        result.warnings = [] if result.crash or not findings.checks else findings.warnings(scenario)
        result.warnings += self._caveats_of_fixes() + list(dict.fromkeys(self.notes + findings.notes))
        unread = [item for phase in self.phases for item in phase.not_compared]
        if not scenario.getters:
            unread.append("what the engine's getters give: left out by the scenario's `getters`")
        result.not_compared = verdicts.without_repeats(verdicts.left_out(scenario) + unread + findings.not_compared)
        verdicts.decide(result, verdicts.applicable(scenario, versions), findings.unchecked(scenario))
        return result

    def point_at_the_failure(self) -> None:
        result = self.result
        first = next(iter(result.failed_checks), None)
        phase = first.phase if first else result.crash.phase if result.crash else None
        if result.verdict == "failed" and self.scenario.expect and not first and not result.crash:
            result.line = self.case.line(("expect",))
        elif phase is not None:
            result.line = self.case.line(("phases", phase))
        if first and first.differences:
            rank = next(iter(first.differences[0].ranks), 0)
            result.log = tail(PhasePaths(self.work, self.scenario, first.phase).folder / f"train-rank{rank}.log")

    def _caveats_of_fixes(self) -> list[str]:
        names: dict[str, list[str]] = {}
        relevant = relevant_fixes(self.scenario)
        for status in {status.name: status for phase in self.phases for status in phase.fixes}.values():
            if status.name in relevant and status.detail and status.state != "not needed":
                state = "left off" if status.state == "unsupported" else "applied"
                names.setdefault(f"{state}: {status.detail}", []).append(status.name)
        return [f"{', '.join(fixes)} {caveat}" for caveat, fixes in names.items()]

    def _train(self) -> None:
        for index, phase in enumerate(self.scenario.phases):
            paths = PhasePaths(self.work, self.scenario, index)
            if link := paths.link_to_older:
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(os.path.relpath(paths.loaded, link.parent))
            trained = self._job("train", workers.train, index, phase.ranks, limits=self.limits)
            if trained is None:
                return
            self.phases.append(trained)
            self.notes += trained.notes
            if self.scenario.is_converted(index):
                if (notes := self._job("convert", workers.convert, index, 1)) is None:
                    return
                self.converted.append(index)
                self.notes += notes

    def _job(
        self, name: str, function: Callable[..., Returned], phase: int, ranks: int, **more: Any
    ) -> Returned | None:
        """None after a crash."""
        paths, is_training = PhasePaths(self.work, self.scenario, phase), name == "train"
        arguments = {"paths": paths, "folder": self.case.folder, **more}
        imports = slow_imports(self.scenario)
        job = Job(name, function, arguments, paths.folder, self.scenario.timeout, ranks, imports, is_training)

        def on_stage(stage: str) -> None:
            self.on_stage(f"phase {phase}, {stage}")

        self._finish_removing()
        outcome = self.launcher.run(job, on_stage, lambda gpu: self._check(False, gpu, on_stage))
        if outcome.crash:
            outcome.crash.phase = phase
            outcome.crash.rank = outcome.crash.rank if is_training else None
            self.result.crash = outcome.crash
        return outcome.value

    def _finish_removing(self) -> None:
        if self._removal:
            self._removal.result()

    def _check(self, is_last: bool, gpu: dict[str, str] | None, on_stage: Callable[[str], None]) -> bool:
        """Returns whether the checks could go on. `gpu` is the environment of a rank that is waiting for them."""
        device = "cuda" if gpu else "cpu"
        order = CheckOrder(
            self.scenario, self.case.folder, self.work, self.converted, is_last, device, self.limits.keep
        )
        timeout = max(self.scenario.timeout, 60) * len(self.scenario.phases) * _CHECKING_TIME
        job = Job("check", workers.check, {"order": order}, self.work, timeout, uses_device=False, borrows=gpu)
        self._finish_removing()
        outcome = self.launcher.run(job, on_stage)
        if not is_last:
            self._removal = self._remover.submit(shutil.rmtree, spent_folder(self.work), ignore_errors=True)
        if outcome.crash:
            outcome.crash.rank, self._can_check = None, False
            # A crash that the scenario expects must not hide that nothing was checked.
            if self.result.crash is None or self.scenario.expect:
                self.result.crash = outcome.crash
        self.findings = outcome.value or self.findings
        return self._can_check
