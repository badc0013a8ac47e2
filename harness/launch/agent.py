"""One of torchrun's processes: it starts its own rank of each job, and passes on what that rank reports."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from harness.errors import HarnessError
from harness.launch.connection import Connection, Event
from harness.launch.launcher import Launcher
from harness.launch.mail import LEADER, POLL, SILENCE, Mail, Message


@contextlib.contextmanager
def giving_notice(mail: Mail) -> Iterator[None]:
    """Tells the leader why an agent has stopped, so that it need not wait for the silence."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(HarnessError):
            mail.post(LEADER, slot=mail.slot, kind="left", cause=str(error) or "it was interrupted")
        raise


class Agent:
    def __init__(self, mail: Mail, launcher: Launcher, work: Path | None) -> None:
        self.mail, self.launcher, self.work = mail, launcher, work
        self._jobs: dict[int, tuple[Connection, queue.SimpleQueue[Event]]] = {}
        self._connection: Connection | None = None

    def serve(self) -> int:
        """Returns the suite's exit status."""
        mark = self.work and self.work / f".slot-{uuid.uuid4().hex}"
        try:
            self._introduce(mark)
            return self._loop()
        finally:
            if mark:
                with contextlib.suppress(OSError):
                    mark.unlink()

    def _introduce(self, mark: Path | None) -> None:
        """The mark lets the leader see that this process has the same working folder."""
        if mark:
            try:
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
            except OSError as error:
                raise HarnessError(f"{mark.parent}: cannot be written: {error.strerror}") from None
        self._tell(
            kind="hello",
            host=socket.gethostname(),
            node=os.environ["GROUP_RANK"],
            local_rank=int(os.environ["LOCAL_RANK"]),
            gpus=self.launcher.gpus,
            mark=mark and str(mark),
        )

    def _loop(self) -> int:
        while True:
            for message in self.mail.take(self.mail.slot):
                if message["kind"] == "finish":
                    return int(message["status"])
                self._obey(message)
            for ticket, (_, inbox) in self._jobs.items():
                while not inbox.empty():
                    self._tell(kind="event", ticket=ticket, event=inbox.get())
            if self.mail.is_silent(0):
                raise HarnessError(f"rank 0, which runs the suite, has been silent for {SILENCE:g} s")
            time.sleep(POLL)

    def _obey(self, message: Message) -> None:
        kind, ticket = message["kind"], message["ticket"]
        if kind == "call":
            self._tell(kind="event", ticket=ticket, event={"kind": "present", "trouble": self._warm_up(message)})
        elif kind == "open" and self._connection:
            self._jobs[ticket] = (self._connection, self._connection.subscribe(ticket))
        elif kind == "command":
            self._jobs[ticket][0].send(**message["command"])
        elif kind == "close":
            self._jobs.pop(ticket)[0].unsubscribe(ticket)

    def _warm_up(self, message: Message) -> str | None:
        try:
            self._connection = self.launcher.connect(message["device"])
            self._connection.wait_until_ready()
        except (HarnessError, OSError) as error:
            return f"on {socket.gethostname()}, {error}"
        return None

    def _tell(self, **message: object) -> None:
        self.mail.post(LEADER, slot=self.mail.slot, **message)
