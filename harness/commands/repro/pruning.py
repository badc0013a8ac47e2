"""Takes out of a module what nothing in it uses."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Collection

# With these a module can reach its own functions without naming them.
_LOOKUPS = {"globals", "locals", "vars", "eval", "exec", "__name__"}


def names_in(tree: ast.AST) -> set[str]:
    """Those that must exist for it to run."""
    needed = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)]
    updated = [node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)]
    return {node.id for node in (*needed, *updated) if isinstance(node, ast.Name)}


def without_unused(source: str) -> str:
    """Of a generated script, whose classes and constants have no effect by themselves."""
    return _pruned(source, (), _definition)


def without_unused_functions(source: str, wanted: Collection[str]) -> str:
    """Of a user's module, in which an import, a class or an assignment may be there for its effect."""
    return source if names_in(ast.parse(source)) & _LOOKUPS else _pruned(source, wanted, _function)


def _pruned(source: str, wanted: Collection[str], defined: Callable[[ast.stmt], str | None]) -> str:
    """`defined` gives the name of a statement that may go. The empty lines are evened out."""
    lines, nodes = source.split("\n"), ast.parse(source).body
    if any(before.end_lineno == node.lineno for before, node in itertools.pairwise(nodes)):
        return source  # statements that share a line cannot be taken out by their lines
    # Each statement takes the comments above it along.
    starts = [0, *(node.end_lineno for node in nodes)]
    texts = {node: "\n".join(lines[starts[at] : node.end_lineno]).strip("\n") for at, node in enumerate(nodes)}
    if source.startswith("#"):  # such as a licence
        wanted = [*wanted, *filter(None, map(defined, nodes[:1]))]
    while True:
        used = set(wanted).union(*(names_in(node) - {defined(node)} for node in nodes))
        kept = [node for node in nodes if defined(node) is None or defined(node) in used]
        if kept == nodes:
            break
        nodes = kept
    gaps = ["", *(_gap(before, node, lines) for before, node in itertools.pairwise(nodes))]
    return "".join(gap + texts[node] for gap, node in zip(gaps, nodes, strict=False)) + "\n"


def _function(node: ast.stmt) -> str | None:
    if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.startswith("__"):
        return node.name
    return None


def _definition(node: ast.stmt) -> str | None:
    if isinstance(node, ast.ClassDef) and not node.decorator_list:
        return node.name
    if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name) and len(node.targets) == 1:
        is_plain = not any(isinstance(part, ast.Call) for part in ast.walk(node)) or name.id == "HERE"
        return name.id if is_plain and name.id.isupper() else None
    return _function(node)


def _gap(before: ast.stmt, node: ast.stmt, lines: list[str]) -> str:
    if any(isinstance(own, ast.FunctionDef | ast.ClassDef) for own in (before, node)):
        return "\n\n\n"
    return "\n" if lines[before.end_lineno or 0].strip() else "\n\n"
