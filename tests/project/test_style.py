"""Rules of style that no linter has."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GIVE_TRUTH = ("bool", "isinstance", "any", "all", "startswith", "endswith", "isidentifier")


def is_written_out(node):
    """Text or a sequence, as against a number or a tensor."""
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes)
    if isinstance(node, ast.Call):  # such as ", ".join(names)
        return isinstance(node.func, ast.Attribute) and is_written_out(node.func.value)
    return isinstance(node, ast.List | ast.Tuple | ast.ListComp | ast.JoinedStr)


def is_condition(node, flags):
    if isinstance(node, ast.Call):
        return last_name(node.func) in GIVE_TRUTH
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.BoolOp):
        return any(is_condition(value, flags) for value in node.values)
    return isinstance(node, ast.Compare) or last_name(node) in flags or last_name(node).startswith(("is_", "has_"))


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def declared_flags(trees):
    """The names of the fields and arguments that are annotated as bool."""
    flags = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.AnnAssign | ast.arg) and last_name(node.annotation) == "bool":
            flags.add(node.arg if isinstance(node, ast.arg) else last_name(node.target))
    return flags


def products_with_a_condition(sources):
    trees = {name: ast.parse(source) for name, source in sources.items()}
    flags, found = declared_flags(trees.values()), []
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
                orders = ((node.left, node.right), (node.right, node.left))
                if any(is_written_out(value) and is_condition(factor, flags) for value, factor in orders):
                    found.append(f"{name}:{node.lineno}: {ast.unparse(node)}")
    return found


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("[x] * bool(x)", 1),
        ("f'state{\"s\" * (n > 1)}'", 1),
        ("(not x) * (x,)", 1),
        ("tied: bool; ('a',) * model.tied", 1),
        ("''.join(x) * is_known", 1),
        ("[None] * ranks; ' ' * (indent or 2); values * (values > 0)", 0),
    ],
)
def test_a_condition_is_told_from_a_count(source, count):
    assert len(products_with_a_condition({"sample": source})) == count


def test_the_source_multiplies_nothing_by_a_condition():
    files = sorted((ROOT / "harness").rglob("*.py"))
    assert files
    found = products_with_a_condition({file.relative_to(ROOT): file.read_text(encoding="utf-8") for file in files})
    assert not found, "\n".join(found)


def test_no_two_classes_have_one_name():
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in (ROOT / "harness").rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []
