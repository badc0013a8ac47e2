"""Breaks the long lines of generated source."""

from __future__ import annotations

import io
import itertools
import tokenize

WIDTH = 120
_INDENT = "    "


def with_short_lines(source: str) -> str:
    return "\n".join(short for line in source.split("\n") for short in _broken(line))


def _broken(line: str) -> list[str]:
    """Inside the bracket that closes last: all on one line if that fits, or else each item on its own."""
    cuts = _cuts(line) if len(line) > WIDTH else []
    if not cuts:
        return [line]
    margin = line[: len(line) - len(line.lstrip())]
    items = [margin + _INDENT + line[cuts[0] : cuts[-1]]]
    if len(items[0]) > WIDTH and len(cuts) > 2:
        pieces = [line[start:end].strip().removesuffix(",") for start, end in itertools.pairwise(cuts)]
        items = [f"{margin}{_INDENT}{piece}," for piece in pieces if piece]
    return [line[: cuts[0]], *(short for item in items for short in _broken(item)), margin + line[cuts[-1] :]]


def _cuts(line: str) -> list[int]:
    """The columns after the opening of the widest bracket and after each of its commas, and that of its end."""
    opened: list[list[int]] = []
    widest: list[int] = [0, 0]
    try:
        for token in tokenize.generate_tokens(io.StringIO(line).readline):
            if token.string == "for" and opened:  # a comprehension's commas part no items
                opened[-1][1:] = [-1]
            elif token.type != tokenize.OP:
                continue
            elif token.string in "([{":
                opened.append([token.end[1]])
            elif token.string == "," and opened and -1 not in opened[-1]:
                opened[-1].append(token.end[1])
            elif token.string in ")]}":
                cuts = [cut for cut in [*opened.pop(), token.start[1]] if cut >= 0]
                widest = max(widest, cuts, key=lambda own: own[-1] - own[0])
    except (tokenize.TokenError, IndexError):  # only a part of a statement
        return []
    return widest if widest[-1] > widest[0] else []
