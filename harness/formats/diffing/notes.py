"""Words for what was not compared."""

from __future__ import annotations

from collections.abc import Iterable

_SHOWN = 5


def listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def briefly(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _SHOWN} more" if len(distinct) > _SHOWN else ""
    return listed(distinct[:_SHOWN]) + more
