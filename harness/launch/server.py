"""The process that starts every worker, and takes them all with it when its parent goes.

On a CPU it has imported torch and DeepSpeed, and a worker is a fork of it. CUDA does not survive a fork, so there the
server imports neither and each worker is a new interpreter.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import traceback
from typing import Any

from harness.launch.worker import send, work

_PR_SET_PDEATHSIG = 1
_WORKER_MODULES = ("harness.runner.checks", "harness.runner.preflight")


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs `module` with this process's import path, whatever the working folder holds."""
    script = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", script, *map(str, arguments)]


class Server:
    def __init__(self, commands: int, events: int, is_warm: bool) -> None:
        self.commands, self.events, self.is_warm = commands, events, is_warm
        self.workers: dict[int, tuple[int, int]] = {}  # the ticket and the rank, by process id

    def serve(self) -> None:
        if self.is_warm:
            gc.disable()  # the imports make no garbage, and walking them again and again is a fifth of their time
            try:
                for module in _WORKER_MODULES:
                    importlib.import_module(module)
                pkgutil.resolve_name("harness.engine.platform:warm_up")()
            except Exception as error:
                traceback.print_exc()
                return send(self.events, kind="broken", message=f"{type(error).__name__}: {error}"[:1000])
        self.wakeups = os.pipe()
        os.set_blocking(self.wakeups[1], False)
        signal.set_wakeup_fd(self.wakeups[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        send(self.events, kind="ready")
        try:
            self._loop()
        finally:
            self._signal(None, signal.SIGKILL)

    def _loop(self) -> None:
        unread = b""
        while True:
            readable = select.select([self.commands, self.wakeups[0]], [], [])[0]
            if self.wakeups[0] in readable:
                os.read(self.wakeups[0], 4096)
                self._reap()
            if self.commands in readable:
                if not (received := os.read(self.commands, 1 << 16)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                for command in map(json.loads, lines):
                    if "signal" in command:
                        self._signal(command["ticket"], command["signal"])
                    else:
                        self._start(**command)

    def _start(self, ticket: int, job: str, environments: dict[str, dict[str, str]], preload: list[str]) -> None:
        for module in preload if self.is_warm else []:
            with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
                importlib.import_module(module)
        sys.stdout.flush()
        gc.freeze()  # so that a worker's collections neither walk nor copy the server's objects
        for rank, environment in environments.items():
            server = os.getpid()
            try:
                pid = os.fork()
            except OSError as error:
                return send(self.events, ticket=ticket, rank=int(rank), kind="unstarted", message=str(error))
            if pid == 0:
                try:
                    self._become_worker(server, ticket, job, int(rank), environment)
                finally:
                    os._exit(1)
            self.workers[pid] = (ticket, int(rank))
            send(self.events, ticket=ticket, rank=int(rank), kind="started", pid=pid)

    def _become_worker(self, server: int, ticket: int, job: str, rank: int, environment: dict[str, str]) -> None:
        os.setpgid(0, 0)  # so that what it starts, such as a compiler, is ended with it
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in (self.commands, *self.wakeups):
            os.close(descriptor)
        os.environ.update(environment)
        if self.is_warm:
            gc.enable()
            if hasattr(os, "SCHED_BATCH"):
                # gloo's network thread spins on a lock that the thread it has just preempted holds.
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            os.set_inheritable(self.events, False)
            work(self.events, ticket, job, rank)
        os.execv(sys.executable, python_command("harness.launch.worker", self.events, ticket, job, rank))

    def _signal(self, ticket: int | None, number: int) -> None:
        for pid, (owner, _) in self.workers.items():
            if ticket in (None, owner):
                os.kill(pid, number)
                if number == signal.SIGKILL:
                    _kill_group(pid)

    def _reap(self) -> None:
        for pid in list(self.workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                ticket, rank = self.workers.pop(pid)
                _kill_group(pid)
                send(self.events, ticket=ticket, rank=rank, kind="ended", code=os.waitstatus_to_exitcode(status))


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _main(commands: Any, events: Any, mode: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        Server(int(commands), int(events), is_warm=mode == "warm").serve()
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes half a second


if __name__ == "__main__":
    _main(*sys.argv[1:])
