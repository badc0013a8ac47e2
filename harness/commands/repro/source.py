"""Values as Python source. A scenario's text reaches a script only through these."""

from __future__ import annotations

import json
import keyword
import math
from typing import Any

from harness.report.text import one_line


def literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else ascii(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value) if value is None or isinstance(value, int | float) else literal(str(value))


def is_name(word: str) -> bool:
    return word.isascii() and word.isidentifier() and not keyword.iskeyword(word)


def keywords(options: dict[str, Any]) -> list[str]:
    return [
        f"{name}={literal(value)}" if is_name(name) else f"**{literal({name: value})}"
        for name, value in options.items()
    ]


def call(function: str, /, *arguments: str, **options: Any) -> str:
    """`arguments` are source, and `options` are values."""
    return f"{function}({', '.join([*arguments, *keywords(options)])})"


def in_a_docstring(words: str) -> str:
    return one_line(words).replace("\\", "\\\\").replace('"', '\\"')
