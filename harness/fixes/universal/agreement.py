"""An error that one rank meets is raised on all of them, so that none waits for ever in the next collective."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from harness.crashes import cause_of, place_of
from harness.errors import CheckpointError

Answer = TypeVar("Answer")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Every rank must enter the block, and the block must not communicate."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CheckpointError):
            _first_complaint(str(error))
        else:
            _first_complaint(f"rank {dist.get_rank()}: {cause_of(error)} (in {place_of(error)})")
        raise
    if complaint := _first_complaint(None):
        raise CheckpointError(complaint)


def first_ranks_answer(question: Callable[[], Answer]) -> Answer:
    """Rank 0's, on every rank: with node-local storage each node has a folder of its own."""
    answer: list[Any] = [None]
    with failing_together():
        if dist.get_rank() == 0:
            answer = [question()]
    dist.broadcast_object_list(answer, src=0)
    return answer[0]


def _first_complaint(own: str | None) -> str | None:
    complaints: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(complaints, own)
    return next(filter(None, complaints), None)
