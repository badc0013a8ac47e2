"""Finds a script that shows a scenario's failure, and no other: each witness is written and tried in turn."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.commands.repro import script, trials, wording
from harness.commands.repro.companions import companions
from harness.commands.repro.facts import Facts, gather
from harness.commands.repro.limits import require_writable
from harness.commands.repro.trials import Trial
from harness.commands.repro.witness import Mismatch, Witness, witnesses
from harness.errors import HarnessError
from harness.launch.jobs import Job
from harness.report import text
from harness.results import Result
from harness.runner.cures import relevant_fixes
from harness.runner.frozen_groups import FrozenGroups
from harness.runner.session import Session
from harness.runner.verdicts import applicable
from harness.scenario.cases import Case
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario

_START_SECONDS = 600
_LONGEST_ERROR = 300


@dataclass
class Reproduction:
    files: dict[str, str]
    witness: Witness
    title: str
    claim: str
    link: str | None
    verdict: list[str] = field(default_factory=list)  # what the script printed on stock code
    cure: list[str] = field(default_factory=list)  # the fixes with which it was seen to exit 0
    without_setup: bool = False  # whether it was seen to exit 0 without the scenario's `setup`


def reproduce(case: Case, session: Session, on_stage: Callable[[str], None] = lambda _: None) -> Reproduction:
    """On stock code, whatever fixes the case has. Raises HarnessError if it passes, or if no script shows why not."""
    case = case.with_fixes([])
    try:
        require_writable(case.scenario)
    except Problem as problem:
        raise case.error(problem) from None
    companions(case.scenario, case.folder)  # which may refuse too
    on_stage("running the scenario on stock code")
    session.prepare([case])
    result = session.run(case)
    _require_a_failure(result)
    with tempfile.TemporaryDirectory(prefix="roundtrip-repro-", dir=session.work) as work:
        return _Search(case, session, result, Path(work).absolute()).run(on_stage)


def write_files(files: dict[str, str], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("x", encoding="utf-8") as file:
            file.write(content)


def _require_a_failure(result: Result) -> None:
    name = text.one_line(result.name)
    if result.verdict in ("error", "skipped"):
        raise HarnessError(f"{name} could not be checked: {text.headline(result)}")
    if not result.failed_checks and not result.crash:
        raise HarnessError(f"{name} passes on stock code, so there is no defect to show")


class _Rejected(Exception):
    def __init__(self, circumstance: str, trial: Trial) -> None:
        last_line = text.without_colours(trial.output).rpartition("\n")[2]
        last_words = "\n".join(trial.verdict) or text.one_line(last_line, _LONGEST_ERROR)
        super().__init__(f"{circumstance}, it exits with {trial.status}:\n{last_words}".replace("\n", "\n    "))


class _Search:
    def __init__(self, case: Case, session: Session, result: Result, work: Path) -> None:
        self.session, self.result, self.work = session, result, work
        self.case, self.facts = case, self._facts(case)
        if empty := [index for index, members in enumerate(self.facts.members) if not members]:
            frozen = FrozenGroups()  # as in the run, whose result numbers the other groups
            frozen.note(case, empty)
            self.case = frozen.leave_out(case)
            self.facts = self._facts(self.case)
        self.scenario = self.case.scenario
        self.expected = applicable(self.scenario, session.environment)[0] if result.verdict == "xfailed" else None
        self._numbers = itertools.count()

    def run(self, on_stage: Callable[[str], None]) -> Reproduction:
        rejections = []
        for witness in witnesses(self.scenario, self.facts, self.result, self.expected):
            claim = text.one_line(wording.claim(self.scenario, witness))
            on_stage(f"trying a script: {claim}")
            try:
                return self._prove(self._draft(self.scenario, witness))
            except _Rejected as rejection:
                rejections.append(f"{claim}\n  {rejection}")
        tried = "\n".join(rejections) or f"a script cannot look for this: {text.headline(self.result)}"
        name = text.one_line(self.case.name)
        raise HarnessError(f"{name} fails, but no script shows it, so none is written:\n{tried}")

    def _prove(self, draft: Reproduction) -> Reproduction:
        """The slowest trial comes last."""
        if not (trial := self._try(draft, [])).shows_the_defect:
            raise _Rejected("on stock code", trial)
        if cures := self._cures():
            draft.cure = self._working_cure(draft, cures)
        elif self._passes_without_setup:
            draft = self._weigh_setup(draft)
        trial = trials.in_a_new_interpreter(self._written(draft), self._seconds(draft))
        if not trial.shows_the_defect:
            raise _Rejected("in a new interpreter", trial)
        return replace(draft, verdict=trial.verdict)

    def _cures(self) -> list[list[str]]:
        """The sets of fixes to try a script with. Once its own defect is gone, it may run into another."""
        cure = self.result.cure or ([self.expected.unless] if self.expected and self.expected.unless else [])
        everything = relevant_fixes(self.scenario)
        if not cure:
            return []
        return [cure, everything] if set(everything) - set(cure) else [cure]

    def _working_cure(self, draft: Reproduction, cures: list[list[str]]) -> list[str]:
        for cure in cures:
            if (trial := self._try(draft, cure)).shows_it_mended:
                return cure
        raise _Rejected(f"with {text.joined(cure)}", trial)

    @functools.cached_property
    def _passes_without_setup(self) -> bool:
        bare = replace(self.case, scenario=self.scenario.model_copy(update={"setup": None, "expect": []}))
        return self.scenario.setup is not None and self.session.run(bare).verdict == "passed"

    def _weigh_setup(self, draft: Reproduction) -> Reproduction:
        """The `setup` brings the failure on, so the script should hold without it."""
        witness, bare = draft.witness, self._draft(self.scenario.model_copy(update={"setup": None}), draft.witness)
        if not (trial := self._try(bare, [])).shows_the_defect:
            return replace(draft, without_setup=trial.shows_it_mended)
        # The harness steers around some traps of torch's recipe, and a `setup` may only lead it back into one.
        if not self.scenario.phases[0].is_deepspeeds and isinstance(witness, Mismatch) and witness.oracle == "saved":
            return bare
        raise _Rejected("without the setup, where the scenario passes", trial)

    def _draft(self, scenario: Scenario, witness: Witness) -> Reproduction:
        title = f"From a test that fails: {scenario.description}" if scenario.description else ""
        title, link = (self.expected.reason or title, self.expected.link) if self.expected else (title, None)
        files = script.write(scenario, self.facts, witness, title) | companions(scenario, self.case.folder)
        return Reproduction(files, witness, title, wording.claim(scenario, witness), link)

    def _try(self, draft: Reproduction, fixes: list[str]) -> Trial:
        folder = self._written(draft)
        return trials.in_a_worker(self.session.launcher, self.scenario, folder, fixes, self._seconds(draft))

    def _written(self, draft: Reproduction) -> Path:
        folder = self.work / f"script{next(self._numbers)}"
        write_files(draft.files, folder)
        return folder

    def _seconds(self, draft: Reproduction) -> float:
        """More than all of a script's launches may take, and its imports."""
        launches = 2 * len(self.scenario.phases) + 1
        return launches * script.seconds_for_a_launch(self.scenario, draft.witness) + _START_SECONDS

    def _facts(self, case: Case) -> Facts:
        job = Job("facts", gather, {"scenario": case.scenario, "folder": case.folder}, self.work, _START_SECONDS)
        outcome = self.session.launcher.run(job)
        if outcome.value is None:
            raise HarnessError(f"{text.one_line(case.name)} could not be described: {outcome.crash}")
        return outcome.value
