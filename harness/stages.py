"""Says what a worker process is doing, so that a crash or a hang is blamed on the right party."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from harness.results import Blame

_TAG = "roundtrip_stage"
_open: list[tuple[str, Blame]] = [("", "harness")]
listeners: list[Callable[[str, Blame], None]] = []


@contextlib.contextmanager
def stage(name: str, blame: Blame) -> Iterator[None]:
    """Stages nest. An exception belongs to the innermost one."""
    _open.append((name, blame))
    _announce()
    try:
        yield
    except BaseException as error:
        vars(error).setdefault(_TAG, (name, blame))
        raise
    finally:
        _open.pop()
        _announce()


def under_test(name: str) -> contextlib.AbstractContextManager[None]:
    return stage(name, "code under test")


def stage_of(error: BaseException) -> tuple[str, Blame]:
    return vars(error).get(_TAG, ("", "harness"))


def _announce() -> None:
    for listener in listeners:
        listener(*_open[-1])
