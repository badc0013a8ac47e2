"""The parent's end of one fork server."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.launch.leftovers import kill_session
from harness.launch.server import python_command

Event = dict[str, Any]

_START_SECONDS = 600
_STOP_SECONDS = 3
_POLL_SECONDS = 0.5
_COMMON = {
    "TORCHDYNAMO_DISABLE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONHASHSEED": "0",
}
_BY_DEVICE = {
    # One thread: results then do not depend on the core count, and the server has none to lose in a fork.
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    "cuda": {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "NVIDIA_TF32_OVERRIDE": "0",
        "OMP_NUM_THREADS": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import can ask whether there is a GPU, and leave CUDA alone
    },
}
# A launcher around the harness describes its own processes in these, not ours.
_INHERITED_BY_MISTAKE = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "CROSS_RANK",
    "CROSS_SIZE",
    "OMPI_COMM_WORLD_",
    "MASTER_",
    "TORCHELASTIC_",
    "ACCELERATE_",
)


class Connection:
    def __init__(self, device: str) -> None:
        self.is_alive = True
        self._inboxes: dict[int, queue.SimpleQueue[Event]] = {}
        self._lock = threading.Lock()  # never held while waiting, so the reader cannot be kept from reading
        self._send_lock = threading.Lock()
        self._settled = threading.Event()
        self._failure: str | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed in close)
        their_commands, self._commands = os.pipe()
        events, their_events = os.pipe()
        try:
            self.process = subprocess.Popen(
                python_command("harness.launch.server", their_commands, their_events, device),
                pass_fds=(their_commands, their_events),
                env=_environment(device),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the parent, which then ends everything in order
            )
        finally:
            os.close(their_commands)
            os.close(their_events)
        self._reader = threading.Thread(target=self._read, args=(events,), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        if not self._settled.wait(_START_SECONDS):
            raise HarnessError(f"importing torch and DeepSpeed took more than {_START_SECONDS} s")
        if self._failure:
            raise HarnessError(self._failure)

    def subscribe(self, ticket: int) -> queue.SimpleQueue[Event]:
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        with self._lock:
            self._inboxes[ticket] = inbox
            if not self.is_alive:
                inbox.put({"kind": "gone"})
        return inbox

    def unsubscribe(self, ticket: int) -> None:
        with self._lock:
            del self._inboxes[ticket]

    def send(self, **command: Any) -> None:
        with self._send_lock, contextlib.suppress(BrokenPipeError):  # the reader tells all that the server is gone
            unsent = json.dumps(command).encode() + b"\n"
            while unsent and self._commands >= 0:
                unsent = unsent[os.write(self._commands, unsent) :]

    def close(self) -> None:
        """Returns when the server and all that it started have ended."""
        self.process.terminate()
        self._reader.join(_STOP_SECONDS)
        self.process.kill()
        self._reader.join()
        with self._send_lock:  # free by now: a sender that was blocked on a full pipe has lost its reader
            if self._commands >= 0:
                os.close(self._commands)
                self._commands = -1
        self._log.close()

    def _read(self, events: int) -> None:
        try:
            for event in self._events(events):
                if event["kind"] in ("ready", "broken"):
                    self._failure = event.get("message")
                    self._settled.set()
                elif "ticket" not in event:
                    self._tell_all(event)
                elif inbox := self._inboxes.get(event["ticket"]):
                    inbox.put(event)
        finally:
            self.is_alive = False
            os.close(events)
            self.process.kill()
            kill_session(self.process.pid)
            self.process.wait()
            if not self._settled.is_set():
                self._log.seek(0)
                last_output = self._log.read()[-1000:].decode(errors="replace")
                self._failure = f"the fork server ended as it started. {last_output}".strip()
            self._settled.set()
            self._tell_all({"kind": "gone"})

    def _events(self, events: int) -> Iterator[Event]:
        """Until the server ends. The pipe may outlast it, in a process that a worker has forked."""
        unread, pipe = b"", select.poll()
        pipe.register(events, select.POLLIN)
        while True:
            if pipe.poll(_POLL_SECONDS * 1000):
                if not (received := os.read(events, 1 << 16)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                yield from map(json.loads, lines)
            elif self.process.poll() is not None:
                return

    def _tell_all(self, event: Event) -> None:
        with self._lock:
            for inbox in self._inboxes.values():
                inbox.put(event)


def _environment(device: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED_BY_MISTAKE)}
    # ninja lies beside the interpreter, even when its environment is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    # Huge pages make a fork cheaper, and spare a large tensor its page faults. A setting of the user's overrides it.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    own = {"DS_ACCELERATOR": device, "PATH": path, "GLIBC_TUNABLES": tunables}
    return inherited | _COMMON | _BY_DEVICE[device] | own
