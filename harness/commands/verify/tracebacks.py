"""Finds the first error in a command's output. The others follow from it."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import NamedTuple

_HEADING = "Traceback (most recent call last)"
_RANK_PREFIX = re.compile(r"\[rank(\d+)\]: ?")
_FRAME = re.compile(r'\s+File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*)')


class Error(NamedTuple):
    message: str
    place: str
    rank: int | None
    traceback: str


def first_error(lines: list[str]) -> Error | None:
    start = next((at for at, line in enumerate(lines) if _HEADING in line), None)
    if start is None:
        return None
    own, rank = lines[start:], None
    if prefix := _RANK_PREFIX.match(own[0]):
        own, rank = [line.removeprefix(prefix[0]) for line in own if line.startswith(prefix[0])], int(prefix[1])
    end = next((at for at, line in enumerate(own) if line[:1].strip() and _HEADING not in line), None)
    if end is None:  # the process was ended as it wrote
        return None
    frames = [(at, frame) for at, line in enumerate(own[:end]) if (frame := _FRAME.match(line))]
    message, place = own[end], ""
    if frames:
        at, frame = frames[-1]
        if ":" not in message and at + 1 < end:  # as a bare AssertionError
            message += f", from `{own[at + 1].strip()}`"
        else:  # torch has said what is wrong, and its caller made the mistake
            frame = next((one for _, one in reversed(frames) if "torch" not in PurePath(one["file"]).parts), frame)
        place = f"{frame['function']}, {PurePath(frame['file']).name}:{frame['line']}"
    return Error(message, place, rank, "\n".join(own[: end + 1]))
