"""The benchmarks use private names and run seldom, so a rename could break one unnoticed."""

import ast
import pkgutil
from pathlib import Path

import pytest

BENCHMARKS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*.py"))


def names_taken_from_harness():
    nodes = (node for file in BENCHMARKS for node in ast.walk(ast.parse(file.read_text())))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("harness"))
    return sorted({f"{node.module}.{alias.name}" for node in imports for alias in node.names})


@pytest.mark.parametrize("name", names_taken_from_harness())
def test_what_a_benchmark_imports_exists(name):
    assert pkgutil.resolve_name(name) is not None
