"""Reads a DeepSpeed config: JSON, with comments and trailing commas allowed.

DeepSpeed's own reader is Hjson's, which takes a mistyped value for a string and a fragment for a whole file.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from harness.errors import ScenarioError
from harness.scenario.source import MAX_DEPTH, Document, KeyPath, read_text
from harness.scenario.vocabulary import brief

# The closing quote is optional, so a match never fails and is never tried again further on.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//.*|#.*|/\*[\s\S]*?(?:\*/|\Z))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*[}}\]])")
_TOKEN = re.compile(rf"({_STRING})(\s*:)?|[{{}}\[\]\n]|NaN|Infinity")
_HINTS = {
    r"[\u201c\u201d\u2018\u2019]": 'JSON needs straight quotes ("), not curly ones',
    r"'": 'JSON needs double quotes (")',
    r"(True|False|None)\b": "JSON spells these true, false and null",
    r"[A-Za-z_]": 'a word needs double quotes (")',
}


def read_json(path: Path) -> Document:
    text = _TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, read_text(path)))
    if not text.strip():
        raise ScenarioError(f"{path}:1: the file is empty; expected a DeepSpeed config")
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise ScenarioError(f"{path}:{_syntax_error(text, error)}") from None
    except (RecursionError, ValueError):
        raise ScenarioError(f"{path}:1: values are nested deeper than {MAX_DEPTH}, or a number is too long") from None
    if not isinstance(config, dict) or not config:
        raise ScenarioError(f"{path}:1: expected a DeepSpeed config, which is a JSON object with settings in it")
    return Document(path, config, _key_lines(path, text))


def _blanked(match: re.Match[str]) -> str:
    """Lines keep their numbers."""
    return re.sub(r".", " ", match[0]) if match[1] else match[0]


def _syntax_error(text: str, error: json.JSONDecodeError) -> str:
    rest = text[error.pos :].strip()
    if not rest or (error.msg.startswith("Unterminated") and "\n" not in rest):
        return f"{text.rstrip().count(chr(10)) + 1}: invalid JSON: the file is cut short, or a bracket is not closed"
    hint = next((f"; {hint}" for start, hint in _HINTS.items() if re.match(start, rest)), "")
    cause = error.msg.removesuffix(" at").lower()
    return f"{error.lineno}: invalid JSON: {cause} at {brief(rest.partition(chr(10))[0])}{hint}"


def _key_lines(path: Path, text: str) -> dict[KeyPath, int]:
    """Walks valid JSON, and refuses what Python's reader lets pass."""
    lines: dict[KeyPath, int] = {}
    keys: list[str] = []
    seen: list[dict[str, int]] = []  # in each open bracket
    line = 1
    for token in _TOKEN.finditer(text):
        if token[2]:
            keys[-1] = key = json.loads(token[1])
            if key in seen[-1]:
                raise ScenarioError(f"{path}:{line}: duplicate key {brief(key)}; it is also on line {seen[-1][key]}")
            lines[tuple(keys)] = seen[-1][key] = line
        elif token[0] in "{[":
            keys.append("")
            seen.append({})
            if len(keys) > MAX_DEPTH:
                raise ScenarioError(f"{path}:{line}: values are nested deeper than the limit of {MAX_DEPTH}")
        elif token[0] in "}]":
            del keys[-1], seen[-1]
        elif token[0] in ("NaN", "Infinity"):
            raise ScenarioError(f"{path}:{line}: invalid JSON: {token[0]} is not a JSON number")
        line += token[0].count("\n")
    return lines
