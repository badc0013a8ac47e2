"""One run of the fuzzer."""

from __future__ import annotations

import hashlib
import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from harness.commands.fuzz.examples import Example, examples
from harness.commands.fuzz.features import features, kernel_features
from harness.commands.fuzz.shrinking import shrink, signatures
from harness.report.files import write_text
from harness.results import Result
from harness.runner.case_run import slow_imports
from harness.runner.cures import find_cure
from harness.runner.session import Session
from harness.scenario.cases import Case, case_of, to_yaml
from harness.scenario.native_adam import has_native_adam
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer, setting

_TIMEOUT = 30  # seconds for a phase; these take about one


@dataclass
class Finding:
    signature: str
    file: str  # a scenario that replays it
    result: Result
    occurrences: int = 1
    repeatable: bool = True


@dataclass
class CampaignOutcome:
    seed: int
    verdicts: Counter[str] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    errors: list[Finding] = field(default_factory=list)  # of the harness or the machine; never shrunk
    closest_pass: float = 0.0  # the largest error of any step that passed, as a share of its bound
    interrupted: bool = False

    @property
    def exit_status(self) -> int:
        has_run = self.verdicts["passed"] > 0
        return 1 if self.findings else 3 if self.errors or self.interrupted or not has_run else 0


@dataclass
class Campaign:
    session: Session
    seed: int
    fixes: list[str]
    out: Path
    max_ranks: int = 4
    on_example: Callable[[CampaignOutcome], None] = lambda _: None
    on_finding: Callable[[Finding], None] = lambda _: None
    kinds: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.outcome = CampaignOutcome(self.seed)
        self._lock = threading.Lock()
        self._occurrences: Counter[str] = Counter()
        self._preparing = threading.Lock()
        self._prepared: set[Hashable] = set()
        self._deadline = float("inf")

    def run(self, count: int | None, seconds: float | None, jobs: int) -> CampaignOutcome:
        """Until `count` examples have run or `seconds` have passed. Time that runs out cuts a shrink short too."""
        self._deadline = time.monotonic() + seconds if seconds else float("inf")
        stream = itertools.islice(examples(self.seed, self.max_ranks, self.kinds), count)

        def work() -> None:
            while not self._is_over():
                with self._lock:
                    example = next(stream, None)
                if example is None:
                    return
                self._try(example)

        with ThreadPoolExecutor(jobs) as pool:
            try:
                for worker in [pool.submit(work) for _ in range(jobs)]:
                    worker.result()
            except BaseException as error:
                self.outcome.interrupted = True
                self.session.close()
                if not isinstance(error, KeyboardInterrupt):
                    raise
        for finding in self.outcome.findings + self.outcome.errors:
            finding.occurrences = self._occurrences[finding.signature]
        return self.outcome

    def _is_over(self) -> bool:
        return self.outcome.interrupted or time.monotonic() > self._deadline

    def _case(self, example: Example) -> Case:
        return case_of({"fixes": self.fixes, "timeout": _TIMEOUT} | example)[0]

    def _result(self, example: Example) -> Result:
        case = self._case(example)
        needs = _needs(case.scenario)
        with self._preparing:
            if not self.session.environment or not needs <= self._prepared:
                self.session.prepare([case])
                if not self.session.shortage(case):  # else it was skipped, and nothing was compiled for it
                    self._prepared |= needs
        return self.session.run(case)

    def _try(self, example: Example) -> None:
        result = self._result(example)
        if self.outcome.interrupted:
            return
        is_ours = result.verdict == "error"
        kinds = (signatures(result) or {result.reason}) if result.verdict in ("failed", "error") else set()
        found = {f"harness: {kind}" if is_ours else kind for kind in kinds}
        with self._lock:
            outcome = self.outcome
            outcome.verdicts[result.verdict] += 1
            reached = features(self._case(example).scenario) | kernel_features(result)
            outcome.features.update({name: int(has and result.verdict != "skipped") for name, has in reached.items()})
            if result.verdict == "passed":
                outcome.closest_pass = max([outcome.closest_pass, *(step.error_to_bound for step in result.steps)])
            new = sorted(found - set(self._occurrences))
            self._occurrences.update(found)
            self.on_example(outcome)
        for signature in new:
            finding = self._write(signature, example, result) if is_ours else self._shrunk(signature, example, result)
            with self._lock:
                # A deadline that is met the second time was missed by a busy machine.
                was_slow = result.has_hung and not finding.repeatable
                (outcome.errors if is_ours or was_slow else outcome.findings).append(finding)
                self.on_finding(finding)

    def _shrunk(self, signature: str, example: Example, result: Result) -> Finding:
        results = [result]
        example = {key: value for key, value in example.items() if key != "expect"}

        def still_fails(candidate: Example) -> bool:
            if self._is_over():
                return False
            again = self._result(candidate)
            if is_same := again.verdict == "failed" and signature in signatures(again):
                results.append(again)
            return is_same

        def passes_with(fixes: list[str]) -> bool:
            return not self._is_over() and self._result(smallest | {"fixes": fixes}).verdict == "passed"

        is_repeatable = still_fails(example) or self._is_over()
        can_be_varied = is_repeatable and not result.has_hung  # each attempt at a hang would cost a timeout
        smallest = shrink(example, still_fails) if can_be_varied else example
        results[-1].cure = find_cure(self._case(smallest).scenario, passes_with) if can_be_varied else []
        finding = self._write(signature, smallest, results[-1])
        finding.repeatable = is_repeatable
        return finding

    def _write(self, signature: str, example: Example, result: Result) -> Finding:
        scenario = case_of(example | {"description": signature, "fixes": self.fixes})[0].scenario
        text = to_yaml(scenario)
        # Named by its content, so that a later run into the same folder overwrites nothing else.
        words = re.sub(r"[^a-z0-9]+", "-", signature.lower())[:48].strip("-")
        file = self.out / f"{words}-{hashlib.sha256(text.encode()).hexdigest()[:6]}.yaml"
        write_text(file, f"# Found by: roundtrip fuzz --seed {self.seed}\n{text}")
        result.name, result.file = file.stem, str(file)
        return Finding(signature, str(file), result)


def _needs(scenario: Scenario) -> set[Hashable]:
    """All that decides what has to be imported or compiled, once, before the scenario can run."""
    needs: set[Hashable] = set(slow_imports(scenario))
    for index, phase in enumerate(scenario.phases):
        if phase.is_deepspeeds:
            config = phase_config(scenario, index)
            torch_adam = setting(config, "optimizer.params.torch_adam")
            kernels = (scenario.kernels, has_native_adam(scenario), offloads_optimizer(config), torch_adam)
            needs |= {(group.type, *kernels) for group in scenario.optimizer}
    return needs
