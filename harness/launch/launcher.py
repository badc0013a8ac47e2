"""Runs jobs on this machine."""

from __future__ import annotations

import itertools
import pickle
import sys
import threading
from collections.abc import Callable

from harness.errors import HarnessError
from harness.launch.connection import Connection
from harness.launch.jobs import Job, Outcome
from harness.launch.supervision import Supervision


class Launcher:
    """Safe to use from several threads. A fork server that has died is replaced for the next job."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._tickets = itertools.count()
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self.is_closed = False

    def connect(self) -> Connection:
        """Returns at once; the server warms up meanwhile."""
        with self._lock:
            if self.is_closed:
                raise HarnessError("the run was interrupted")
            if self._connection and not self._connection.is_alive:
                self._connection.close()
                self._connection = None
            self._connection = self._connection or Connection(self.device, is_warm=self.device == "cpu")
            return self._connection

    def run(self, job: Job, on_stage: Callable[[str], None] = lambda _: None) -> Outcome:
        connection = self.connect()
        connection.wait_until_ready()
        job.folder.mkdir(parents=True, exist_ok=True)
        job.file.write_bytes(pickle.dumps(job))
        ticket = next(self._tickets)
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        environments = dict.fromkeys(range(job.ranks), loopback | job.environment)
        inbox = connection.subscribe(ticket)
        try:
            connection.send(ticket=ticket, job=str(job.file), environments=environments, preload=job.preload)
            supervision = Supervision(
                job, inbox, lambda number: connection.send(ticket=ticket, signal=number), on_stage
            )
            outcome = supervision.watch()
            if self.device == "cuda":
                supervision.wait_until_ended()  # the next job needs their memory
            return outcome
        finally:
            connection.unsubscribe(ticket)

    def close(self) -> None:
        """Ends every process. Jobs that are running return a crash."""
        with self._lock:
            self.is_closed = True
        if self._connection:
            self._connection.close()
