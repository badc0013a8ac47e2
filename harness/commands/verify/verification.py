"""Runs the script, resumes it, and comes to a verdict."""

from __future__ import annotations

import math
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.commands.verify.recording import Recording
from harness.commands.verify.request import Request
from harness.commands.verify.runs import RESUMED, RESUMED_AGAIN, Runs
from harness.commands.verify.watched_run import Stopped
from harness.errors import HarnessError, InputError
from harness.report.text import counted
from harness.results import Report, Result
from harness.state import names


def verify(request: Request, progress: Callable[[str], None] = lambda _: None) -> Report:
    started, work = time.monotonic(), _work_folder(request.work)
    result = Result(request.name, file=request.script, command=request.command, replay=request.replay())
    report, runs = Report.starting_now(result), Runs(request, work, progress)
    try:
        first = runs.uninterrupted()
        report.environment = _environment(first)
        _describe(result, request, first)
        _demand_a_run_worth_comparing(first)
        resumed = runs.resumed(RESUMED)
        result.layouts.append(resumed.layout)
        progress("comparing")
        # Only now: torch would take memory from the runs.
        from harness.commands.verify.judgement import judge

        judge(result, first, resumed, lambda: runs.resumed(RESUMED_AGAIN))
    except Stopped as stopped:
        result.crash = stopped.crash
        result.verdict = "failed" if stopped.crash.blame == "code under test" else "error"
    except HarnessError as error:
        result.verdict, result.reason = "error", str(error)
    except OSError as error:
        result.verdict, result.reason = "error", f"the runs' files cannot be kept: {error}"
    except BaseException:
        shutil.rmtree(work, ignore_errors=True)
        raise
    result.seconds = time.monotonic() - started
    if result.verdict == "passed":
        shutil.rmtree(work, ignore_errors=True)
    else:
        result.log, result.kept = runs.log, str(work)
        for tensors in work.glob("*/tensors"):
            shutil.rmtree(tensors, ignore_errors=True)
    return report


def _work_folder(parent: Path | None) -> Path:
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="roundtrip-verify-", dir=parent)).resolve()
    except OSError as error:
        raise InputError(f"{parent or tempfile.gettempdir()}: cannot be written: {error.strerror}") from None


def _environment(first: Recording) -> dict[str, Any]:
    joined = first.ranks[0].joined
    versions = {name: version.partition("+")[0] for name, version in joined.versions.items()}
    if joined.engine != "DeepSpeed":  # Transformers imports it wherever it is installed
        versions.pop("deepspeed", None)
    return versions | {"python": platform.python_version(), "device": joined.device}


def _describe(result: Result, request: Request, first: Recording) -> None:
    steps = first.last_step - first.saved_step
    result.description = f"Saved after step {first.saved_step}, and resumed for {counted(steps, 'step')}."
    result.exercised = {"saved_after_step": first.saved_step, "steps_compared": steps}
    result.layouts, result.fixes = [first.layout], first.ranks[0].joined.fixes
    if steps < request.steps:
        result.warnings.append(f"the script ended {counted(steps, 'step')} after its save, so no more were compared")
    if request.fixes and not result.fixes:
        result.warnings.append("no fix was applied: the script imports no DeepSpeed or Accelerate that one is for")


def _demand_a_run_worth_comparing(first: Recording) -> None:
    if not any(rank.start.have_weights_moved for rank in first.ranks):
        raise HarnessError(
            f"no weight had changed by the save after step {first.saved_step}, as at a rate of 0 or while fp16 "
            "overflows, so a resume that loads none would pass: --at picks a later save"
        )
    last = [update for rank in first.ranks for update in rank.updates if update.step == first.last_step]
    losses = [loss for update in last for loss in update.losses]
    if losses and not any(map(math.isfinite, losses)):
        raise HarnessError(f"the loss is {losses[0]} in step {first.last_step}, so equal runs would prove nothing")
    for name, states in (pair for update in last for pair in (update.state or {}).items()):
        if isinstance(weights := states.get(names.MASTER), dict) and weights["has_nan"]:
            raise HarnessError(f"{name} has a NaN in step {first.last_step}, so equal runs would prove nothing")
