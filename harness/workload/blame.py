"""Makes a mistake in a scenario of whatever a library raises on one of its keys."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from harness.crashes import cause_of
from harness.scenario.problems import Problem


@contextlib.contextmanager
def blamed_on(*keys: Any) -> Iterator[None]:
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        raise Problem(keys, cause_of(error).partition("\n")[0][:400]) from error
