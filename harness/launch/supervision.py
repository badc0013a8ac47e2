"""Watches one job's ranks until all are done, one fails or the deadline passes, and then ends them."""

from __future__ import annotations

import pickle
import queue
import signal
import time
from collections.abc import Callable
from typing import Any

from harness.launch.connection import Event
from harness.launch.jobs import Job, Outcome, tail
from harness.results import Crash

_GRACE = 0.3  # for the news of a rank's death to overtake its peers' complaints, and for stacks to be written
_TO_END = 10.0
_TO_START = 600.0  # the server may be importing Transformers


class Supervision:
    def __init__(
        self,
        job: Job,
        inbox: queue.SimpleQueue[Event],
        signal_ranks: Callable[[int], None],
        on_stage: Callable[[str], None],
    ) -> None:
        self.job, self.inbox, self.signal_ranks, self.on_stage = job, inbox, signal_ranks, on_stage
        self.stages: dict[int, tuple[str, Any]] = dict.fromkeys(range(job.ranks), ("starting", "harness"))
        self.running: set[int] = set()
        self.done: set[int] = set()

    def watch(self) -> Outcome:
        try:
            crash = self._first_crash()
        finally:
            self.signal_ranks(signal.SIGKILL)
        if crash is None:
            return Outcome(pickle.loads(self.job.rank_file(0, "result").read_bytes()))
        self.wait_until_ended()
        if crash.rank is not None:
            crash.log = tail(self.job.rank_file(crash.rank, "log"))
        return Outcome(crash=crash)

    def wait_until_ended(self) -> None:
        deadline = time.monotonic() + _TO_END
        while self.running and self._next(deadline):
            pass

    def _first_crash(self) -> Crash | None:
        deadline = time.monotonic() + _TO_START
        while len(self.done) < self.job.ranks:
            event = self._next(deadline)
            if event is None:
                return self._hang()
            if event["kind"] == "started":
                deadline = (
                    min(deadline, time.monotonic() + self.job.timeout)
                    if len(self.running) > 1
                    else time.monotonic() + self.job.timeout
                )
            elif event["kind"] == "gone":
                return Crash("killed", "harness", "the fork server died")
            elif event["kind"] == "unstarted":
                return Crash("killed", "harness", f"a process could not be started: {event['message']}")
            elif event["kind"] == "ended" and event["rank"] not in self.done:
                return self._death(event)
            elif event["kind"] == "failed":
                return self._failure(event)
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
        elif kind == "done":
            self.done.add(rank)
        elif kind == "stage":
            self.stages[rank] = (event["stage"], event["blame"])
            if rank == 0 and event["blame"] != "harness":
                self.on_stage(event["stage"])
        return event

    def _failure(self, event: Event) -> Crash:
        """A rank that raises stays alive, so its peers only wait. A lost connection means that one has died."""
        if "connection" in event["message"].lower() or "nccl" in event["message"].lower():
            deadline = time.monotonic() + _GRACE * 5
            while later := self._next(deadline):
                if later["kind"] == "ended":
                    return self._death(later)
                if later["kind"] == "gone":
                    return Crash("killed", "harness", "the fork server died")
        detail = tail(self.job.rank_file(event["rank"], "traceback"), 8000)
        return Crash("exception", event["blame"], event["message"], event["stage"], rank=event["rank"], detail=detail)

    def _death(self, event: Event) -> Crash:
        code, (stage, blame) = event["code"], self.stages[event["rank"]]
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if -code in set(signal.Signals)
            else f"exited with status {code}"
        )
        hint = ", perhaps for lack of memory" * (code == -signal.SIGKILL)
        return Crash("killed", blame, f"the process {how}{hint}", stage, rank=event["rank"])

    def _hang(self) -> Crash:
        self.signal_ranks(signal.SIGUSR1)
        waiting = sorted(set(self.stages) - self.done)
        deadline = time.monotonic() + _GRACE * 5
        while time.monotonic() < deadline and not all(tail(self.job.rank_file(rank, "stack")) for rank in waiting):
            time.sleep(0.05)
        time.sleep(_GRACE)
        stacks = [
            f"rank {rank}, {self.stages[rank][0]}:\n{tail(self.job.rank_file(rank, 'stack'), 20000) or '(no answer)'}"
            if rank in waiting
            else f"rank {rank}: finished"
            for rank in self.stages
        ]
        # A rank that waits inside DeepSpeed for one that is stuck in the harness is not the culprit.
        rank = min(waiting, key=lambda rank: self.stages[rank][1] != "harness")
        stage, blame = self.stages[rank]
        message = f"no end after {self.job.timeout:g} s, the scenario's timeout"
        return Crash("timeout", blame, message, stage, rank=rank, detail="\n".join(stacks))
