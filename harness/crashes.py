"""An exception in words: its cause and its place, without the tensors that its message may spell out."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_ELEMENTS = re.compile(r"\b(tensor|array)\(\[(?!\])(?:[-+\d\s.,ej\[\]]|nan|inf|True|False)*\](,\s*)?")
_LONGEST_VALUE = 60


def without_tensors(text: str) -> str:
    """A tensor's elements go. Its dtype and device stay, and so does a single number."""
    return _ELEMENTS.sub(_elided, re.sub(r"Parameter containing:\s*", "", text))


def _elided(match: re.Match[str]) -> str:
    return f"{match[1]}([...]{', ' if match[2] else ''}"


def cause_of(error: BaseException) -> str:
    """For an exception without a message, the statement that failed stands in for one."""
    if type(error).__name__ == "CheckpointException":  # torch's, whose message is every rank's traceback
        failures = getattr(error, "failures", None)
        if isinstance(failures, dict) and failures:
            return cause_of(failures[min(failures)][0])
    message = without_tensors(str(error)).strip()
    if not message and (frames := _frames(error)):
        message = _failed_statement(*frames[-1])
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def place_of(error: BaseException) -> str:
    """The innermost frame. An error that torch or Python explains is put down to their caller, who made the mistake."""
    frames = _frames(error)
    if not frames:
        return ""
    callers = [entry for entry in frames if not _is_torch_or_python(entry[0])]
    frame, line = callers[-1] if callers and str(error).strip() else frames[-1]
    return f"{frame.f_code.co_name}, {_file_in_its_package(frame)}:{line}"


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def _package(frame: FrameType) -> list[str]:
    return list(filter(None, str(frame.f_globals.get("__package__") or "").split(".")))


def _is_torch_or_python(frame: FrameType) -> bool:
    top = str(frame.f_globals.get("__name__")).partition(".")[0]
    return top == "torch" or top in sys.stdlib_module_names or frame.f_code.co_name == "__torch_function__"


def _file_in_its_package(frame: FrameType) -> str:
    return "/".join([*_package(frame), Path(frame.f_code.co_filename).name])


def _failed_statement(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # the file may have changed since
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Assert) and node.lineno <= line <= (node.end_lineno or node.lineno):
                values = " and ".join(dict.fromkeys(_small_values(node.test, frame)))
                return f"`assert {ast.unparse(node.test)}` failed" + (f", with {values}" if values else "")
    source = linecache.getline(file, line).strip()
    return f"no message, from `{source}`" if source else ""


def _small_values(node: ast.AST, frame: FrameType) -> Iterator[str]:
    """Of the variables in an expression. Nothing is evaluated again, since that might communicate or change state."""
    if not isinstance(node, ast.Name | ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from _small_values(child, frame)
        return
    with contextlib.suppress(LookupError, AttributeError, RecursionError):
        if _is_plain(value := _stored_value(node, frame)) and len(shown := repr(value)) <= _LONGEST_VALUE:
            yield f"{ast.unparse(node)} = {shown}"


def _stored_value(node: ast.AST, frame: FrameType) -> Any:
    if isinstance(node, ast.Name):
        return frame.f_locals[node.id]
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_stored_value(node.value, frame), node.attr)
    raise LookupError


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
