"""Makes generated source fit to read: nothing unused, only the imports that it needs, and no long lines."""

from __future__ import annotations

import ast
import io
import itertools
import tokenize
from collections.abc import Collection

WIDTH = 120
_INDENT = "    "


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def without_unused(source: str, wanted: Collection[str] = ()) -> str:
    """Without the functions, classes, constants and imported names that nothing uses. It evens out the empty lines."""
    lines, nodes = source.split("\n"), ast.parse(source).body
    if any(before.end_lineno == node.lineno for before, node in itertools.pairwise(nodes)):
        return source  # statements that share a line cannot be taken out by their lines
    # Each statement takes the comments above it along.
    starts = [0, *(node.end_lineno for node in nodes)]
    texts = {node: "\n".join(lines[starts[at] : node.end_lineno]).strip("\n") for at, node in enumerate(nodes)}
    if source.startswith("#"):  # such as a licence
        wanted = [*wanted, *filter(None, map(_defined, nodes[:1]))]
    while True:
        used = set(wanted).union(*(names_in(node) - {_defined(node)} for node in nodes))
        kept = [node for node in nodes if _defined(node) is None or _defined(node) in used]
        if kept == nodes:
            break
        nodes = kept
    gaps = ["", *(_gap(before, node, lines) for before, node in itertools.pairwise(nodes))]
    return "".join(gap + texts[node] for gap, node in zip(gaps, nodes, strict=False)) + "\n"


def _defined(node: ast.stmt) -> str | None:
    """None if the statement may do more than define one name."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return None if node.decorator_list or node.name.startswith("__") else node.name
    if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name) and len(node.targets) == 1:
        is_plain = not any(isinstance(part, ast.Call) for part in ast.walk(node)) or name.id == "HERE"
        return name.id if is_plain and name.id.isupper() else None
    if isinstance(node, ast.ImportFrom) and len(node.names) == 1 and node.module != "__future__":
        return None if node.names[0].name == "*" else node.names[0].asname or node.names[0].name
    return None


def _gap(before: ast.stmt, node: ast.stmt, lines: list[str]) -> str:
    if any(isinstance(own, ast.FunctionDef | ast.ClassDef) for own in (before, node)):
        return "\n\n\n"
    return "\n" if lines[before.end_lineno or 0].strip() else "\n\n"


def imports(source: str, modules: list[str], members: dict[str, str]) -> list[str]:
    """Those that `source` needs, of `modules` as they follow `import`, and of the `members` of other modules."""
    used = names_in(ast.parse(source))
    lines = [f"import {module}" for module in modules if module.split()[-1].partition(".")[0] in used]
    for module, names in members.items():
        if wanted := [name for name in names.split() if name in used]:
            lines.append(f"from {module} import {', '.join(wanted)}")
    return lines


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
