"""One run of the user's command, with the hooks in its environment."""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import psutil

import harness
from harness.commands.verify.recording import RankRecording, Recording
from harness.commands.verify.tracebacks import first_error
from harness.crashes import without_tensors
from harness.drivers.script import journal
from harness.drivers.script.journal import Journal
from harness.errors import HarnessError, InputError
from harness.report.text import without_colours
from harness.results import Crash

_POLL_SECONDS = 0.05
_SECONDS_FOR_STACKS = 1.0
_LOG_BYTES = 1 << 18
_LOG_LINES = 60


class Stopped(Exception):
    """The run crashed or hung, or the hooks could not go on."""

    def __init__(self, crash: Crash) -> None:
        self.crash = crash


class WatchedRun:
    """A context manager. When it ends, so has every process of the command."""

    def __init__(self, name: str, command: list[str], plan: journal.WatchPlan, folder: Path, timeout: float) -> None:
        self.name, self.command, self.plan, self.folder, self.timeout = name, command, plan, folder, timeout
        self.log = folder / "output.log"
        self.status: int | None = None
        self._journals: dict[Path, Journal] = {}

    def __enter__(self) -> WatchedRun:
        if not shutil.which(self.command[0]):
            raise InputError(f"{self.command[0]}: there is no such program, or it may not be run")
        self.folder.mkdir()
        self.plan.write(self.folder)
        paths = os.pathsep.join(filter(None, [str(journal.SITE), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, journal.FOLDER_VARIABLE: str(self.folder)}
        # With -m, a file in the user's folder could stand in for one of the keeper's imports.
        start = (
            f"import sys; sys.path[0] = {str(Path(harness.__file__).parents[1])!r}; import {__package__}.keeper as k"
        )
        with self.log.open("wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-c", f"{start}; k.main()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for us, and must not make the script save on its way out
            )
        assert self._keeper.stdin
        self._keeper.stdin.write(json.dumps([self.command, environment]).encode() + b"\n")
        self._keeper.stdin.flush()
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.communicate()

    @property
    def ranks(self) -> list[Journal]:
        """Of the processes that have made an update, in the order of their ranks."""
        numbered = [(own.joined.rank, own) for own in self._journals.values() if own.joined]
        return [own for _, own in sorted(numbered, key=lambda pair: pair[0])]

    @property
    def step(self) -> int:
        return max((own.updates[-1].step for own in self.ranks if own.updates), default=0)

    @property
    def has_made_an_optimizer(self) -> bool:
        return any(self.folder.glob("stack-*.txt"))

    def all_have(self, event: Callable[[Journal], object]) -> bool:
        ranks = self.ranks
        is_everyone = all(own.joined and own.joined.ranks == len(ranks) for own in ranks)
        return bool(ranks) and is_everyone and all(map(event, ranks))

    def follow(self) -> Iterator[None]:
        """Yields whenever there is news, until every rank has finished or the command has ended."""
        last_news = time.monotonic()
        while self.status is None and not self.all_have(lambda own: own.finished):
            self._wait_for_the_end()
            if self._read_on():
                yield
                last_news = time.monotonic()
            elif self.status is None and time.monotonic() - last_news > self.timeout:
                raise Stopped(self._hang())

    def recording(self) -> Recording:
        ranks = [RankRecording(own.joined, own.start, own.updates) for own in self.ranks if own.joined and own.start]
        return Recording(self.folder, ranks)

    def crash(self) -> Crash:
        """Of a command that ended with a status other than 0."""
        assert self.status
        how = f"was killed by signal {-self.status}" if self.status < 0 else f"ended with status {self.status}"
        crash = self._crash("killed" if self.status < 0 else "exception", f"the command {how}")
        if error := first_error(self._output()):
            crash.message = error.message if self.status > 0 else f"{error.message}, and then {crash.message}"
            crash.place, crash.rank, crash.detail = error.place, error.rank, error.traceback
        return crash

    def log_tail(self) -> str:
        return "\n".join(self._output()[-_LOG_LINES:])

    def _wait_for_the_end(self) -> None:
        assert self._keeper.stdout
        if select.select([self._keeper.stdout], [], [], _POLL_SECONDS)[0]:
            if not (line := self._keeper.stdout.readline()):
                raise InputError(f"{self.command[0]} could not be started: {' '.join(self._output()[-1:])}")
            self.status = int(line)

    def _read_on(self) -> bool:
        for path in self.folder.glob("journal-*.jsonl"):
            self._journals.setdefault(path, Journal(path))
        news = [own.read_on() for own in self._journals.values()]
        if failure := next((own.hook_failure for own in self._journals.values() if own.hook_failure), None):
            crash = self._crash("exception", without_tensors(failure.message))
            crash.blame, crash.detail = "harness", without_tensors(failure.detail)
            raise Stopped(crash)
        numbers = [own.joined.rank for own in self.ranks if own.joined]
        if twice := [rank for rank in numbers if numbers.count(rank) > 1]:
            raise HarnessError(
                f"two processes train as rank {twice[0]}, so they cannot be told apart: the command runs several "
                "scripts, restarts one, or starts ranks that join no process group"
            )
        return any(news)

    def _hang(self) -> Crash:
        ours = {process.pid for process in psutil.Process(self._keeper.pid).children(recursive=True)}
        stacks = {int(path.stem.removeprefix("stack-")): path for path in sorted(self.folder.glob("stack-*.txt"))}
        for pid in ours & stacks.keys():
            with contextlib.suppress(OSError):
                os.kill(pid, journal.STACK_SIGNAL)
        time.sleep(_SECONDS_FOR_STACKS)
        crash = self._crash("timeout", f"it hung: no step in {self.timeout:g} s, which --timeout sets")
        for pid, path in stacks.items():
            own = self._journals.get(self.folder / f"journal-{pid}.jsonl")
            name = f"rank {own.joined.rank}" if own and own.joined else f"process {pid}"
            crash.detail += f"{name}: {path.read_text() or 'it has ended'}\n"
        return crash

    def _crash(self, kind: Literal["exception", "killed", "timeout"], message: str) -> Crash:
        stage = f"{self.name}, after step {self.step}" if self.step else f"{self.name}, before its first step"
        return Crash(kind, "code under test", message, stage, log=self.log_tail())

    def _output(self) -> list[str]:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _LOG_BYTES))
            return without_tensors(without_colours(file.read().decode(errors="replace"))).splitlines()
