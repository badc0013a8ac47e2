"""Runs jobs on this machine."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Iterator

from harness.errors import HarnessError
from harness.launch.connection import Connection
from harness.launch.devices import Gpu, choose_device, find_gpus
from harness.launch.jobs import Job, Outcome
from harness.launch.leases import lease
from harness.launch.roster import Team
from harness.launch.supervision import Supervision
from harness.user_cache import cache_folder

OnStage = Callable[[str], None]

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


class Launcher:
    """Safe to use from several threads. A fork server that has died is replaced for the next job."""

    def __init__(self, device: str = "cpu", gpus: list[Gpu] | None = None) -> None:
        self.gpus = find_gpus(device) if gpus is None else gpus
        self.device = choose_device(device, len(self.gpus))
        self._tickets = itertools.count()
        self._lock = threading.Lock()
        self._connections: dict[str, Connection] = {}
        self.is_closed = False

    def shortage(self, ranks: int) -> str | None:
        """Why a job of so many ranks cannot run here, if it cannot."""
        if self.device == "cpu" or ranks <= len(self.gpus):
            return None
        return f"needs {ranks} GPU{'s' * (ranks > 1)}, and torch sees {len(self.gpus) or 'none'}; --device cpu runs it"

    def connect(self, device: str | None = None) -> Connection:
        """Returns at once; the server warms up meanwhile."""
        device = device or self.device
        with self._lock:
            self._require_open()
            if device in self._connections and not self._connections[device].is_alive:
                self._connections.pop(device).close()
            if device not in self._connections:
                self._connections[device] = Connection(device, is_warm=device == "cpu")
            return self._connections[device]

    def run(self, job: Job, on_stage: OnStage = lambda _: None) -> Outcome:
        device = self.device if job.uses_device else "cpu"
        with contextlib.ExitStack() as held:
            placement = held.enter_context(self._lease(job, on_stage)) if device == "cuda" else {}
            connection = self.connect(device)
            connection.wait_until_ready()
            environments = dict.fromkeys(range(job.ranks), _LOOPBACK | placement)
            return self._supervise(job, connection, environments, on_stage)

    def close(self) -> None:
        """Ends every process. Jobs that are running return a crash."""
        with self._lock:
            self.is_closed = True
        for connection in self._connections.values():
            connection.close()

    def _supervise(
        self, job: Job, connection: Connection | Team, environments: dict[int, dict[str, str]], on_stage: OnStage
    ) -> Outcome:
        job.folder.mkdir(parents=True, exist_ok=True)
        job.file.write_bytes(pickle.dumps(job))
        ticket = next(self._tickets)
        inbox = connection.subscribe(ticket)
        try:
            connection.send(ticket=ticket, job=str(job.file), environments=environments, preload=job.preload)
            supervision = Supervision(
                job, inbox, lambda number: connection.send(ticket=ticket, signal=number), on_stage
            )
            outcome = supervision.watch()
            if isinstance(connection, Team) or (self.device == "cuda" and job.uses_device):
                supervision.wait_until_ended()  # they hold GPU memory, or files that NFS will not remove
            return outcome
        finally:
            connection.unsubscribe(ticket)

    @contextlib.contextmanager
    def _lease(self, job: Job, on_stage: OnStage) -> Iterator[dict[str, str]]:
        def waiting() -> None:
            self._require_open()
            on_stage("waiting for GPUs")

        if shortage := self.shortage(job.ranks):
            raise HarnessError(shortage)
        with lease(cache_folder() / "gpus", self.gpus, job.ranks, waiting) as gpus:
            # Every rank sees all of the job's GPUs, so that NCCL can go from one to another directly.
            yield {"CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}

    def _require_open(self) -> None:
        if self.is_closed:
            raise HarnessError("the run was interrupted")
