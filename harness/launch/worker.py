"""One rank of one job, from the moment its process exists."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import pickle
import pkgutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from harness import crashes, stages
from harness.errors import HarnessError, RoundtripError
from harness.launch import disk
from harness.launch.jobs import Job

_MESSAGE_BYTES, _PLACE_BYTES = 3200, 300  # writes to a pipe are atomic up to 4096, and all ranks share one


def send(events: int, **event: Any) -> None:
    os.write(events, json.dumps(event).encode() + b"\n")


def work(events: int, stack: int, ticket: int, job_file: str, rank: int) -> NoReturn:
    """Reports, and then waits to be killed: gloo often aborts in its teardown, and a peer may still be reading."""

    def report(kind: str, **more: Any) -> None:
        send(events, ticket=ticket, rank=rank, kind=kind, **more)

    faulthandler.register(signal.SIGUSR1, stack)
    job = None
    try:
        job = pickle.loads(Path(job_file).read_bytes())
        _redirect_output(job, rank)
        stages.listeners.append(lambda name, blame: report("stage", stage=name, blame=blame))
        stages.progress_listeners.append(lambda text: report("progress", text=text))
        function = pkgutil.resolve_name(job.function) if isinstance(job.function, str) else job.function
        value = function(rank, **job.arguments)
        if rank == 0:
            job.rank_file(rank, "result").write_bytes(pickle.dumps(value))
        _flush()
        report("done")
    except BaseException as error:
        stage, blame = stages.stage_of(error)
        if isinstance(error, RoundtripError):
            message, place = crashes.without_tensors(str(error)), ""
        else:
            message, place = crashes.cause_of(error), crashes.place_of(error)
        if disk.caused(error) or disk.is_full(Path(job_file).parent):
            blame, message = "harness", f"the disk is full ({message})"
        blame = "harness" if isinstance(error, HarnessError | MemoryError) else blame
        with contextlib.suppress(OSError, ValueError):  # the disk may be full, or the output closed
            if not isinstance(error, HarnessError):  # whose message says all
                detail = crashes.without_tensors(traceback.format_exc())
                if job:
                    job.rank_file(rank, "traceback").write_text(detail, "utf-8", errors="replace")
                sys.stderr.write(detail)
            _flush()
        message, place = _cut(message, _MESSAGE_BYTES), _cut(place, _PLACE_BYTES)
        report("failed", stage=stage, blame=blame, message=message, place=place)
    while True:
        signal.pause()


def _cut(text: str, most_bytes: int) -> str:
    while len(json.dumps(text)) > most_bytes:
        text = text[: len(text) // 2] + "..."
    return text


def _redirect_output(job: Job, rank: int) -> None:
    log = os.open(job.rank_file(rank, "log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], int(sys.argv[5]))
