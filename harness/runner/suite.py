"""Runs many cases, and tells a listener how it is going."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.errors import InputError
from harness.results import Report, Result
from harness.runner.session import Session
from harness.scenario.cases import Case, case_of, load_cases, smoke_folder
from harness.scenario.schema import Scenario, requested_fixes
from harness.scenario.vocabulary import unknown

Source = str | os.PathLike[str] | Scenario | dict[str, Any] | Case


class Listener:
    """Does nothing. `stage` and `finished` are called from the threads that run the cases."""

    def began(self, cases: list[Case]) -> None:
        pass

    def stage(self, case: Case | None, stage: str) -> None:
        pass

    def finished(self, case: Case, result: Result) -> None:
        pass


def gather_cases(
    sources: Iterable[Source], fixes: str | Iterable[str] | None = None, names: Iterable[str] = ()
) -> list[Case]:
    """With no sources, the built-in smoke set. `fixes` replaces each scenario's own; `names` picks cases."""
    sources = list(sources) or [smoke_folder()]
    cases = load_cases(source for source in sources if isinstance(source, str | os.PathLike))
    for source in sources:
        if isinstance(source, Case):
            cases.append(source)
        elif isinstance(source, Scenario | dict):
            cases += case_of(source)
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"a scenario is a path or a mapping, not a {type(source).__name__}")
    if names := list(names):
        if absent := next((name for name in names if name not in {case.name for case in cases}), None):
            raise InputError(unknown("case", absent, [case.name for case in cases]))
        cases = [case for case in cases if case.name in names]
    if fixes is None:
        return cases
    chosen = requested_fixes(fixes)
    return [case.with_fixes(chosen) for case in cases]


def run_cases(cases: list[Case], session: Session, jobs: int = 1, listener: Listener | None = None) -> Report:
    """After Ctrl-C, the report has the cases that had finished and is marked as interrupted."""
    listener = listener or Listener()
    finished: dict[int, Result] = {}
    report = Report.starting_now()

    def run_one(index: int, case: Case) -> None:
        result = session.run(case, lambda stage: listener.stage(case, stage))
        if not session.launcher.is_closed:
            finished[index] = result
            listener.finished(case, result)

    listener.began(cases)
    with ThreadPoolExecutor(jobs) as pool:
        try:
            session.prepare(cases, lambda stage: listener.stage(None, stage))
            for future in [pool.submit(run_one, index, case) for index, case in enumerate(cases)]:
                future.result()
        except BaseException as error:
            if len(finished) < len(cases) and not isinstance(error, InputError):
                pool.shutdown(wait=False, cancel_futures=True)
                session.close()
            if not isinstance(error, KeyboardInterrupt):
                raise
            report.interrupted = True
    report.environment, report.results = session.environment, [finished[index] for index in sorted(finished)]
    return report
