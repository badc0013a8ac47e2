"""The uninterrupted run and the resumed ones, and the output folder between them."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from harness.commands.verify.recording import Recording
from harness.commands.verify.request import Request, filled
from harness.commands.verify.watched_run import Stopped, WatchedRun
from harness.drivers.script import journal, saves
from harness.errors import HarnessError
from harness.report.text import counted
from harness.results import Crash

_QUIET_SECONDS = 0.2
UNINTERRUPTED, RESUMED, RESUMED_AGAIN = "uninterrupted", "resumed", "resumed-again"
_NAMES = {UNINTERRUPTED: "the uninterrupted run", RESUMED: "the resumed run", RESUMED_AGAIN: "the second resume"}


class Runs:
    """Every run gets the same path as {out}. Once it has ended, that folder moves to `out` beside the run's log."""

    def __init__(self, request: Request, work: Path, progress: Callable[[str], None]) -> None:
        self.request, self.work, self.progress = request, work, progress
        self.out, self.copy = work / "out", work / "at-the-save"
        self.saved_step = 0
        self.saved_files: list[str] = []
        self.log = ""  # the end of the latest run's output

    def uninterrupted(self) -> Recording:
        request, at_the_save = self.request, {}
        self.out.mkdir()
        plan = journal.WatchPlan(str(self.out), request.steps, request.fixes, request.at)
        with self._run(UNINTERRUPTED, filled(request.command, out=self.out), plan) as run:
            for _ in run.follow():
                self.progress(f"{run.name}, step {run.step}")
                if not self.saved_files and run.all_have(lambda own: own.paused):
                    at_the_save = self._copy_the_save(run)
                elif not self.saved_files:
                    self._check_the_wait(run)
        self._check_the_end(run)
        if not self.saved_files:
            raise HarnessError(self._why_no_save(run))
        return self._recording(run, at_the_save)

    def resumed(self, name: str) -> Recording:
        request = self.request
        shutil.copytree(self.copy, self.out, symlinks=True)
        at_the_save = saves.listing(self.out)
        places = {"out": self.out, "checkpoint": self._checkpoint(), "step": self.saved_step}
        plan = journal.WatchPlan(str(self.out), request.steps, request.fixes, 0, self.saved_step, self.saved_files)
        with self._run(name, filled(request.resume or request.command, **places), plan) as run:
            for _ in run.follow():
                self.progress(f"{run.name}, step {run.step}")
        self._check_the_end(run)
        if not run.ranks and run.has_made_an_optimizer:
            message = f"it ended without a step, where the uninterrupted run went on after step {self.saved_step}"
            raise Stopped(Crash("exception", "code under test", message, run.name, log=self.log))
        if not run.all_have(lambda own: own.updates):
            raise HarnessError(_why_no_step(run))
        return self._recording(run, at_the_save)

    def _run(self, name: str, command: list[str], plan: journal.WatchPlan) -> WatchedRun:
        self.progress(f"{_NAMES[name]}, starting")
        return WatchedRun(_NAMES[name], command, plan, self.work / name, self.request.timeout)

    def _copy_the_save(self, run: WatchedRun) -> saves.Listing:
        steps = {own.start.step for own in run.ranks if own.start}
        if len(steps) > 1:
            raise HarnessError(f"the ranks saved after different steps: {', '.join(map(str, sorted(steps)))}")
        before, now = None, saves.listing(self.out)
        deadline = time.monotonic() + self.request.timeout
        while now != before and time.monotonic() < deadline:  # a thread may still be writing
            time.sleep(_QUIET_SECONDS)
            before, now = now, saves.listing(self.out)
        shutil.copytree(self.out, self.copy, symlinks=True)
        noticed = {name for own in run.ranks if own.paused for name in own.paused.saved_files}
        self.saved_step, self.saved_files = steps.pop(), sorted(noticed & now.keys())
        if not self.saved_files:
            raise HarnessError(f"what the script saved after step {self.saved_step} was gone a step later")
        (run.folder / journal.COPIED).touch()
        return now

    def _check_the_wait(self, run: WatchedRun) -> None:
        starts = [own.start.step for own in run.ranks if own.start]
        if not starts and run.step > self.request.at + self.request.give_up:
            raise HarnessError(f"{self._why_no_save(run)}; --give-up says how many steps to wait")
        for own in run.ranks:
            if starts and own.joined and not own.start and own.updates and own.updates[-1].step > min(starts):
                raise HarnessError(
                    f"rank {own.joined.rank} went past the save after step {min(starts)} before it was written: "
                    "the ranks do not wait for each other's gradients"
                )

    def _check_the_end(self, run: WatchedRun) -> None:
        self.log = run.log_tail()
        if run.status:
            raise Stopped(run.crash())

    def _why_no_save(self, run: WatchedRun) -> str:
        if not run.all_have(lambda own: own.updates):
            return _why_no_step(run)
        steps = counted(run.step, "step")
        if not saves.saved_since(self.out, {}):
            return f"the script took {steps} and never saved: it wrote no file of tensors into {{out}}"
        since = f" from step {self.request.at} on" if self.request.at > 1 else ""
        return (
            f"the script took {steps}, and no save{since} came after one step and before the next: "
            "make it save more often, or run longer"
        )

    def _checkpoint(self) -> Path:
        """The one file that was saved, or the folder around all of them."""
        path = Path(os.path.commonpath([self.out / name for name in self.saved_files]))
        # DeepSpeed loads from the folder around the tag's, in which `latest` names the tag.
        for tag in (path, path.parent):
            latest = tag.parent / "latest"
            if (
                latest.is_relative_to(self.out)
                and latest.is_file()
                and latest.read_bytes().strip() == os.fsencode(tag.name)
            ):
                return tag.parent
        return path

    def _recording(self, run: WatchedRun, at_the_save: saves.Listing) -> Recording:
        recording = run.recording()
        recording.saved_files, recording.later_files = self.saved_files, saves.saved_with_json(self.out, at_the_save)
        self.out.rename(recording.out)
        return recording


def _why_no_step(run: WatchedRun) -> str:
    if (unwatched := run.folder / journal.UNWATCHED).exists() and not run.has_made_an_optimizer:
        return f"nothing was watched in {run.name}: {unwatched.read_text()}"
    if seen := [own.joined for own in run.ranks if own.joined and own.updates]:
        return f"only {len(seen)} of the {seen[0].ranks} ranks of {run.name} were seen to step"
    if run.has_made_an_optimizer:
        return f"the script made an optimizer in {run.name}, and never stepped it"
    return (
        f"nothing was watched in {run.name}: no process made a torch optimizer. If one did, it lost the hooks with "
        "PYTHONPATH, as under python -I or -E, or in a container"
    )
