"""Watches one job's ranks until all are done, one fails or the deadline passes, and then ends them."""

from __future__ import annotations

import pickle
import queue
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from harness.excerpts import last_lines
from harness.launch import disk
from harness.launch.connection import Event
from harness.launch.jobs import Job, Outcome, tail
from harness.results import Crash
from harness.stages import GO_ON, WAITING

SERVER_DIED = "the fork server died"

_TO_HEAR_OF_CAUSE = 3.0  # for the news of a rank's death to overtake its peers' complaints
_TO_ANSWER = 5.0  # for a rank to write its stack
_LONGEST_STACK = 20000
_POLL = 0.2
_TO_END = 10.0
_TO_START = 600.0  # the server may be importing Transformers
_LOST_PEER = re.compile(r"connection (reset|closed|refused)|broken pipe|gloo/transport|nccl", re.IGNORECASE)


class Supervision:
    def __init__(
        self,
        job: Job,
        inbox: queue.SimpleQueue[Event],
        signal_ranks: Callable[[int], None],
        on_stage: Callable[[str], None],
        on_wait: Callable[[], bool] = lambda: True,
    ) -> None:
        self.job, self.inbox, self.signal_ranks, self.on_stage = job, inbox, signal_ranks, on_stage
        self.on_wait = on_wait
        self._waiting: set[int] = set()  # for the checks
        self.stages: dict[int, tuple[str, Any]] = dict.fromkeys(range(job.ranks), ("starting", "harness"))
        self.running: set[int] = set()
        self.done: set[int] = set()
        self._written_stacks = dict.fromkeys(range(job.ranks), "")
        self._progress = dict.fromkeys(range(job.ranks), 0)  # how often each has changed stage
        self._is_server_busy = False  # with another job's imports: it then neither reaps nor passes signals on

    def watch(self) -> Outcome:
        try:
            crash = self._first_crash()
        finally:
            self.signal_ranks(signal.SIGKILL)
        if crash is None and len(self.done) == self.job.ranks:
            return Outcome(pickle.loads(self.job.rank_file(0, "result").read_bytes()))
        self.wait_until_ended()
        if crash and crash.rank is not None:
            crash.log = tail(self.job.rank_file(crash.rank, "log"))
        return Outcome(crash=crash)

    def wait_until_ended(self) -> None:
        if self.running:
            self._wait(_TO_END, until=lambda _: not self.running)

    def _first_crash(self) -> Crash | None:
        """None too if `on_wait` calls the job off."""
        deadline = time.monotonic() + _TO_START
        while len(self.done) < self.job.ranks:
            event = self._next(deadline)
            if event is None:
                return self._hang()
            if event["kind"] == "started":
                deadline = time.monotonic() + self.job.timeout
            elif len(self._waiting) == self.job.ranks:
                self._waiting.clear()
                remaining = deadline - time.monotonic()
                if not self.on_wait():
                    return None
                deadline = time.monotonic() + remaining
                self.signal_ranks(GO_ON)
            elif self._is_cause(event):
                return self._crash(event)
            elif event["kind"] == "failed":
                # A rank that raises stays alive, so its peers only wait. A lost peer has died, or has closed its end.
                return self._crash(self._wait(_TO_HEAR_OF_CAUSE, until=self._is_cause) or event)
        return None

    def _is_cause(self, event: Event) -> bool:
        if event["kind"] == "failed":
            return self.job.ranks == 1 or not _LOST_PEER.search(event["message"])
        return event["kind"] in ("gone", "unstarted") or (event["kind"] == "ended" and event["rank"] not in self.done)

    def _wait(self, seconds: float, until: Callable[[Event], bool]) -> Event | None:
        """The time for which the server is busy does not count."""
        deadline = time.monotonic() + seconds
        while event := self._next(deadline + _TO_START * self._is_server_busy):
            if until(event):
                return event
            if event["kind"] == "free":
                deadline = time.monotonic() + seconds
        return None

    def _next(self, deadline: float) -> Event | None:
        try:
            event = self.inbox.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            return None
        kind, rank = event["kind"], event.get("rank", -1)
        if kind == "started":
            self.running.add(rank)
        elif kind == "ended":
            self.running.discard(rank)
        elif kind == "gone":
            self.running.clear()
            self._is_server_busy = False
        elif kind in ("busy", "free"):
            self._is_server_busy = kind == "busy"
        elif kind == "done":
            self.done.add(rank)
        elif kind == "stack":
            self._written_stacks[rank] += event["text"]
        elif kind == "progress":
            self.on_stage(event["text"])
        elif kind == "stage":
            if event["stage"] == WAITING:
                self._waiting.add(rank)
            self.stages[rank] = (event["stage"], event["blame"])
            self._progress[rank] += 1
            if rank == 0 and event["blame"] != "harness":
                self.on_stage(event["stage"])
        return event

    def _crash(self, event: Event) -> Crash:
        if event["kind"] == "gone":
            return Crash("killed", "harness", SERVER_DIED)
        if event["kind"] == "unstarted":
            return Crash("killed", "harness", f"a process could not be started: {event['message']}")
        if event["kind"] == "ended":
            return self._death(event)
        detail = tail(self.job.rank_file(event["rank"], "traceback"), 8000)
        said = {name: event[name] for name in ("blame", "message", "stage", "rank", "place")}
        return Crash("exception", detail=detail, **said)

    def _death(self, event: Event) -> Crash:
        code, (stage, blame) = event["code"], self.stages[event["rank"]]
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if -code in set(signal.Signals)
            else f"exited with status {code}"
        )
        if disk.is_full(self.job.folder):  # a write to a mapped file then raises SIGBUS
            return Crash("killed", "harness", f"the disk is full (the process {how})", stage, rank=event["rank"])
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return Crash("killed", blame, f"the process {how}{hint}", stage, rank=event["rank"])

    def _hang(self) -> Crash:
        self.signal_ranks(signal.SIGUSR1)
        waiting = sorted(set(self.stages) - self.done)
        stages = dict(self.stages)
        # The others wait for the rank that is furthest behind.
        culprit = min(waiting, key=lambda rank: (self._progress[rank], stages[rank][1] != "harness"))
        stacks = self._stacks(waiting)
        detail = [
            f"rank {rank}, {stage or 'between stages'}:\n{stacks[rank] or '(no answer)'}"
            if rank in waiting
            else f"rank {rank}: finished"
            for rank, (stage, _) in stages.items()
        ]
        stage, blame = stages[culprit]
        message = f"no end after {self.job.timeout:g} s, the scenario's timeout"
        return Crash("timeout", blame, message, stage, rank=culprit, detail="\n".join(detail))

    def _stacks(self, ranks: list[int]) -> dict[int, str]:
        """Reads until every rank has answered and none is still writing."""
        stacks: dict[int, str] = {}
        for _ in range(round(_TO_ANSWER / _POLL)):
            self._wait(_POLL, until=lambda _: False)
            before, stacks = stacks, {rank: last_lines(self._written_stacks[rank], _LONGEST_STACK) for rank in ranks}
            if stacks == before and all(stacks.values()):
                break
        return stacks
