"""The process that starts every worker, and takes them all with it when its parent goes.

It has imported torch and DeepSpeed, and a worker is a fork of it. CUDA does not survive a fork, so once an import has
touched CUDA, each worker is a new interpreter.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
import traceback
from typing import Any

from harness.crashes import cause_of
from harness.launch import leftovers
from harness.launch.cpu_info_cache import remember_cpu_info
from harness.launch.worker import send, work

_STOP_SECONDS = 2
_STACK_BYTES = 600  # as JSON this fits one atomic write, and the workers write to the same pipe


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs `module` with this process's import path, whatever the working folder holds."""
    script = f"import runpy, sys; sys.path[:] = {sys.path!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", script, *map(str, arguments)]


class Server:
    def __init__(self, commands: int, events: int, device: str) -> None:
        self.commands, self.events, self.device = commands, events, device
        self.workers: dict[int, tuple[int, int]] = {}  # the ticket and the rank, by process id
        self.stacks: dict[int, tuple[int, int]] = {}  # the same, by the pipe that a worker writes its stack to
        self.pipes = select.poll()  # select() refuses the high descriptors that a busy parent hands down
        self.preloaded: set[str] = set()
        self.is_warm = True
        self.is_stopping = False

    def serve(self) -> None:
        gc.disable()  # the imports make no garbage, and walking them again and again is a fifth of their time
        try:
            remember_cpu_info()
            from harness.workers.warm_up import warm_up

            warm_up()
            self.is_warm = self._can_be_forked()
        except Exception as error:
            traceback.print_exc()
            message = f"torch and DeepSpeed cannot be imported: {cause_of(error)}"
            return send(self.events, kind="broken", message=message[:1000])
        self.wakeups = os.pipe()
        os.set_blocking(self.wakeups[1], False)
        signal.set_wakeup_fd(self.wakeups[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopping", True))
        leftovers.adopt_orphans()
        send(self.events, kind="ready")
        try:
            self._loop()
        finally:
            self._end_all()

    def _can_be_forked(self) -> bool:
        from harness.engines.cuda_state import has_touched_cuda

        return self.device == "cpu" or not has_touched_cuda()

    def _loop(self) -> None:
        unread = b""
        for descriptor in (self.commands, self.wakeups[0]):
            self.pipes.register(descriptor, select.POLLIN)
        while not self.is_stopping:
            readable = dict(self.pipes.poll())
            for descriptor in self.stacks.keys() & readable.keys():
                self._pass_on_stack(descriptor)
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

    def _pass_on_stack(self, descriptor: int) -> None:
        """As events: a network file system shows no other node a file that a hung rank still holds open."""
        ticket, rank = self.stacks[descriptor]
        if written := os.read(descriptor, _STACK_BYTES):
            send(self.events, ticket=ticket, rank=rank, kind="stack", text=written.decode(errors="replace"))
        else:
            self.pipes.unregister(descriptor)
            del self.stacks[descriptor]
            os.close(descriptor)

    def _start(self, ticket: int, job: str, environments: dict[str, dict[str, str]], preload: list[str]) -> None:
        if self.is_warm and not self.preloaded.issuperset(preload):
            send(self.events, kind="busy")
            for module in preload:
                with contextlib.suppress(Exception):  # the worker meets the same error, and reports it
                    importlib.import_module(module)
            self.preloaded.update(preload)
            self.is_warm = self._can_be_forked()
            send(self.events, kind="free")
        sys.stdout.flush()
        gc.freeze()  # so that a worker's collections neither walk nor copy the server's objects
        for rank, environment in environments.items():
            try:
                pid = self._fork(ticket, job, int(rank), environment)
            except OSError as error:
                return send(self.events, ticket=ticket, rank=int(rank), kind="unstarted", message=str(error))
            self.workers[pid] = (ticket, int(rank))
            send(self.events, ticket=ticket, rank=int(rank), kind="started", pid=pid)

    def _fork(self, ticket: int, job: str, rank: int, environment: dict[str, str]) -> int:
        server, (own_end, stack) = os.getpid(), os.pipe()
        self.stacks[own_end] = (ticket, rank)
        self.pipes.register(own_end, select.POLLIN)
        try:
            if (pid := os.fork()) == 0:
                try:
                    self._become_worker(server, stack, ticket, job, rank, environment)
                finally:
                    os._exit(1)
            return pid
        finally:
            os.close(stack)

    def _become_worker(
        self, server: int, stack: int, ticket: int, job: str, rank: int, environment: dict[str, str]
    ) -> None:
        os.setpgid(0, 0)  # so that what it starts, such as a compiler, is ended with it
        leftovers.die_with_parent()
        if os.getppid() != server:
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in (self.commands, *self.wakeups, *self.stacks):
            os.close(descriptor)
        os.environ.update(environment)
        if self.is_warm:
            gc.enable()
            if hasattr(os, "SCHED_BATCH"):
                # gloo's network thread spins on a lock that the thread it has just preempted holds.
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            os.set_inheritable(self.events, False)
            work(self.events, stack, ticket, job, rank)
        os.set_inheritable(stack, True)
        os.execv(sys.executable, python_command("harness.launch.worker", self.events, stack, ticket, job, rank))

    def _signal(self, ticket: int | None, number: int) -> None:
        for pid, (owner, _) in self.workers.items():
            if ticket in (None, owner):
                os.kill(pid, number)
                if number == signal.SIGKILL:
                    leftovers.kill_group(pid)

    def _reap(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                leftovers.kill_orphans(self.workers)
                return True
            if pid in self.workers:
                ticket, rank = self.workers.pop(pid)
                leftovers.kill_group(pid)
                send(self.events, ticket=ticket, rank=rank, kind="ended", code=os.waitstatus_to_exitcode(status))

    def _end_all(self) -> None:
        """Waits for them, so that nothing writes into a folder that the parent then removes."""
        self._signal(None, signal.SIGKILL)
        self.workers.clear()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._reap() and time.monotonic() < deadline:
            time.sleep(0.005)


def _main(commands: Any, events: Any, device: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        Server(int(commands), int(events), device).serve()
    sys.stderr.flush()
    os._exit(0)  # tearing torch down takes half a second


if __name__ == "__main__":
    _main(*sys.argv[1:])
