"""A fork server and everything that cases share: the unit that the command, pytest and the fuzzer all drive."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from harness import workers
from harness.errors import HarnessError, RoundtripError, ScenarioError
from harness.launch.devices import may_have_gpus
from harness.launch.jobs import Job
from harness.launch.launcher import Launcher
from harness.launch.supervision import SERVER_DIED
from harness.results import Crash, Result
from harness.runner.attempts import Attempts
from harness.runner.case_run import CaseRun, blank_result, slow_imports
from harness.runner.cures import find_cure, runs_without_each, symptom
from harness.runner.extras import absent_feature, require_extras
from harness.runner.frozen_groups import FrozenGroups
from harness.runner.locating import locate_elements
from harness.scenario.capacity import Limits, Machine
from harness.scenario.cases import Case, to_yaml
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario, parse_fixes

_PREFLIGHT_SECONDS = 600
_COMPILE_SECONDS = 3600

Returned = TypeVar("Returned")


class Session:
    """A case that has too few GPUs or slots is skipped. With `strict` it is an error, and ranks share no GPU."""

    def __init__(
        self,
        *,
        work: Path | None = None,
        keep_failed: bool = True,
        find_cures: bool = True,
        device: str = "cpu",
        strict: bool = False,
        launcher: Launcher | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.work, self.keep_failed, self.find_cures, self.strict = work, keep_failed, find_cures, strict
        self.launcher = launcher or Launcher(device)
        self.limits = limits or Limits()
        self.environment: dict[str, Any] = {}
        self._attempts = Attempts()
        self._frozen_groups = FrozenGroups()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.launcher.close()

    def prepare(self, cases: list[Case], on_stage: Callable[[str], None] = lambda _: None) -> None:
        """Raises ScenarioError for a case that cannot run, and compiles what the others need. Starts no rank."""
        self.compile(self.inspect(cases, on_stage), on_stage)

    def inspect(self, cases: list[Case], on_stage: Callable[[str], None] = lambda _: None) -> list[str]:
        """The first half of `prepare`. Returns the ops that are still to be compiled."""
        cases = [case for case in cases if not self.shortage(case)]
        for case in cases:
            require_extras(case)
        errors, ops = [], []
        machine = Machine.here(self.work, self.launcher.hosts_all_ranks)
        for folder in dict.fromkeys(case.folder for case in cases):
            own = [case for case in cases if case.folder == folder]
            on_stage("starting")
            arguments = {"scenarios": [case.scenario for case in own], "folder": folder, "machine": machine}
            imports = tuple(dict.fromkeys(module for case in own for module in slow_imports(case.scenario)))
            seconds = _PREFLIGHT_SECONDS + len(own)
            found = self._helper(workers.inspect, arguments, seconds, preload=imports)
            self.environment = found.versions
            errors += [str(own[index].error(Problem(*problem))) for index, problem in found.problems.items()]
            ops += found.missing_ops
            for index, groups in found.frozen_groups.items():
                self._frozen_groups.note(own[index], groups)
        if errors:
            raise ScenarioError("\n".join(dict.fromkeys(errors)))
        return sorted(set(ops))

    def compile(self, ops: list[str], on_stage: Callable[[str], None] = lambda _: None) -> None:
        """Side by side, since each keeps about one core busy."""
        if not ops:
            return
        names = " and ".join(name.removesuffix("Builder") for name in ops)
        on_stage(f"compiling {names}, once; this takes about a minute")
        with self.threads(len(ops)) as pool:
            list(pool.map(self._build, ops))

    @contextlib.contextmanager
    def threads(self, count: int) -> Iterator[ThreadPoolExecutor]:
        """A pool for this session's work. Ctrl-C or a closed pipe ends that work, which leaving would wait for."""
        with ThreadPoolExecutor(count) as pool:
            try:
                yield pool
            except RoundtripError:  # a job has failed, and a later one may not
                raise
            except BaseException:
                self.close()
                raise

    def run(self, case: Case, on_stage: Callable[[str], None] = lambda _: None) -> Result:
        """Runs a case that has been prepared."""
        if shortage := self.shortage(case):
            return replace(blank_result(case), verdict="error" if self.strict else "skipped", reason=shortage)
        started = time.monotonic()
        if not self._frozen_groups.are_known(case):  # the fuzzer prepares only what needs another op
            self.inspect([case], on_stage)
        remarks, case = self._frozen_groups.remarks(case), self._frozen_groups.leave_out(case)
        result = self._outlast_the_server(case, on_stage, is_trial=False)
        result.warnings += remarks
        failures = [result]

        def passes_with(fixes: list[str]) -> bool:
            on_stage("looking for a fix that cures it")
            scenario = case.scenario.model_copy(update={"fixes": parse_fixes(fixes), "expect": []})
            trial = self._outlast_the_server(replace(case, scenario=scenario), lambda _: None, is_trial=True)
            if trial.verdict != "passed":
                failures.append(trial)
            return trial.verdict == "passed"

        may_be_cured = result.verdict == "failed" and (result.failed_checks or result.crash) and not result.has_hung
        if self.find_cures and may_be_cured:
            result.cure = find_cure(case.scenario, passes_with)
            for fix, run in runs_without_each(result.cure, failures).items():
                result.cured[fix], result.cured_symptoms[fix] = symptom(run), run.symptoms
        self._note_shared_gpus(case, result)
        result.seconds = time.monotonic() - started
        return result

    def shortage(self, case: Case) -> str | None:
        return absent_feature(case) or self.launcher.shortage(_most_ranks(case), self.strict)

    def _note_shared_gpus(self, case: Case, result: Result) -> None:
        if gpus := self.launcher.shared_gpus(_most_ranks(case)):
            result.exercised["shared_gpus"] = gpus
            result.warnings.append(
                f"{_most_ranks(case)} ranks shared {'one GPU' if gpus == 1 else f'{gpus} GPUs'}, each posing as a "
                "host of its own: NCCL used neither NVLink nor peer-to-peer copies"
            )

    def _outlast_the_server(self, case: Case, on_stage: Callable[[str], None], is_trial: bool) -> Result:
        """A fork server that dies takes every running case with it, so each is then run again, one at a time."""
        with self._attempts.together() as accompanied:
            result = self._attempt(case, on_stage, is_trial)
        has_lost_server = result.crash is not None and result.crash.message == SERVER_DIED
        if not (has_lost_server and accompanied.is_set()) or self.launcher.is_closed:
            return result
        if result.kept:
            shutil.rmtree(result.kept, ignore_errors=True)
        with self._attempts.alone():
            result = self._attempt(case, on_stage, is_trial)
        result.warnings.append(f"this is a second attempt: {SERVER_DIED} while several cases ran")
        return result

    def _attempt(self, case: Case, on_stage: Callable[[str], None], is_trial: bool) -> Result:
        """Of a trial, only the verdict is wanted."""
        result, work = blank_result(case), None
        try:
            work = self._new_folder(case.scenario.name)
            (work / "scenario.yaml").write_text(to_yaml(case.scenario), encoding="utf-8")
            run = CaseRun(case, self.launcher, work, on_stage, self.limits)
            result = run.run(self.environment)
            if not is_trial:
                locate_elements(result, case.scenario, functools.partial(self._run_again, case, on_stage))
                run.point_at_the_failure()
        except (OSError, HarnessError) as error:
            result.crash = Crash("exception", "harness", str(error))
        finally:
            is_bad = result.verdict in ("failed", "error") and not self.launcher.is_closed
            # On a full disk, what is kept would fail the other cases too.
            is_full = result.crash is not None and re.search(
                "disk is full|No space left|Disk quota", result.crash.message
            )
            if work and self.keep_failed and not is_trial and is_bad and not is_full:
                result.kept = str(work)
            elif work:
                shutil.rmtree(work, ignore_errors=True)
        if is_bad:
            result.replay = _replay_of(case, result.kept, self.launcher.device)
        return result

    def _run_again(
        self, case: Case, on_stage: Callable[[str], None], scenario: Scenario, keep: dict[int, set[str]]
    ) -> Result:
        def say(stage: str) -> None:
            on_stage(f"again, to find the element: {stage}")

        try:
            work = self._new_folder(scenario.name)
            try:
                run = CaseRun(
                    replace(case, scenario=scenario), self.launcher, work, say, replace(self.limits, keep=keep)
                )
                return run.run(self.environment)
            finally:
                shutil.rmtree(work, ignore_errors=True)
        except (OSError, HarnessError):  # the first run's result stands
            return blank_result(case)

    def _new_folder(self, name: str) -> Path:
        if self.work:
            self.work.mkdir(parents=True, exist_ok=True)
        # The stock converter puts this path in globs and regular expressions.
        prefix = f"roundtrip-{re.sub(r'[^A-Za-z0-9-]+', '-', name)[:40]}-"
        return Path(tempfile.mkdtemp(prefix=prefix, dir=self.work)).absolute()

    def _build(self, op: str) -> None:
        self._helper(workers.compile_op, {"name": op}, _COMPILE_SECONDS, occupies_gpus=False)

    def _helper(
        self, function: Callable[..., Returned], arguments: dict[str, Any], timeout: float, **options: Any
    ) -> Returned:
        try:
            folder = self._new_folder("start")
            try:
                outcome = self.launcher.run(Job("start", function, arguments, folder, timeout, **options))
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        except OSError as error:
            raise HarnessError(f"a working folder cannot be used: {error}") from None
        if outcome.crash:
            outcome.crash.rank = None
            raise (ScenarioError if outcome.crash.blame == "input" else HarnessError)(str(outcome.crash))
        return cast(Returned, outcome.value)


def _most_ranks(case: Case) -> int:
    return max(phase.ranks for phase in case.scenario.phases)


def replay_command(device: str) -> list[str]:
    """`auto` might choose another device."""
    return ["roundtrip", "run", "--device", device] if device == "cuda" or may_have_gpus() else ["roundtrip", "run"]


def _replay_of(case: Case, kept: str | None, device: str) -> str | None:
    if not case.document.path.is_file():
        return kept and shlex.join([*replay_command(device), str(Path(kept, "scenario.yaml"))])
    fixes = case.scenario.fixes
    words = [*replay_command(device), str(case.document.path)]
    if case.labels:
        words += ["--case", case.name]
    return shlex.join([*words, "--fixes", "all" if fixes == parse_fixes("all") else ",".join(fixes) or "none"])
